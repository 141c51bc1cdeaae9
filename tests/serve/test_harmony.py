"""A model with channels, through the server and the library."""

import json

import jsonschema
import pytest
import tokenizers

import colibri_jax
from colibri_jax.text import harmony
from tests import tiny
from tests.serve.running import Server, user

TEMPLATE = (
    "{{ tools | length if tools }}{% for m in messages %}<|start|>{{ m.role }}{{ m.tool_calls | length }}"
    "<|channel|>final<|message|>{{ m.content }}<|end|>{% endfor %}<|start|>assistant"
)
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "channels"
    tiny.save_hf(folder, "granitemoe", vocab_size=352, max_position_embeddings=1024)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([*harmony.MARKS, "<|return|>", "<|call|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def served(folder):
    with Server("serve", folder, "--context", 512) as running:
        yield running


@pytest.fixture(scope="module")
def options(folder):
    """The random model is made to reason, and to end that soon."""
    token_id = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id
    return {"max_tokens": 300, "logit_bias": {token_id("<|end|>"): 100, token_id("a"): 50}}


def test_a_required_call_is_parsed_and_goes_back_into_the_template(served, options):
    tools = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
    choice = served.chat(tools=tools, tool_choice="required", **options).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name, choice.message.content) == ("tool_calls", "f", None)
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    messages = [*user("why"), choice.message, {"role": "tool", "tool_call_id": call.id, "content": "3"}]
    assert served.chat(messages=messages, tools=tools).usage.completion_tokens


def test_a_schemas_json_is_the_content(served, options):
    wanted = {"type": "json_schema", "json_schema": {"name": "it", "schema": SCHEMA}}
    jsonschema.validate(json.loads(served.chat(response_format=wanted, **options).choices[0].message.content), SCHEMA)


def test_the_end_of_a_message_does_not_end_the_answer(folder, options):
    with colibri_jax.load(folder, context=512) as model:
        completion = model.generate("why", max_tokens=3, logit_bias=options["logit_bias"])
    assert (completion.finish_reason, completion.text) == ("length", "")
