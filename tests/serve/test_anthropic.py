import json

import anthropic
import jsonschema
import pytest

from colibri_jax.serve.anthropic.responses import MessageWriter
from colibri_jax.serve.orders import Order
from colibri_jax.serve.wire import Delta
from colibri_jax.text.parsing import Part
from tests.serve.running import user
from tests.serve.test_openai import SCHEMA

TOOLS = [{"name": "weather", "description": "Tells it.", "input_schema": SCHEMA}]


def both(server, **options):
    """The answer, which must be the same when it is streamed."""
    options = {
        "model": "colibri",
        "messages": user("why"),
        "max_tokens": 12,
        "extra_body": {"temperature": 0},
    } | options
    whole = server.anthropic.messages.create(**options)
    with server.anthropic.messages.stream(**options) as stream:
        streamed = stream.get_final_message()

    def essence(message):
        blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens

    assert essence(whole) == essence(streamed)
    return whole


def test_a_message_is_the_librarys_answer_and_its_tokens_can_be_counted(server, library):
    expected = library.generate([{"role": "system", "content": "be quick"}, *user("why")], max_tokens=12)
    system = [{"type": "text", "text": "be quick", "cache_control": {"type": "ephemeral"}}]
    message = both(server, system=system)
    assert (message.content[0].text, message.stop_reason) == (expected.text, "max_tokens")
    counted = server.anthropic.messages.count_tokens(model="colibri", system=system, messages=user("why"))
    assert (
        message.usage.input_tokens + message.usage.cache_read_input_tokens
        == counted.input_tokens
        == expected.prompt_tokens
    )
    stopped = both(server, system=system, stop_sequences=[stop := expected.text[4:6]])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", stop)


def test_more_tokens_than_the_context_holds_are_counted(server):
    assert (
        server.anthropic.messages.count_tokens(model="colibri", messages=user("#" * 99_000)).input_tokens // 100 == 990
    )


def test_a_last_message_from_the_assistant_is_continued(server, library):
    expected = library.generate("<|start|>user\nwhy<|end|><|start|>assistant\nthe sky", raw=True, max_tokens=12)
    assert (
        both(server, messages=[*user("why"), {"role": "assistant", "content": "the sky"}]).content[0].text
        == expected.text
    )


def test_a_tool_is_used_and_its_result_comes_back(server):
    message = both(server, tools=TOOLS, tool_choice={"type": "tool", "name": "weather"}, max_tokens=200)
    (use,) = message.content
    assert (message.stop_reason, use.name) == ("tool_use", "weather")
    jsonschema.validate(use.input, SCHEMA)
    result = {"type": "tool_result", "tool_use_id": use.id, "content": [{"type": "text", "text": "rain"}]}
    again = both(server, tools=TOOLS, messages=[*user("why"), {"role": "assistant", "content": [use]}, *user([result])])
    call = {"id": use.id, "type": "function", "function": {"name": "weather", "arguments": json.dumps(use.input)}}
    history = [*user("why"), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "rain"}]
    function = {"name": "weather", "description": "Tells it.", "parameters": SCHEMA}
    same = server.chat(messages=history, tools=[{"type": "function", "function": function}], max_tokens=12)
    assert again.content[0].text == same.choices[0].message.content


def test_thinking_is_a_block_within_its_budget(server):
    options = {
        "max_tokens": 40,
        "extra_body": {"temperature": 100, "top_k": 0},
        "model": "colibri",
        "messages": user("a"),
    }
    wanted = {"format": {"type": "json_schema", "schema": {"const": "done"}}}
    message = server.anthropic.messages.create(
        **options, thinking={"type": "enabled", "budget_tokens": 9}, output_config=wanted
    )
    assert (message.content[-1].text, message.stop_reason) == ('"done"', "end_turn")
    assert message.usage.output_tokens < 25
    assert message._request_id == message.id


def test_reasoning_is_written_as_a_thinking_block():
    order = Order("msg_1", [], [])
    delta = Delta(0, None, [], [Part("reasoning", "hm"), Part("text", "yes")], False, None)
    events = [json.loads(each.partition(b"data: ")[2]) for each in MessageWriter(order, "m", True).events(delta)]
    assert [each.get("content_block", each.get("delta", {})).get("type") for each in events] == [
        "thinking",
        "thinking_delta",
        "signature_delta",
        None,
        "text",
        "text_delta",
    ]
    assert [each["index"] for each in events] == [0, 0, 0, 0, 1, 1]


def test_a_format_is_enforced(server):
    message = both(server, output_config={"format": {"type": "json_schema", "schema": SCHEMA}}, max_tokens=99)
    assert message.stop_reason == "end_turn"
    jsonschema.validate(json.loads(message.content[0].text), SCHEMA)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"extra_body": {"thread": {"type": "continue", "previous_message_id": "x"}}}, "thread is not supported"),
        ({"messages": user([{"type": "image", "source": {}}])}, "image is not supported"),
        (
            {"tools": [{"type": "web_search_20250305", "name": "web_search"}], "tool_choice": {"type": "any"}},
            "no tools",
        ),
        ({"messages": user("#" * 1100)}, r"prompt is too long: 11\d\d tokens > 1023 maximum"),
    ],
)
def test_a_refusal_has_this_apis_shape(server, options, message):
    with pytest.raises(anthropic.BadRequestError, match=message) as caught:
        both(server, **options)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_the_models_are_listed(server):
    assert [model.display_name for model in server.anthropic.models.list()] == ["talker"] * 2
