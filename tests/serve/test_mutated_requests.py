"""A damaged request is served or gets a 4xx, in every API."""

import base64
import json
import random
from contextlib import contextmanager

import pytest

import colibri_jax
from colibri_jax.serve.anthropic.requests import MessageRequest
from colibri_jax.serve.bodies import read_parameters
from colibri_jax.serve.failures import as_api_error
from colibri_jax.serve.images.requests import EditRequest, GenerationRequest
from colibri_jax.serve.llama_cpp.requests import CompletionRequest, InfillRequest
from colibri_jax.serve.ollama import requests as ollama
from colibri_jax.serve.openai.requests import ChatRequest, TextRequest
from colibri_jax.serve.responses.requests import ResponseRequest
from colibri_jax.serve.service import Service
from colibri_jax.settings.schema import Serving
from tests.fuzz.mutations import mutate_json
from tests.pictures.tiny import encoded, picture
from tests.serve.conversing import FUNCTION, PARAMETERS
from tests.serve.running import user

TOOLS = [{"type": "function", "function": FUNCTION}]
CALLS = [{"id": "1", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}]
HISTORY = [*user("why"), {"role": "assistant", "thinking": "hm", "tool_calls": CALLS}, {"role": "tool", "content": "a"}]
BLOCKS = [
    {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "weather", "input": {}}]},
    *user([{"type": "tool_result", "content": [{"type": "tool_reference", "tool_name": "weather"}]}]),
    *user([{"type": "document", "source": {"type": "text", "data": "a"}}]),
]
ITEMS = [
    {
        "type": "additional_tools",
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "c"}]}],
    },
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}], "encrypted_content": "colibri:YQ=="},
    {"type": "custom_tool_call", "call_id": "1", "name": "c", "input": "a"},
    {"type": "custom_tool_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "a"}]},
]
SOUND = {
    ChatRequest: {"messages": HISTORY, "tools": TOOLS, "tool_choice": TOOLS[0], "reasoning": {"max_tokens": 2}},
    TextRequest: {"prompt": "a", "suffix": "b", "stop": ["c"], "stop_token_ids": [3], "max_tokens": 2},
    ResponseRequest: {"input": [*user("why"), *ITEMS], "tool_choice": "required", "reasoning": {"effort": "low"}},
    MessageRequest: {
        "messages": [*user("why"), *BLOCKS],
        "tools": [{"name": "weather", "input_schema": PARAMETERS, "defer_loading": True}],
        "tool_choice": {"type": "any"},
        "max_tokens": 2,
    },
    ollama.ChatRequest: {
        "messages": HISTORY,
        "tools": TOOLS,
        "think": "low",
        "options": {"repeat_penalty": 2, "seed": 1},
    },
    ollama.GenerateRequest: {
        "prompt": "a",
        "context": [1],
        "format": "json",
        "options": {"repeat_last_n": 3, "top_k": 2},
    },
    InfillRequest: {"input_prefix": "a", "input_suffix": "b", "input_extra": [{"text": "c"}], "n_predict": 2},
    CompletionRequest: {"prompt": [1, 2], "logit_bias": [[1, False]], "json_schema": {}, "n_probs": 1},
}

BASE64 = base64.b64encode(encoded(picture(8, 8))).decode()
URL = f"data:image/png;base64,{BASE64}"
PARTS = [{"type": "image_url", "image_url": {"url": URL, "detail": "low"}}, {"type": "text", "text": "why"}]
IMAGE_BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}
IMAGE_ITEM = {"type": "input_image", "image_url": URL}
WITH_PICTURES = {
    ChatRequest: {"messages": [*user(PARTS), HISTORY[1], {"role": "tool", "content": PARTS}]},
    ResponseRequest: {"input": [*user([IMAGE_ITEM]), ITEMS[2], ITEMS[3] | {"output": [IMAGE_ITEM]}]},
    MessageRequest: {
        "messages": [*user([IMAGE_BLOCK]), BLOCKS[0], *user([{"type": "tool_result", "content": [IMAGE_BLOCK]}])],
        "max_tokens": 2,
    },
    ollama.ChatRequest: {"messages": [{"role": "user", "content": "why", "images": [BASE64, URL]}]},
    ollama.GenerateRequest: {"prompt": "why", "images": [BASE64], "context": [1]},
}
FOX = {"prompt": "A fox", "size": "96x64", "seed": 1, "steps": 2, "negative_prompt": "fog", "guidance": 2.5}
PAINTINGS = {
    GenerationRequest: FOX | {"n": 1, "output_format": "webp", "output_compression": 9},
    EditRequest: FOX | {"image": URL, "images": [{"image_url": URL}, {"image_url": {"url": URL}}], "resolution": 64},
}


@contextmanager
def builder_of(path, **settings):
    with colibri_jax.load(path, **settings) as model:
        service = Service(Serving())
        service.open(model, "model", {})
        yield service.builder
        service.builder.close()


@pytest.fixture(scope="module")
def builder(reasoner):
    with builder_of(reasoner, context=1024) as found:
        yield found


@pytest.fixture(scope="module")
def seeing_builder(seer_of):
    with builder_of(seer_of("qwen3_vl").folder) as found:
        yield found


def name_of(schema):
    return f"{schema.__module__.split('.')[2]}.{schema.__name__}"


def assert_served_or_refused(schema, sound, prepare, count):
    def send(body):
        prepare(read_parameters(json.dumps(body).encode(), schema, lambda _: None))

    send(sound)
    for seed in range(count):
        body = mutate_json(random.Random(seed), sound)
        try:
            send(body)
        except Exception as error:
            assert as_api_error(error).status < 500, body


@pytest.mark.parametrize("schema", SOUND, ids=name_of)
def test_a_mutated_request_never_fails_the_server(builder, schema, pytestconfig):
    assert_served_or_refused(schema, SOUND[schema], lambda asked: asked.writer(builder), pytestconfig.getoption("fuzz"))


@pytest.mark.parametrize("schema", WITH_PICTURES, ids=name_of)
def test_nor_does_one_with_pictures(seeing_builder, schema, pytestconfig):
    count = pytestconfig.getoption("fuzz")
    assert_served_or_refused(schema, WITH_PICTURES[schema], lambda asked: asked.writer(seeing_builder), count)


@pytest.mark.parametrize("schema", PAINTINGS, ids=name_of)
def test_nor_does_one_for_a_picture(painter, schema, pytestconfig):
    with builder_of(painter[0]) as builder:
        count = pytestconfig.getoption("fuzz")
        assert_served_or_refused(schema, PAINTINGS[schema], lambda asked: asked.order(builder), count)
