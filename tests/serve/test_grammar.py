"""Each dialect's grammar, walked at random, gives what its parser reads."""

import json

import jsonschema
import numpy as np
import pytest
import tokenizers

from colibri_jax.serve.grammar import Form, Grammars
from colibri_jax.text.reply import ReplyParser, joined
from colibri_jax.text.spec import TextSpec
from colibri_jax.text.stream import TextStream
from colibri_jax.text.tokenizer import Tokenizer
from colibri_jax.text.tools import DIALECTS, HERMES

SCHEMA = {"type": "object", "properties": {"a": {"enum": ["é b", 2]}}, "required": ["a"], "additionalProperties": False}
SPECIAL = ["</s>", "[TOOL_CALLS]", "<|tool_call|>"]


@pytest.fixture(scope="module")
def tokenizer():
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
    backend.add_special_tokens(SPECIAL)
    return Tokenizer(TextSpec(backend.to_str(), None, {}, (len(pieces),)))


def matcher(tokenizer, schema=None, tools=None, strict=(), dialect=HERMES, may_talk=False):
    return Grammars(tokenizer, 270).matcher(Form(schema, tools or {}, strict, dialect, may_talk, True, False, False))


def walk(tokenizer, matcher, opening=()):
    random, pieces = np.random.default_rng(0), []
    stream = TextStream(tokenizer, spelled=[tokenizer.special_id(mark) for mark in SPECIAL[1:]])
    for forced in [*opening, *[None] * 2000]:
        token = random.choice(np.flatnonzero(matcher.allowed())) if forced is None else forced
        if token in tokenizer.stop_ids:
            return "".join(pieces)
        matcher.accept(int(token))
        pieces.append(stream.push(int(token)))
    raise AssertionError("It never ended.")


def test_a_schema_holds_with_a_sentencepiece_vocabulary(tokenizer):
    jsonschema.validate(json.loads(walk(tokenizer, matcher(tokenizer, SCHEMA))), SCHEMA)


@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
@pytest.mark.parametrize("may_talk", [False, True])
def test_each_dialects_calls_are_of_the_schema(tokenizer, dialect, may_talk):
    opening = []
    if may_talk:  # Some words, and then the last of its marks. Without one, a call must come first.
        special = tokenizer.special_id(dialect.marks[-1])
        opening = [*b"So ", *([special] if special else dialect.marks[-1].encode())] if dialect.mark else [ord("{")]
    text = walk(tokenizer, matcher(tokenizer, None, {"f": SCHEMA}, ["f"], dialect, may_talk), opening)
    parts = [part for part in joined(ReplyParser(dialect, ["f"]).push(text, True)) if part != ("text", "So")]
    assert parts and set(parts[::2]) == {("call", "f")}
    for _, arguments in parts[1::2]:
        jsonschema.validate(json.loads(arguments), SCHEMA)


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
