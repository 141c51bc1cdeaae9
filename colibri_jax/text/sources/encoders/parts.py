"""Pieces of the `tokenizers` library's JSON that encoders have, whichever file they come from."""

import json
from collections.abc import Mapping, Sequence

from colibri_jax.text.backend import Json, load_backend
from colibri_jax.text.spec import TextSpec

Token = tuple[str, int]  # Its spelling and its id.

LOWERCASE = {"type": "Lowercase"}
MAX_WORD_CHARACTERS = 100  # WordPiece makes a longer word the unknown token.


def word_pieces(
    vocab: Mapping[str, int], unknown: str, *, lowercase: bool, strip_accents: bool | None, splits_han: bool = True
) -> Json:
    """BERT's. If `strip_accents` is None, it goes with `lowercase`."""
    cleaning = {"clean_text": True, "handle_chinese_chars": splits_han, "strip_accents": strip_accents}
    model = {"unk_token": unknown, "continuing_subword_prefix": "##", "max_input_chars_per_word": MAX_WORD_CHARACTERS}
    return {
        "normalizer": {"type": "BertNormalizer", **cleaning, "lowercase": lowercase},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {"type": "WordPiece", **model, "vocab": vocab},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def metaspace(prepend_scheme: str) -> Json:
    """As a pre-tokenizer or a decoder."""
    replacement = "\N{LOWER ONE EIGHTH BLOCK}"
    return {"type": "Metaspace", "replacement": replacement, "prepend_scheme": prepend_scheme, "split": True}


def spaced_words(has_space_prefix: bool) -> Json:
    """How XLM-RoBERTa cuts a text: any run of white space ends a word."""
    spaces = metaspace("always" if has_space_prefix else "never")
    steps = [{"type": "WhitespaceSplit"}, spaces]
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}, "decoder": spaces}


def frame(start: Sequence[Token], between: Sequence[Token], end: Sequence[Token], second_type: int) -> Json:
    """A post-processor. `between` parts the texts of a pair; the second text and its `end` have `second_type`."""

    def marks(tokens: Sequence[Token], type_id: int = 0) -> list[Json]:
        return [{"SpecialToken": {"id": token, "type_id": type_id}} for token, _ in tokens]

    first = [*marks(start), {"Sequence": {"id": "A", "type_id": 0}}]
    second = [{"Sequence": {"id": "B", "type_id": second_type}}, *marks(end, second_type)]
    tokens = (*start, *between, *end)
    return {
        "type": "TemplateProcessing",
        "single": first + marks(end),
        "pair": first + marks(between) + second,
        "special_tokens": {token: {"id": token, "ids": [token_id], "tokens": [token]} for token, token_id in tokens},
    }


def encoder_spec(tokenizer: Json, named_tokens: Mapping[str, str], source: str) -> TextSpec:
    """A damaged tokenizer fails here, at import, and not at the first text."""
    uncut = {"version": "1.0", **tokenizer, "truncation": None, "padding": None}
    tokenizer_json = json.dumps(uncut, ensure_ascii=False, separators=(",", ":"))
    load_backend(tokenizer_json, source)
    return TextSpec(tokenizer_json, None, named_tokens, (), {})
