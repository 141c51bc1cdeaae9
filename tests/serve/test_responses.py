"""The Responses API, through the official client and its types."""

import json

import openai
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent

from colibri_jax.serve.failures import ApiError
from colibri_jax.serve.responses.stored import Stored, StoredResponses
from tests.serve.conversing import FUNCTION, call_to, written

TOOLS = [{"type": "function", "strict": False, **FUNCTION}]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def create(server, **options):
    return server.openai.responses.create(**{"model": "colibri", "input": "why"} | options)


def count(server, **options):
    return server.openai.responses.input_tokens.count(model="colibri", **options).input_tokens


def test_a_stream_has_the_clients_own_types_and_adds_up_to_the_whole_response(actor):
    actor.says("Hm.\n</think>\n\nLet me see.\n" + call_to("Zürich"))
    body = {"input": "why", "tools": TOOLS, "reasoning": {"summary": "auto"}, "top_logprobs": 2}
    whole = Response.model_validate(actor.call("/v1/responses", body)[1])
    lines = actor.call("/v1/responses", body | {"stream": True})[1].splitlines()
    events = [EVENT.validate_json(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]

    assert [each.sequence_number for each in events] == list(range(len(events)))
    assert [each.type for each in events[:3] + events[-2:]] == [
        f"response.{name}" for name in ("created", "in_progress", "output_item.added", "output_item.done", "completed")
    ]
    for response in whole, events[-1].response:
        thought, message, call = response.output
        assert (thought.content[0].text, thought.summary[0].text, response.output_text) == ("Hm.", "Hm.", "Let me see.")
        assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Zürich"})
        assert "".join(each.token for each in message.content[0].logprobs) == "Let me see."
        assert response.usage.output_tokens_details.reasoning_tokens == 3
    for kind, text in {
        "reasoning_text": "Hm.",
        "output_text": "Let me see.",
        "function_call_arguments": call.arguments,
    }.items():
        assert "".join(each.delta for each in events if each.type == f"response.{kind}.delta") == text


def test_an_answer_that_is_cut_off_is_incomplete(actor):
    response = create(actor.says("</think>one two three"), max_output_tokens=3)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert response.output[-1].status == "incomplete"


def test_a_stored_response_is_continued_fetched_referred_to_and_deleted(actor):
    first = create(actor.says("Hm.</think>Blue."), instructions="Be brief.")
    question = {"role": "user", "content": "sure?"}
    spelled_out = count(
        actor, input=[{"role": "user", "content": "why"}, {"role": "assistant", "content": "Blue."}, question]
    )
    assert create(actor, input="sure?", previous_response_id=first.id).usage.input_tokens == spelled_out
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    assert count(actor, input=[{"role": "user", "content": "why"}, *references, question]) == spelled_out
    assert actor.openai.responses.retrieve(first.id) == first

    actor.openai.responses.delete(first.id)
    for gone in first.id, create(actor, store=False).id:
        with pytest.raises(openai.NotFoundError):
            actor.openai.responses.retrieve(gone)
        with pytest.raises(openai.BadRequestError, match=r"Previous response .* not found"):
            create(actor, previous_response_id=gone)


def test_a_response_with_many_log_probabilities_is_continued(actor):
    first = create(actor.says("</think>" + "#" * 500), top_logprobs=20)
    assert create(actor.says(""), previous_response_id=first.id).usage.input_tokens > 500


def test_large_bodies_do_not_end_a_stored_conversation():
    store = StoredResponses(most_bytes=100_000)
    for number in range(100):
        store.put(str(number), Stored(str(number - 1) if number else None, b"[1]", b"[2]"), bytes(20_000))
    assert store.conversation("99", 1000) == [1, 2] * 100


def test_reasoning_comes_back_in_any_of_its_three_forms(actor):
    options = {"tools": TOOLS, "include": ["reasoning.encrypted_content"], "reasoning": {"summary": "auto"}}
    thought, call = create(actor.says("Ask the tool.</think>" + call_to("Oslo")), **options).to_dict()["output"]
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "rain"}

    def tokens(*keys):
        item = {"type": "reasoning"} | {key: thought[key] for key in keys}
        return count(actor, input=[{"role": "user", "content": "why"}, item, call, result])

    assert tokens("content") == tokens("summary") == tokens("encrypted_content") > tokens()


def test_codexs_tools_are_called_in_their_own_shapes(actor):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: A"},
    }
    search = {"type": "tool_search", "execution": "client", "parameters": {"properties": {"query": {"type": "string"}}}}
    team = {"type": "namespace", "name": "team", "description": "", "tools": TOOLS}
    items = [{"type": "additional_tools", "role": "developer", "tools": [team]}, {"role": "user", "content": "why"}]

    def called(text):
        response = create(actor.says(text), input=items, tools=[patch, search, {"type": "web_search"}])
        return response.output[-1].model_dump(exclude_none=True, exclude={"id", "call_id", "status"})

    assert called(written("patch", input='+ a "b"\n')) == {
        "type": "custom_tool_call",
        "name": "patch",
        "input": '+ a "b"\n',
    }
    assert called(written("team__weather", city="Oslo")) == {
        "type": "function_call",
        "namespace": "team",
        "name": "weather",
        "arguments": '{"city": "Oslo"}',
    }
    assert called(written("tool_search", query="rain")) == {
        "type": "tool_search_call",
        "execution": "client",
        "arguments": {"query": "rain"},
    }
    assert actor.log.count("Ignoring tools of the type web_search") == 1


def test_a_tool_that_a_search_finds_can_be_called_and_keeps_the_prefix(actor):
    tools = [{"type": "tool_search", "execution": "client"}, TOOLS[0] | {"defer_loading": True}]
    first = create(actor.says("Hm.\n" + written("tool_search", query="rain").replace("><", ">\n\n<", 1)), tools=tools)
    assert first.usage.input_tokens == count(actor, input="why", tools=tools[:1])
    found = {"type": "tool_search_output", "call_id": first.output[-1].call_id, "tools": TOOLS}
    second = create(actor.says(written("weather", city="7")), input=[found], tools=tools, previous_response_id=first.id)
    assert second.output[-1].arguments == '{"city": "7"}'
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens


def test_a_format_is_enforced(server):
    wanted = {"format": {"type": "json_schema", "name": "it", "schema": {"enum": ["yes"]}}}
    assert create(server, text=wanted, temperature=0).output_text == '"yes"'


def test_truncation_drops_old_turns_where_it_is_asked_for(server):
    items = [{"role": role, "content": "#" * 300} for role in ["user", "assistant"] * 3 + ["user"]]
    assert create(server, input=items, truncation="auto", max_output_tokens=2).dropped_messages > 0
    with pytest.raises(openai.BadRequestError) as caught:
        create(server, input=items)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"background": True}, "background is not supported"),
        ({"conversation": "conv_1"}, "conversation is not supported"),
        ({"input": []}, "no message"),
        ({"input": [{"role": "king", "content": "x"}]}, r"input\[0\].role"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image is not supported"),
        ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, "cannot be read"),
        ({"tools": [{"type": "function", "function": FUNCTION}]}, "needs a name"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "not among the tools"),
    ],
)
def test_what_would_make_the_answer_wrong_is_refused(server, options, message):
    with pytest.raises(openai.BadRequestError, match=message):
        create(server, **options)


@given(st.lists(st.tuples(st.none() | st.integers(0, 30), st.integers(0, 900)), max_size=30))
def test_a_stored_conversation_is_whole_or_refused_and_the_store_keeps_its_size(responses):
    store, expected = StoredResponses(most_bytes=6000), []
    for number, (choice, size) in enumerate(responses):
        previous = None if choice is None or not expected else choice % len(expected)
        expected.append([*([] if previous is None else expected[previous]), number])
        store.put(
            str(number), Stored(None if previous is None else str(previous), b"[%d]" % number, b"[]"), bytes(size)
        )
        assert store.nbytes <= 6000
        try:
            assert store.conversation(str(number), 1000) == expected[number]
        except ApiError as error:
            assert (error.code, previous is None) == ("previous_response_not_found", False)
