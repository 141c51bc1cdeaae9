"""A damaged request is served or gets a 4xx, in every API."""

import json
import random

import pytest

import colibri_jax
from colibri_jax.serve.anthropic.requests import MessageRequest
from colibri_jax.serve.bodies import read_parameters
from colibri_jax.serve.failures import as_api_error
from colibri_jax.serve.llama_cpp.requests import CompletionRequest, InfillRequest
from colibri_jax.serve.ollama import requests as ollama
from colibri_jax.serve.openai.requests import ChatRequest, TextRequest
from colibri_jax.serve.responses.requests import ResponseRequest
from colibri_jax.serve.service import Service
from colibri_jax.settings.schema import Serving
from tests.fuzz.mutations import mutate_json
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


@pytest.fixture(scope="module")
def builder(reasoner):
    with colibri_jax.load(reasoner, context=1024) as model:
        service = Service(Serving())
        service.open(model, "reasoner", {})
        yield service.builder
        service.builder.close()


@pytest.mark.parametrize("schema", SOUND, ids=lambda schema: f"{schema.__module__.split('.')[2]}.{schema.__name__}")
def test_a_mutated_request_never_fails_the_server(builder, schema, pytestconfig):
    def prepare(body):
        read_parameters(json.dumps(body).encode(), schema, lambda _: None).writer(builder)

    prepare(SOUND[schema])
    for seed in range(pytestconfig.getoption("fuzz")):
        body = mutate_json(random.Random(seed), SOUND[schema])
        try:
            prepare(body)
        except Exception as error:
            assert as_api_error(error).status < 500, body
