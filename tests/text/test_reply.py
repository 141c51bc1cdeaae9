import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from colibri_jax.text.reply import ReplyParser, joined
from colibri_jax.text.tools import DIALECTS, HERMES

GRANITE, MISTRAL, LLAMA = (DIALECTS[sign] for sign in ("<|tool_call|>", "[TOOL_CALLS]", "ipython"))
CALL = [("call", "add"), ("arguments", '{"a": 1}')]


def parse(pieces, dialect=HERMES, is_thinking=False):
    parser = ReplyParser(dialect, ["add"], is_thinking, hidden=["<|tool_call|>"])
    return joined([part for piece in pieces for part in parser.push(piece)] + parser.push("", is_final=True))


@pytest.mark.parametrize(
    ("dialect", "text", "parts"),
    [
        (None, " plain <tool_call> \n", [("text", " plain <tool_call> \n")]),
        (None, "<think>\nhm\n</think>\n\nyes", [("reasoning", "hm"), ("text", "yes")]),
        (None, "<think>never ends", [("reasoning", "never ends")]),
        (None, "a <think>b</think>", [("text", "a <think>b</think>")]),
        (None, "<thi", [("text", "<thi")]),
        (
            HERMES,
            'Sure.\n<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>',
            [("text", "Sure."), *CALL],
        ),
        (HERMES, '<tool_call>{"arguments": {"a":1}, "name": "add"}</tool_call> Done', [*CALL, ("text", "Done")]),
        (HERMES, '<tool_call>{"name": "add", "arguments": "{\\"a\\":1}"}', CALL),
        (HERMES, '<tool_call>{"name": "add"}', [("call", "add"), ("arguments", "{}")]),
        (HERMES, '<tool_call>{"name": "add", "arguments": {"a', [("call", "add"), ("arguments", '{"a')]),
        (HERMES, "use <tool_call> tags ", [("text", "use <tool_call> tags ")]),
        (HERMES, "<tool_call>{oops}", [("text", "<tool_call>{oops}")]),
        (GRANITE, '<|tool_call|>[{"name":"add","arguments":{"a": 1}}, {"name":"add","arguments":{"a": 1}}]', CALL * 2),
        (GRANITE, "<|tool_call|>No.", [("text", "No.")]),
        (MISTRAL, '[TOOL_CALLS] [{"name": "add", "arguments": {"a": 1}, "id": "}x"}]', CALL),
        (LLAMA, '{"name": "add", "parameters": {"a": 1}}', CALL),
        (LLAMA, '{"name": "Ann", "parameters": {}}', [("text", '{"name": "Ann", "parameters": {}}')]),
    ],
)
def test_a_reply_is_split_into_its_parts(dialect, text, parts):
    assert parse([text], dialect) == parse(text, dialect) == parts


def test_the_prompt_may_have_opened_the_reasoning():
    assert parse("hm</think>yes", is_thinking=True) == [("reasoning", "hm"), ("text", "yes")]


FRAGMENTS = [*'{}[]", \n\\x', "<tool_call>", "</tool_call>", "<|tool_call|>", "[TOOL_CALLS]", "<think>", "</think>"]
FRAGMENTS += ['{"name": "add", "arguments": {', '{"name": "add"}', "}}"]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=14), st.sampled_from([None, *DIALECTS.values()]))
def test_the_parts_do_not_depend_on_the_pieces(pieces, dialect):
    text = "".join(pieces)
    assert parse(pieces, dialect) == parse([text], dialect) == parse(text, dialect)


texts = st.text() | st.sampled_from(FRAGMENTS)
values = st.recursive(
    texts | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=5
)


@given(
    st.lists(st.dictionaries(texts, values, max_size=3), min_size=1, max_size=3),
    st.sampled_from(list(DIALECTS.values())),
)
def test_calls_read_back_as_they_were_written(calls, dialect):
    written = dialect.separator.join(json.dumps({"name": "add", dialect.key: each}) for each in calls)
    parts = parse(dialect.mark + dialect.opening + written + dialect.closing, dialect)
    assert parts == [part for each in calls for part in (("call", "add"), ("arguments", json.dumps(each)))]
