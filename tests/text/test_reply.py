import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from colibri_jax.text.dialects import DIALECTS, HARMONY, HERMES, MINIMAX_TAG
from colibri_jax.text.harmony import ChannelParser
from colibri_jax.text.marks import MISTRAL_THOUGHT
from colibri_jax.text.parsing import joined
from colibri_jax.text.reply import ReplyParser, split_reasoning

GRANITE, MISTRAL, LLAMA, QWEN = (DIALECTS[name] for name in ("granite", "mistral", "llama3", "qwen"))
CALL = [("call", "add"), ("arguments", '{"a": 1}')]


def parse(pieces, dialect=HERMES, is_thinking=False, schema=None):
    tools = {"add": schema or {}}
    parser = ChannelParser() if dialect == HARMONY else ReplyParser(dialect, tools, is_thinking, ["<|tool_call|>"])
    return joined([part for piece in pieces for part in parser.push(piece)] + parser.push("", is_final=True))


@pytest.mark.parametrize(
    ("dialect", "text", "parts"),
    [
        (None, " plain <tool_call> \n", [("text", " plain <tool_call> \n")]),
        (None, "<think>\nhm\n</think>\n\nyes", [("reasoning", "hm"), ("text", "yes")]),
        (None, "<think>never ends", [("reasoning", "never ends")]),
        (None, "a <think>b</think>", [("text", "a <think>b</think>")]),
        (None, "</think>yes", [("text", "yes")]),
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


WRITTEN = {
    "qwen": "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>",
    "glm45": "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>",
    "glm47": "<tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>",
    "mistral_args": '[TOOL_CALLS]add[ARGS]{"a": 1}',
    "mistral_ids": '[TOOL_CALLS]add[CALL_ID]a1B2c3D4e[ARGS]{"a": 1}',
    "kimi": "<|tool_calls_section_begin|><|tool_call_begin|>functions.add:12<|tool_call_argument_begin|>"
    '{"a": 1}<|tool_call_end|><|tool_calls_section_end|>',
    "deepseek_v3": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>add\n"
    '```json\n{"a": 1}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>',
    "deepseek_v31": '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>add<｜tool▁sep｜>{"a": 1}'
    "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek_v32": '<｜DSML｜function_calls>\n<｜DSML｜invoke name="add">\n<｜DSML｜parameter name="a" string="false">'
    "1</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜function_calls>",
    "deepseek_v4": '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="add">\n<｜DSML｜parameter name="a" string="false">'
    "1</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
    "deepseek_v41": '<｜DSML｜ calls>\n<｜DSML｜ invoke name="add">\n<｜DSML｜ parameter name="a" string="false">'
    "1</｜DSML｜ parameter>\n</｜DSML｜ invoke>\n</｜DSML｜ calls>",
    "gemma4": "<|tool_call>call:add{a:1}<tool_call|>",
    "kimi_k3": '<|open|>tools<|sep|><|open|>call tool="add" index="1"<|sep|><|open|>argument key="a" type="number"'
    "<|sep|>1<|close|>argument<|sep|><|close|>call<|sep|><|close|>tools<|sep|>",
    "mimo": "<tool_call>\n<function=add>\n<parameter=a>1</parameter>\n</function>\n</tool_call>",
    "minimax_m1": '<tool_calls>\n{"name": "add", "arguments": {"a": 1}}\n</tool_calls>',
    "minimax_m2": '<minimax:tool_call>\n<invoke name="add">\n<parameter name="a">1</parameter>\n</invoke>\n'
    "</minimax:tool_call>",
    "minimax_m3": '@<tool_call>\n@<invoke name="add">@<a>1@</a>@</invoke>\n@</tool_call>'.replace("@", MINIMAX_TAG),
    "nemotron": '<TOOLCALL>[{"name": "add", "arguments": {"a": 1}}]</TOOLCALL>',
}


@pytest.mark.parametrize("name", WRITTEN)
def test_each_familys_calls_are_read_between_its_words(name):
    text = f"<think>hm</think>So\n\n{WRITTEN[name]}\n{WRITTEN[name]} Done"
    assert parse(text, DIALECTS[name]) == [("reasoning", "hm"), ("text", "So"), *CALL, *CALL, ("text", "Done")]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, '  "a"\n\n', '  "a"\n\n'),
        ({"type": "string"}, "", ""),
        ({"$ref": "#/$defs/word"}, "12", "12"),
        ({"$ref": "#/$defs/circle"}, "12", 12),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "integer"}, "many", "many"),
        ({"type": "array"}, '[1, "é"]', [1, "é"]),
    ],
)
def test_a_value_between_tags_has_the_type_of_its_schema(schema, text, value):
    definitions = {"word": {"type": "string"}, "circle": {"$ref": "#/$defs/circle"}}
    written = WRITTEN["qwen"].replace("\n1\n", f"\n{text}\n")
    _, (_, arguments) = parse(written, QWEN, schema={"properties": {"a": schema}, "$defs": definitions})
    assert arguments == json.dumps({"a": value}, ensure_ascii=False)


def test_a_string_between_tags_streams_and_stays_open_if_it_is_cut_short():
    parser = ReplyParser(QWEN, {"add": {"properties": {"a": {"type": "string"}}}})
    assert joined(parser.push("<tool_call>\n<function=add>\n<parameter=a>\nso"))[1] == ("arguments", '{"a": "so')
    assert parser.push("", is_final=True) == []


NEXT = "<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (
            f"<|channel|>analysis<|message|>hm{NEXT}<|channel|>final<|message|>Yes",
            [("reasoning", "hm"), ("text", "Yes")],
        ),
        (' to=functions.add<|channel|>commentary json<|message|>{"a": 1}', CALL),
        (
            f"<|channel|>commentary<|message|>So{NEXT}<|channel|>commentary to=functions.add <|constrain|>json"
            '<|message|>{"a": 1}',
            [("text", "So"), *CALL],
        ),
        (f"<|channel|>commentary<|message|>So{NEXT}<|channel|>final<|message|>Yes", [("text", "So\n\nYes")]),
        ("no header", [("text", "no header")]),
        ("<|channel|>anal", []),
    ],
)
def test_harmonys_channels_are_reasoning_text_and_calls(text, parts):
    assert parse([text], HARMONY) == parse(text, HARMONY) == parts


SPELLED = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        (f"<think>So.\n{SPELLED}", [("reasoning", "So."), *CALL]),
        (f"<think>So.\n{SPELLED}\n</think>\n", [("reasoning", "So."), *CALL]),
        (f"<think>Or {SPELLED}?</think>No.", [("reasoning", f"Or {SPELLED}?"), ("text", "No.")]),
        (f"<think>Or {SPELLED}</think>{SPELLED}", [("reasoning", f"Or {SPELLED}"), *CALL]),
        (f"<think>{SPELLED} No: {SPELLED}", [("reasoning", f"{SPELLED} No:"), *CALL]),
        (f"<think>{SPELLED} No.</think>", [("reasoning", f"{SPELLED} No.")]),
        (f"<think>{SPELLED[:-16]}</think>No.", [("reasoning", SPELLED[:-16].rstrip()), ("text", "No.")]),
        (f"<think>Use <tool_call> tags. {SPELLED}", [("reasoning", "Use <tool_call> tags."), *CALL]),
    ],
)
def test_a_call_in_reasoning_counts_if_no_answer_follows(text, parts):
    assert parse([text]) == parse(text) == parts


@pytest.mark.parametrize("text", ["<tool_call>", WRITTEN["qwen"]])
def test_reasoning_that_mentions_a_call_goes_on_streaming(text):
    assert len(joined(ReplyParser(QWEN, is_thinking=True).push(text + " is " + "x" * 500))[0].text) > 500


@pytest.mark.parametrize("dialect", [each for each in DIALECTS.values() if each != HARMONY])
@pytest.mark.parametrize("must_call", [False, True])
def test_no_part_of_a_call_that_is_cut_off_becomes_text(dialect, must_call):
    """A model writes its marks as whole tokens, unless a grammar has it spell them."""
    text = dialect.spell([("add", {"a": "x"})] * (2 if dialect.separator else 1))
    for end in range(1, len(text)):
        if must_call or not re.search(r"<[^>]*$|\[[A-Z_]*$|^\]$", text[:end]):
            parts = ReplyParser(dialect, {"add": {}}, must_call=must_call).push(text[:end], is_final=True, is_cut=True)
            assert "text" not in dict(parts), text[:end]


def test_mistrals_marks_are_reasoning():
    assert split_reasoning("[THINK]hm[/THINK]yes", MISTRAL_THOUGHT, is_thinking=False) == ("hm", "yes")


def test_the_prompt_may_have_opened_the_reasoning():
    assert parse("hm</think>yes", is_thinking=True) == [("reasoning", "hm"), ("text", "yes")]


FRAGMENTS = [*'{}[]", \n\\x', "<tool_call>", "</tool_call>", "<|tool_call|>", "[TOOL_CALLS]", "<think>", "</think>"]
FRAGMENTS += ['{"name": "add", "arguments": {', '{"name": "add"}', "}}"]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=14), st.sampled_from([None, *DIALECTS.values()]), st.booleans())
def test_the_parts_do_not_depend_on_the_pieces(pieces, dialect, is_thinking):
    text = "".join(pieces)
    assert (
        parse(pieces, dialect, is_thinking) == parse([text], dialect, is_thinking) == parse(text, dialect, is_thinking)
    )


@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
@given(data=st.data())
def test_the_parts_of_damaged_calls_do_not_depend_on_the_pieces(dialect, data):
    text = dialect.spell([("add", {"a": "x\n", "b": [1]}), ("add", {})])
    noise = st.sampled_from(["", "\n", "x" * 390, NEXT, "</think>", *dialect.texts])
    for at, length, new in data.draw(st.lists(st.tuples(st.integers(0, len(text)), st.integers(0, 30), noise))):
        text = text[:at] + new + text[at + length :]
    schema = {"properties": {"a": {"type": "string"}}}
    is_thinking = data.draw(st.booleans())
    assert parse(text, dialect, is_thinking, schema) == parse([text], dialect, is_thinking, schema)


texts = st.text() | st.sampled_from(FRAGMENTS)
values = st.recursive(
    texts | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=5
)


@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
@given(st.lists(st.fixed_dictionaries({}, optional={"a": texts, "b c": st.lists(values, max_size=2)}), min_size=1))
def test_calls_read_back_as_they_were_written(dialect, calls):
    calls = calls[: 3 if dialect.separator else 1]
    if dialect.nesting:  # Its keys cannot be any text, and MiniMax M3's values have no types without a schema.
        calls = [{key: [] if key == "b c" else value for key, value in each.items()} for each in calls]
    schema = {"properties": {"a": {"type": "string"}, "b c": {"type": "array"}}}
    parts = parse(dialect.spell(("add", each) for each in calls), dialect, schema=schema)
    separators = (",", ":") if dialect.is_compact else None
    spelled = [json.dumps(each, ensure_ascii=False, separators=separators) for each in calls]
    assert parts == [part for each in spelled for part in (("call", "add"), ("arguments", each))]


def schema_of(value):
    if isinstance(value, dict):
        return {"type": "object", "properties": {key: schema_of(each) for key, each in value.items()}}
    if isinstance(value, list):
        return {"type": "array", "items": schema_of(value[0]) if value else {}}
    return {"type": {str: "string", int: "integer", bool: "boolean", float: "number"}.get(type(value), "null")}


keys = st.sampled_from(["a", "b c", "item", "é"])
nested = st.recursive(
    texts | st.sampled_from(["12", 12, -0.5, True, None]),
    lambda inner: (
        st.builds(lambda item, count: [item] * count, inner, st.integers(0, 2)) | st.dictionaries(keys, inner)
    ),
    max_leaves=5,
)


@pytest.mark.parametrize("name", ["gemma4", "minimax_m3"])
@given(arguments=st.dictionaries(keys, nested))
def test_nested_values_read_back_a_character_at_a_time(name, arguments):
    parts = parse(DIALECTS[name].spell([("add", arguments)]), DIALECTS[name], schema=schema_of(arguments))
    assert parts == [("call", "add"), ("arguments", json.dumps(arguments, ensure_ascii=False))]
