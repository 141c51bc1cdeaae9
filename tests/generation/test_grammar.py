"""Each dialect's grammar, walked at random, gives what its parser reads."""

import functools
import json
import re

import jsonschema
import numpy as np
import pytest
import tokenizers

from colibri_jax.generation.grammars.grammar import Grammars
from colibri_jax.generation.grammars.lark import Form
from colibri_jax.generation.grammars.matcher_worker import Matchers
from colibri_jax.machine.worker import Worker
from colibri_jax.text import harmony, inkling
from colibri_jax.text.dialects import DIALECTS, HARMONY, HERMES, MINIMAX_TAG
from colibri_jax.text.parsing import joined
from colibri_jax.text.reply import ReplyParser
from colibri_jax.text.spec import TextSpec
from colibri_jax.text.stream import TextStream
from colibri_jax.text.tokenizer import Tokenizer
from experiments.hostile_inputs import COSTLY_SCHEMAS

SCHEMA = {"type": "object", "properties": {"a": {"enum": ["é b", 2]}}, "required": ["a"], "additionalProperties": False}
SPECIAL = ["</s>", "[TOOL_CALLS]", "<|tool_call|>", *harmony.MARKS]
SPECIAL += ['<|"|>', MINIMAX_TAG, "<|open|>", "<|close|>", "<|sep|>", *inkling.MARKS]
MORE_SPECIAL = [
    "[ARGS]",
    "｜DSML｜",
    "<｜tool▁sep｜>",
    "<|tool_call_end|>",
    "<arg_value>",
    "</arg_value>",
    "<tool_call>",
]
VOCABULARY = 320
LOOKALIKES = "deepseek_v4", "mimo", "minimax_m1", "nemotron"  # They differ from another dialect in words only.
DISTINCT = {name: dialect for name, dialect in DIALECTS.items() if name not in LOOKALIKES}
RICH = {
    "type": "object",
    "properties": {
        "a": {"type": "string", "minLength": 1, "maxLength": 3},
        "ab": {"type": "integer", "minimum": 1, "maximum": 20},
        "c": {"anyOf": [{"$ref": "#/$defs/unit"}, {"type": "null"}]},
        "d": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2},
    },
    "$defs": {"unit": {"type": "string", "enum": ["1", "12"]}},
    "required": ["a", "c"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module", params=[SPECIAL, SPECIAL + MORE_SPECIAL], ids=["plain", "special"])
def tokenizer(request):
    """Of SentencePiece's kind, which puts a space before each text."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *'▁{"a', "▁{"]
    model = tokenizers.models.BPE(
        {piece: index for index, piece in enumerate(pieces)}, [("▁", "{")], byte_fallback=True
    )
    backend, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    backend.normalizer = tokenizers.normalizers.Sequence(
        [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    backend.add_special_tokens(request.param)
    return Tokenizer(TextSpec(backend.to_str(), None, {}, (len(pieces),)))


def form(schema=None, tools=None, strict=(), dialect=HERMES, may_talk=False):
    return Form(schema, tools or {}, strict, dialect, may_talk, True, False, False)


def matcher(tokenizer, *arguments, **keywords):
    own = Grammars(tokenizer, VOCABULARY).matcher(form(*arguments, **keywords))
    own.check().result()
    return own


def walk(tokenizer, matcher, opening=(), seed=0):
    random, pieces = np.random.default_rng(seed), []
    stream = TextStream(tokenizer, spelled=[token for token in range(VOCABULARY) if tokenizer.special_spelling(token)])
    for forced in [*opening, *[None] * 2000]:
        token = random.choice(np.flatnonzero(matcher.allowed())) if forced is None else forced
        if token in tokenizer.stop_ids:
            return "".join(pieces)
        matcher.accept(int(token))
        pieces.append(stream.push(int(token)))
    raise AssertionError("It never ended.")


def test_a_schema_holds_with_a_sentencepiece_vocabulary(tokenizer):
    jsonschema.validate(json.loads(walk(tokenizer, matcher(tokenizer, SCHEMA))), SCHEMA)


def spelled(tokenizer, text):
    """Byte by byte, but for the special tokens."""
    special = tokenizer.specials_in(text)
    pieces = re.split(f"({'|'.join(map(re.escape, special)) or '(?!)'})", text)
    return [token for piece in pieces for token in ([special[piece]] if piece in special else piece.encode())]


def parse(dialect, tools, text):
    return joined((harmony.ChannelParser() if dialect == HARMONY else ReplyParser(dialect, tools)).push(text, True))


@pytest.mark.parametrize("dialect", DISTINCT.values(), ids=DISTINCT)
@pytest.mark.parametrize("may_talk", [False, True])
def test_each_dialects_calls_are_of_the_schema(tokenizer, dialect, may_talk):
    tools, opening = {"f": SCHEMA, "f_2": RICH}, ""
    if dialect == HARMONY:
        opening = f"{harmony.ANALYSIS}So<|end|>{harmony.ANSWER}<|channel|>c"
    elif may_talk:  # Some words, and then the last of its marks. Without one, a call must come first.
        opening = "So " + dialect.marks[-1] if dialect.mark else "{"
    own = matcher(tokenizer, None, tools, list(tools), dialect, may_talk)
    for seed in range(6):
        text = walk(tokenizer, own.copy(), spelled(tokenizer, opening), seed)
        parts = [part for part in parse(dialect, tools, text) if part.text != "So"]
        assert parts and {kind for kind, _ in parts[::2]} == {"call"}, text
        for (_, name), (_, arguments) in zip(parts[::2], parts[1::2], strict=True):
            jsonschema.validate(json.loads(arguments), tools[name])


@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
@pytest.mark.parametrize("properties", [{}, {"a": {"type": "string"}, "b": {}, "c": {"type": "object"}}])
def test_each_dialects_own_spelling_is_allowed_to_its_end(tokenizer, dialect, properties):
    calls = [("f", {"a": "<b>\n</x>\n<", "b": 5, "c": {"d": [1]}}), ("f", {"a": ""}), ("f", {})]
    own = matcher(tokenizer, None, {"f": {"type": "object", "properties": properties}}, ["f"], dialect)
    for token in spelled(tokenizer, dialect.spell(calls if dialect.separator else calls[:1])):
        own.accept(token)
    assert own.allowed()[min(tokenizer.stop_ids)]


NESTED = {
    "type": "object",
    "properties": {
        "path": {"type": "string"},
        "limit": {"type": "integer"},
        "edits": {"type": "array", "items": {"$ref": "#/$defs/edit"}, "minItems": 1},
    },
    "required": ["limit"],
    "$defs": {"edit": {"type": "object", "properties": {"all": {"type": "boolean"}, "old": {}}, "required": ["old"]}},
}


def accepts(tokenizer, own, text):
    copy = own.copy()
    for token in spelled(tokenizer, text):
        copy.accept(token)
    try:
        return copy.allowed()[min(tokenizer.stop_ids)]
    except ValueError:
        return False


POINT = {"type": "object", "properties": {"x": {"type": "integer"}, "y": {"type": "integer"}}, "required": ["y"]}
SHAPES = [
    POINT,
    POINT | {"additionalProperties": False, "x-order": 1},
    POINT | {"type": ["object", "null"]},
    {"anyOf": [{"$ref": "#/$defs/point"}, {"type": "null"}]},
    {"type": "array", "items": POINT, "minItems": 2, "maxItems": 3},
    {"type": "array", "items": POINT},
    {"$ref": "#/$defs/point", "required": ["x"]},
    {"$ref": "#/$defs/point", "properties": {"x": {"maximum": 0}}},
]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dialect", [HERMES, DIALECTS["qwen"]], ids=["json", "tags"])
def test_a_strict_tool_allows_what_its_schema_does_and_no_more(tokenizer, dialect, shape):
    schema = {"type": "object", "properties": {"p": shape}, "$defs": {"point": POINT}}
    own, backwards = matcher(tokenizer, None, {"f": schema}, ["f"], dialect), {"y": 1, "x": 2}
    values = [None, {}, {"y": 1}, {"x": 1, "y": 1}, {"y": 1, "z\\": [1]}, *([backwards] * count for count in range(5))]
    for value in values + ([] if "$ref" in shape else [backwards]):
        is_valid = jsonschema.Draft202012Validator(schema).is_valid({"p": value})
        assert accepts(tokenizer, own, dialect.spell([("f", {"p": value})])) == is_valid, value


@pytest.mark.parametrize("name", ["gemma4", "minimax_m3"])
@pytest.mark.parametrize("any_order", [True, False])
def test_a_nested_notation_is_held_to_a_schema_that_refers_to_itself(tokenizer, name, any_order):
    below = {"type": "array", "items": {"$ref": "#/$defs/tree"}, "minItems": 1, "maxItems": 2}
    tree = {"type": "object", "properties": {"x": {"type": "boolean"}, "y": {"type": "integer"}, "below": below}}
    schema = {"properties": {"p": {"$ref": "#/$defs/tree"}}, "$defs": {"tree": tree | {"required": ["y"]}}}
    wanted = Form(None, {"f": schema}, ["f"], DIALECTS[name], may_talk=False, any_order=any_order)
    own, leaf = Grammars(tokenizer, VOCABULARY).matcher(wanted), {"x": True, "y": 1}
    for value in [{}, {"x": True}, {"y": "a"}, {"y": 1}, *({"y": 1, "below": [leaf] * count} for count in range(4))]:
        is_valid = jsonschema.Draft202012Validator(schema).is_valid({"p": value})
        assert accepts(tokenizer, own, DIALECTS[name].spell([("f", {"p": value})])) == is_valid, value


def test_a_line_break_after_a_call_does_not_force_another(tokenizer):
    own = matcher(tokenizer, None, {"f": POINT}, dialect=DIALECTS["qwen"])
    assert accepts(tokenizer, own, DIALECTS["qwen"].spell([("f", {"y": 1})]) + "\n")


def test_one_bad_tool_costs_the_others_nothing(tokenizer):
    own = matcher(tokenizer, None, {"good": POINT, "bad": {"properties": {"a": {"$ref": "#/$defs/missing"}}}})
    calls = ("good", {"y": 1, "x": 2}), ("good", {"x": 2}), ("bad", {"a": 1})
    assert [accepts(tokenizer, own, HERMES.spell([call])) for call in calls] == [True, False, True]


@pytest.mark.parametrize("dialect", [each for each in DISTINCT.values() if each.mark and each != HARMONY])
def test_reasoning_may_end_in_a_call_or_go_on_after_one(tokenizer, dialect):
    own = Grammars(tokenizer, VOCABULARY).matcher(
        Form(None, {"f": POINT}, ["f"], dialect, may_talk=False, is_thinking=True)
    )
    good, bad = (dialect.spell([("f", arguments)]) for arguments in ({"y": 1}, {"x": 1}))
    texts = f"So {good}", f"So {good} or not</think>{good}", f"So</think>\n\n{good}", f"So {bad}", f"So {good} or"
    assert [accepts(tokenizer, own, text) for text in texts] == [True, True, True, False, False]


@pytest.mark.parametrize("dialect", DISTINCT.values(), ids=DISTINCT)
def test_arguments_may_come_in_any_order_but_each_once_and_the_required_for_sure(tokenizer, dialect):
    is_allowed = functools.partial(accepts, tokenizer, matcher(tokenizer, None, {"f": NESTED}, ["f"], dialect))
    backwards = dialect.spell([("f", {"edits": [{"old": 1, "all": True}], "limit": 3, "path": "p"})])
    assert is_allowed(backwards)
    assert not is_allowed(dialect.spell([("f", {"edits": [{"all": True}], "limit": 3})]))
    assert not is_allowed(dialect.spell([("f", {"path": "p"})]))
    assert not is_allowed(dialect.spell([("f", {"limit": 1, "twice": 2})]).replace("twice", "limit"))


@pytest.mark.parametrize(
    "odd",
    [
        {"type": "string", "pattern": r"\bx(?=y)"},
        {"type": "string", "pattern": "x**("},
        {"$ref": "#/$defs/missing"},
        {"$ref": "other.json"},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"type": "text"},
    ],
)
def test_a_tool_that_is_not_strict_is_served_whatever_its_schema(tokenizer, odd):
    tools = {"f": {"type": "object", "properties": {"a": odd}, "required": ["a"]}}
    assert matcher(tokenizer, None, tools).allowed().any()
    with pytest.raises(ValueError, match="cannot be enforced"):
        matcher(tokenizer, None, tools, ["f"])


@pytest.mark.parametrize("name", ["hermes", "qwen"])
def test_an_argument_may_refer_to_another(tokenizer, name):
    schema = {"type": "object", "properties": {"a": POINT, "b": {"type": "array", "items": {"$ref": "#/properties/a"}}}}
    own = matcher(tokenizer, None, {"f": schema}, ["f"], DIALECTS[name])
    calls = (DIALECTS[name].spell([("f", {"b": [point]})]) for point in ({"y": 1}, {"x": 1}))
    assert [accepts(tokenizer, own, call) for call in calls] == [True, False]


def test_a_schema_that_refers_to_its_root_keeps_its_meaning(tokenizer):
    tree = {"type": "object", "properties": {"a": {"const": 1}, "b": {"$ref": "#"}}, "additionalProperties": False}
    own = matcher(tokenizer, None, {"f": tree}, ["f"], DIALECTS["llama3"])
    for seed in range(8):
        jsonschema.validate(json.loads(walk(tokenizer, own.copy(), seed=seed))["parameters"], tree)


def test_harmony_gives_a_schemas_json_on_its_final_channel(tokenizer):
    opening = spelled(tokenizer, f"{harmony.ANALYSIS}So<|end|>")
    text = walk(tokenizer, matcher(tokenizer, SCHEMA, dialect=HARMONY), opening)
    thought, (kind, answer) = parse(HARMONY, {}, text)
    assert (thought, kind) == (("reasoning", "So"), "text")
    jsonschema.validate(json.loads(answer), SCHEMA)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": {"a": {"type": "string", "pattern": "x"}}}, "pattern"),
        ({"properties": {"a": {"type": "string", "maxLength": "x"}}}, "maxLength"),
        ({"anyOf": [SCHEMA]}, "anyOf"),
        ({"properties": []}, "properties"),
    ],
)
def test_what_tags_cannot_be_held_to_is_refused_by_name(tokenizer, schema, cause):
    with pytest.raises(ValueError, match=cause):
        matcher(tokenizer, None, {"f": schema}, ["f"], DIALECTS["qwen"])


def test_a_keyword_that_cannot_be_enforced_is_passed_over_for_a_tool_that_is_not_strict(tokenizer):
    tools = {"f": SCHEMA | {"propertyNames": {"minLength": 1}}}
    assert '"a": ' in walk(tokenizer, matcher(tokenizer, None, tools))
    with pytest.raises(ValueError, match="propertyNames"):
        matcher(tokenizer, None, tools, ["f"])


def test_a_long_bounded_string_can_be_written_to_its_end(tokenizer):
    opening = [ord('"'), *[ord("x")] * 5000]
    own = matcher(tokenizer, {"type": "string", "maxLength": 5000})
    for token in opening:
        own.allowed()
        own.accept(token)
    assert walk(tokenizer, own) == '"'


def test_an_echo_is_the_prompt_as_it_was_sent(tokenizer):
    assert b"".join(tokenizer.pieces(tokenizer.encode("a {a"), shows_bos=False)) == b"a {a"


def run_to_first_mask(own):
    own.check().result()
    return own.allowed()


@pytest.mark.parametrize("name", COSTLY_SCHEMAS)
def test_a_costly_schema_is_refused_by_its_check_and_an_answer_beside_it_goes_on(tokenizer, name):
    grammars = Grammars(tokenizer, VOCABULARY)
    running, costly = (grammars.matcher(form(schema)) for schema in (SCHEMA, COSTLY_SCHEMAS[name]))
    run_to_first_mask(running)
    with pytest.raises(ValueError, match=r"compiling it (overflowed the stack|needed more than|took more than)"):
        costly.check().result()
    assert running.check() is None, "a grammar that has passed is not tried again"
    jsonschema.validate(json.loads(walk(tokenizer, running)), SCHEMA)


def test_a_schema_that_grows_costly_late_fails_alone_and_the_others_are_rebuilt(tokenizer):
    grammars = Grammars(tokenizer, VOCABULARY)
    late = {"type": "array", "prefixItems": [{"type": "boolean"}, COSTLY_SCHEMAS["repeats"]], "minItems": 2}
    other, costly = (grammars.matcher(form(schema)) for schema in ({"enum": ["ab", "cd"]}, late))
    for own, text in (other, b'"c'), (costly, b"[t"):
        run_to_first_mask(own)
        for token in text:
            own.accept(token)
    other.allowed()
    with pytest.raises(ValueError, match="following it needed more than"):
        costly.allowed()
    assert walk(tokenizer, other, b"d") == 'd"'


def test_a_long_constant_is_written_whole(tokenizer):
    assert json.loads(walk(tokenizer, matcher(tokenizer, {"const": "a é" * 400}))) == "a é" * 400


def test_definitions_that_each_argument_repeats_are_refused_before_they_are_all_written(tokenizer):
    definitions = {"$defs": {"long": {"description": "x" * 100_000}}}
    schema = {
        "properties": {f"p{number}": {"items": {"$ref": "#/$defs/long"}, "maxItems": number} for number in range(8000)}
    } | definitions
    with pytest.raises(ValueError, match=r"have 30\d{4} characters or more"):
        matcher(tokenizer, None, {"f": schema}, ["f"], DIALECTS["qwen"])


def test_the_choices_of_a_request_share_one_compilation_and_leave_nothing_behind(tokenizer, monkeypatch):
    grammars, compiled, compile_ = Grammars(tokenizer, VOCABULARY), [], Matchers._compile
    service = Matchers(grammars._encode, *grammars._masker._arguments)
    monkeypatch.setattr(Worker, "call", lambda _, limits, method, *arguments: getattr(service, method)(*arguments))
    monkeypatch.setattr(Matchers, "_compile", lambda self, lark: compiled.append(lark) or compile_(self, lark))
    first = grammars.matcher(form(RICH))
    choices = [first, *(first.copy() for _ in range(3))]
    for seed, choice in enumerate(choices[:-1]):  # The last is cancelled before it starts.
        jsonschema.validate(json.loads(walk(tokenizer, choice, seed=seed)), RICH)
    for choice in choices:
        choice.close()
    grammars._masking.shutdown()
    assert (len(compiled), service._matchers) == (1, {})
