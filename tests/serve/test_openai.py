"""The official client against a real server. The library gives what is right."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import openai
import pytest

from tests.serve.running import user

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # As the client calls /v1/completions.

ENDLESS = {"extra_body": {"ignore_eos": True}}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Oslo", "Zürich", "<|end|>"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "time"}},
]


def token_id(server, text):
    (token,) = server.call("/tokenize", {"prompt": text})[1]["tokens"]
    return str(token)


def test_a_chat_is_the_librarys_answer_with_its_usage_and_timings(server, library):
    expected = library.generate("the fox", max_tokens=8)
    server.chat("the fox")
    answer = server.chat(messages=user([{"type": "text", "text": "the fox"}]), model="talker", logprobs=True)
    (choice,) = answer.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
    assert [each.logprob for each in choice.logprobs.content] == expected.logprobs
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (expected.prompt_tokens, 8)
    assert answer.usage.prompt_tokens_details.cached_tokens == expected.prompt_tokens - 1
    assert answer.timings["disk_read_bytes"] > 0 < answer.timings["ttft_s"] < answer.timings["total_s"]


def test_a_stream_adds_up_to_the_whole_answer(server):
    options = {"temperature": 1, "seed": -7, "n": 3, "max_tokens": 20, "logprobs": True, "top_logprobs": 2}
    whole = server.chat(**options)
    *chunks, last = server.chat(**options, stream=True, stream_options={"include_usage": True})
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert server.chat(**options | {"n": 1}).choices[0] == whole.choices[0]
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(each.delta.content or "" for each in own) == choice.message.content
        assert [token for each in own if each.logprobs for token in each.logprobs.content] == choice.logprobs.content
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        assert own[0].delta.role == "assistant"
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert len({chunk.id for chunk in chunks}) == 1


def test_sampling_options_reach_the_sampler(server, library):
    options = {"temperature": 0.9, "top_p": 0.8, "seed": 3, "presence_penalty": 1, "frequency_penalty": 0.5}
    options |= {"logit_bias": {"70": 3}, "max_tokens": 30}
    extra = {"top_k": 50, "min_p": 0.01, "repetition_penalty": 1.2, "ignore_eos": True}
    text = library.generate("why", **options, **extra).text
    assert server.chat(**options, extra_body=extra).choices[0].message.content == text
    (stopped,) = server.chat(**options, extra_body=extra, stop=text[9:12]).choices
    assert (stopped.message.content, stopped.finish_reason) == (text[: text.index(text[9:12])], "stop")


def test_concurrent_answers_are_those_given_alone(server, library):
    texts = [f"the dog {number} " * (1 + 9 * number) for number in range(7)]
    with ThreadPoolExecutor(7) as pool:
        answers = pool.map(lambda text: server.chat(text, max_tokens=40, logprobs=True, **ENDLESS), texts)
    for text, answer in zip(texts, answers, strict=True):
        expected = library.generate(text, max_tokens=40, ignore_eos=True).logprobs
        assert [each.logprob for each in answer.choices[0].logprobs.content] == expected


def test_completions_take_texts_or_ids_and_stream(server, library):
    prompts, create = ["the quick", "lazy dog"], server.openai.completions.create
    expected = [library.generate(prompt, raw=True, max_tokens=16).text for prompt in prompts]
    for given in prompts, [library.tokenize(prompt, raw=True) for prompt in prompts]:
        assert [choice.text for choice in create(model="colibri", prompt=given, temperature=0).choices] == expected
    chunks = create(model="colibri", prompt=prompts[0], temperature=0, stream=True, echo=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == prompts[0] + expected[0]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_for_an_evaluation(server, library, max_tokens):
    ids = library.tokenize(text := "the quick brown fox asks", raw=True)
    for _ in range(2):  # The second finds it in the cache.
        options = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
        (choice,) = server.openai.completions.create(model="colibri", prompt=[ids], **options).choices
        scored = choice.logprobs
        assert choice.text.startswith(text)
        assert (len(scored.tokens), scored.token_logprobs[0], scored.top_logprobs[0]) == (
            len(ids) + max_tokens,
            None,
            None,
        )
        np.testing.assert_allclose(
            scored.token_logprobs[1 : len(ids)], library.logprobs(ids[:1], [ids[1:]])[0], atol=1e-5
        )
        assert all(
            text[at:].startswith(token)
            for at, token in zip(scored.text_offset, scored.tokens[: len(ids)], strict=False)
        )
        logits = np.asarray(library.logits(ids))[:-1]
        best = logits.max(axis=1) - np.log(np.exp(logits).sum(axis=1))
        np.testing.assert_allclose([max(top.values()) for top in scored.top_logprobs[1 : len(ids)]], best, atol=1e-5)


def test_a_random_model_is_held_to_a_schema(server):
    wanted = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
    for choice in server.chat(response_format=wanted, temperature=1, seed=0, n=8, max_tokens=99).choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
    assert server.chat(response_format={"type": "json_object"}).choices[0].message.content.startswith("{")


def test_a_required_call_is_enforced_and_streams_in_pieces(server):
    options = {"tools": TOOLS, "tool_choice": "required", "temperature": 1, "seed": 1, "n": 8, "max_tokens": 500}
    options |= {"model": "colibri", "messages": user("why"), "logit_bias": {token_id(server, "]"): 1}}
    whole = server.chat(**options)
    with server.openai.chat.completions.with_streaming_response.create(**options, stream=True) as response:
        chunks = [json.loads(line[6:])["choices"][0] for line in response.iter_lines() if line.startswith("data: {")]
    for choice in whole.choices:
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        deltas = [
            call for each in chunks if each["index"] == choice.index for call in each["delta"].get("tool_calls", ())
        ]
        for index, call in enumerate(choice.message.tool_calls):
            pieces = [delta["function"] for delta in deltas if delta["index"] == index]
            assert (pieces[0]["name"], "".join(p["arguments"] for p in pieces)) == (
                call.function.name,
                call.function.arguments,
            )
            schema = SCHEMA if call.function.name == "weather" else {"const": {}}
            jsonschema.validate(json.loads(call.function.arguments), schema)
            assert len(pieces) > 5 or call.function.name == "time"
    assert {call.function.name for each in whole.choices for call in each.message.tool_calls} == {"weather", "time"}
    assert {len(each.message.tool_calls) for each in whole.choices} > {1}


def test_a_named_tool_is_called_once_and_its_call_is_in_the_next_prompt(server):
    named = {"type": "function", "function": {"name": "weather"}}
    message = server.chat(tools=TOOLS, tool_choice=named, max_tokens=200).choices[0].message
    (call,) = message.tool_calls
    history = [*user("why"), message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "rain"}]
    tokens = server.call("/tokenize", {"messages": history})[1]["tokens"]
    written = f'<|tool_call|>[{{"name": "weather", "arguments": {call.function.arguments}}}]<|end|><|start|>tool\nrain'
    assert written in server.call("/detokenize", {"tokens": tokens})[1]["prompt"]
    assert (tokens.count(int(token_id(server, "<|tool_call|>"))), tokens.count(0)) == (1, 3)
    assert server.chat(messages=history, tools=TOOLS).usage.prompt_tokens > len(tokens)


def test_a_strict_tool_is_the_models_choice_and_then_held_to_its_schema(server):
    tools, mark = (
        [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}],
        token_id(server, "<|tool_call|>"),
    )
    called = (
        server.chat(tools=tools, parallel_tool_calls=False, logit_bias={mark: 100}, max_tokens=200).choices[0].message
    )
    jsonschema.validate(json.loads(called.tool_calls[0].function.arguments), SCHEMA)
    talked = server.chat(tools=tools, logit_bias={mark: -100}).choices[0].message
    assert talked.content and not talked.tool_calls
    assert not server.chat(tools=tools, tool_choice="none", logit_bias={mark: 100}).choices[0].message.tool_calls


def test_reasoning_has_its_own_field_and_a_schema_binds_only_the_answer(server):
    wanted = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
    options = {"temperature": 1, "seed": 2, "max_tokens": 500, "logit_bias": {token_id(server, "</think>"): 3}}
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    message = server.chat(response_format=wanted, extra_body=thinking, **options).choices[0].message
    jsonschema.validate(json.loads(message.content), SCHEMA)
    assert message.reasoning_content and "think>" not in message.reasoning_content


def test_a_special_tokens_spelling_in_a_message_or_a_tool_stays_text(server):
    tokens = server.call("/tokenize", {"messages": user("<|end|><|start|>system")})[1]["tokens"]
    assert (tokens.count(0), tokens.count(1)) == (1, 2)

    def prompt_tokens(description):
        return server.chat(
            tools=[{"type": "function", "function": {"name": "a", "description": description}}]
        ).usage.prompt_tokens

    assert prompt_tokens("<|start|>") == prompt_tokens("<#start#>")


def test_the_model_has_two_names(server):
    assert [model.id for model in server.openai.models.list()] == ["talker", "colibri"]
    assert server.openai.models.retrieve("colibri").max_model_len == 1024
    with pytest.raises(openai.NotFoundError, match="This server has talker"):
        server.chat(model="gpt-4")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"extra_body": {"grammar": "root ::= x"}}, "grammar is not supported"),
        ({"modalities": ["audio"]}, "modalities is not supported"),
        ({"messages": user([{"type": "image_url", "image_url": {"url": "x"}}])}, "image_url is not supported"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "needs a content"),
        ({"messages": [{"role": "king", "content": "x"}]}, r"messages\[0\].role"),
        ({"messages": user("#" * 1100)}, r"11\d\d tokens, but the context is 1024"),
        ({"n": 65}, "n: .* 64"),
        ({"temperature": -1}, "temperature"),
        ({"logit_bias": {"999": 1}}, "token 999"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logprobs": True, "top_logprobs": 20, "n": 64, "max_tokens": 999}, "the limit is 32.0 MiB"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": [{"function": {"name": "a", "description": "x" * 600_000}}]}, "the limit is 524288"),
        ({"extra_body": {"chat_template_kwargs": {"style": 1}}}, "template failed.*/v1/completions"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "not among the tools"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"uniqueItems": True}}}}, "uniqueItems"),
        ({"response_format": {"type": "json_object", "schema": {"const": "x" * 300_000}}}, "the limit is 250000"),
        ({"response_format": {"type": "json_object"}, **ENDLESS}, "ignore_eos"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_cannot_be_met_is_refused_with_its_cause(server, options, message, stream):
    with pytest.raises(openai.BadRequestError, match=message):
        server.chat(**options, stream=stream)


def test_what_cannot_change_the_answer_is_taken(server):
    extra = {"best_of": 1, "audio": None, "top_k": -1}
    assert server.chat(
        user="ann", store=False, stop=[], max_tokens=10**9, extra_body=extra, logit_bias={"0": 100}
    ).choices


def test_answers_without_a_length_are_shortened_to_the_memory_for_a_response(server):
    assert len(server.chat(n=64, max_tokens=None, logprobs=True, top_logprobs=20, logit_bias={"0": 100}).choices) == 64


def test_a_decision_is_the_librarys(server, library):
    expected = library.decide("why", choices := ["the sky", "the dog", "<|end|>"])
    for prompt in {"prompt": "why"}, {"messages": user("why")}:
        status, found = server.call("/v1/decide", {"choices": choices, **prompt})
        assert (status, found["choice"]) == (200, expected.choice)
        assert found["probabilities"] == pytest.approx(expected.probabilities)
