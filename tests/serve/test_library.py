"""`Model.generate` and the server give the same answer to the same request."""

import json

import jsonschema
import pytest

import colibri_jax
from colibri_jax.generation.answer import Answer
from colibri_jax.generation.sampling import Sampler
from tests.serve.running import user
from tests.serve.scripted import follow_script

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Rome"]}, "is_warm": {"type": "boolean"}},
    "required": ["city", "is_warm"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Today's.", "parameters": SCHEMA}}
TOOLS = [WEATHER, {"type": "function", "function": {"name": "time"}}]
NAMED = {"type": "function", "function": {"name": "weather"}}
CALL = "<tool_call>\n<function=weather>\n<parameter=city>\n{}\n</parameter>\n</function>\n</tool_call>"


@pytest.fixture(scope="module")
def model(talker):
    with colibri_jax.load(talker, context=1024) as model:
        yield model


def served(server, messages, schema=None, top_logprobs=2, max_tokens=8, **options):
    if schema:
        options["response_format"] = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    options |= {"messages": messages, "temperature": 0, "logprobs": True, "top_logprobs": top_logprobs}
    status, body = server.call("/v1/chat/completions", options | {"max_tokens": max_tokens})
    assert status == 200, body
    return body


def assert_same(completion, body):
    (choice,) = body["choices"]
    message, places = choice["message"], choice["logprobs"]["content"]
    assert (completion.prompt_tokens, len(completion.token_ids)) == (
        body["usage"]["prompt_tokens"],
        body["usage"]["completion_tokens"],
    )
    assert completion.finish_reason == choice["finish_reason"]
    assert (completion.content, completion.reasoning) == (
        message["content"] or "",
        message.get("reasoning_content", ""),
    )
    assert [(call.name, call.arguments) for call in completion.tool_calls] == [
        (call["function"]["name"], json.loads(call["function"]["arguments"])) for call in message.get("tool_calls", ())
    ]
    assert places
    assert completion.logprobs[: len(places)] == [place["logprob"] for place in places]
    assert [[(each.text, each.logprob) for each in top] for top in completion.top_logprobs[: len(places)]] == [
        [(bytes(each["bytes"]).decode(errors="replace"), each["logprob"]) for each in place["top_logprobs"]]
        for place in places
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"top_logprobs": 5},
        {"schema": SCHEMA, "max_tokens": 64},
        {"chat_template_kwargs": {"style": ["be ", "quick"], "enable_thinking": True}},
        {"tools": TOOLS},
        {"tools": TOOLS, "tool_choice": "none"},
        {"tools": TOOLS, "tool_choice": NAMED, "max_tokens": 200},
        {"tools": [WEATHER], "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 200},
    ],
    ids=lambda options: " ".join(options),
)
def test_generate_and_stream_give_the_servers_answer(model, server, options):
    options = {"top_logprobs": 2, "max_tokens": 8} | options
    completion, stream = model.generate("why", **options), model.stream("why", **options)
    assert "".join(stream) == completion.text
    for each in completion, stream.completion:
        assert_same(each, served(server, user("why"), **options))
    assert len(model.tokenize("why", **options)) == completion.prompt_tokens


def test_a_call_and_its_result_go_into_the_next_messages(model, server):
    first = model.generate("why", tools=[WEATHER["function"]], tool_choice="weather", max_tokens=200)
    (call,) = first.tool_calls
    jsonschema.validate(call.arguments, SCHEMA)
    assert (first.finish_reason, call.name, first.content) == ("tool_calls", "weather", "")

    result = {"role": "tool", "tool_call_id": call.id, "content": "sunny"}
    function = {"name": "weather", "arguments": json.dumps(call.arguments)}
    as_client = {"role": "assistant", "content": None, "tool_calls": [{"id": call.id, "function": function}]}
    body = served(server, [*user("why"), as_client, result], tools=TOOLS)
    for message in first.message, as_client:
        messages = [*user("why"), message, result]
        assert_same(model.generate(messages, tools=TOOLS, top_logprobs=2, max_tokens=8), body)
        without_tools = model.generate(messages, top_logprobs=2, max_tokens=8)
        assert_same(without_tools, served(server, [*user("why"), as_client, result]))
        after_question = model.detokenize(model.tokenize(messages)).partition("why")[2]
        assert call.arguments["city"] in after_question and "sunny" in after_question
        assert model.decide(messages, ["a", "b"]).prompt_tokens == without_tools.prompt_tokens


def test_reasoning_words_and_several_calls_are_parted_as_the_server_parts_them(reasoner, actor, tmp_path, monkeypatch):
    script = f"Both.\n</think>\n\nI will look.\n\n{CALL.format('Oslo')}\n{CALL.format('Rome')}"
    (tmp_path / "script").write_text(script)
    monkeypatch.setenv("SCRIPT", str(tmp_path / "script"))
    for owner, name in (Answer, "__init__"), (Sampler, "pick"):  # So that they are put back.
        monkeypatch.setattr(owner, name, getattr(owner, name))
    follow_script()
    options = {"tools": TOOLS, "top_logprobs": 1, "max_tokens": 400}
    with colibri_jax.load(reasoner, context=4096) as model:
        completion = model.generate("why", **options)
        cut = model.generate("why", tools=TOOLS, max_tokens=len(model.tokenizer.encode(script.partition("me\n")[0])))

    assert_same(completion, served(actor.says(script), user("why"), **options))
    assert (completion.reasoning, completion.content) == ("Both.", "I will look.")
    assert [call.arguments for call in completion.tool_calls] == [{"city": "Oslo"}, {"city": "Rome"}]
    assert (cut.finish_reason, [type(call.arguments) for call in cut.tool_calls]) == ("length", [dict, str])
    assert json.loads(json.dumps(completion.to_json()))["tool_calls"][0]["name"] == "weather"


def test_a_schema_holds_for_each_of_a_batch_and_for_prompts_without_a_template(model):
    options = {"schema": SCHEMA, "max_tokens": 64}
    completions = model.generate_many(["why", user("how"), [5, 6, 7]], **options)
    for each in *completions, model.generate("the dog", raw=True, **options):
        jsonschema.validate(json.loads(each.content), SCHEMA)
    assert completions[1].logprobs == model.generate("how", **options).logprobs


def test_a_schema_that_cannot_be_enforced_is_refused_and_the_model_goes_on(model):
    with pytest.raises(colibri_jax.PromptError, match="cannot be enforced"):
        model.stream("why", schema={"type": "string", "pattern": "(?=a)"})
    assert len(model.generate("why", max_tokens=2, ignore_eos=True).token_ids) == 2
