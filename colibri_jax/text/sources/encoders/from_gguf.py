"""An encoder's tokenizer, rebuilt from the vocabulary in a GGUF file's metadata."""

import base64
from collections.abc import Mapping

from colibri_jax.text.backend import Json, added_token
from colibri_jax.text.sources.encoders.parts import Token, encoder_spec, frame, spaced_words, word_pieces
from colibri_jax.text.sources.from_gguf import MODELS, tokenizer_from_gguf
from colibri_jax.text.sources.gguf_keys import (
    ADDED_KINDS,
    SPACE,
    Kind,
    Metadata,
    damaged_key,
    key_list,
    key_value,
    role_ids,
    tokenizer_model,
)
from colibri_jax.text.spec import TextSpec

Roles = Mapping[str, int]

# By GGUF's names for the roles, with its spelling of "separator".
_NAMES = {
    "bos": "cls_token",
    "cls": "cls_token",
    "eos": "sep_token",
    "seperator": "sep_token",
    "unknown": "unk_token",
    "padding": "pad_token",
    "mask": "mask_token",
}
_BERT_TOKENS = {"bos": "[CLS]", "eos": "[SEP]", "unknown": "[UNK]", "padding": "[PAD]", "mask": "[MASK]"}


def encoder_text_from_gguf(metadata: Metadata) -> TextSpec | None:
    """None if the file has no vocabulary."""
    if (model := tokenizer_model(metadata, ("bert", "t5", *MODELS))) is None:
        return None
    tokens = key_list(metadata, "tokens", str)
    kinds = key_list(metadata, "token_type", int, len(tokens))
    roles = role_ids(metadata, _NAMES, len(tokens))
    if model == "bert":
        # llama.cpp takes the ids of the first BERT for those that a file does not name.
        roles = {role: tokens.index(token) for role, token in _BERT_TOKENS.items() if token in tokens} | roles
        tokens = [_as_word_piece(token, kind) for token, kind in zip(tokens, kinds, strict=True)]
        tokenizer = _word_pieces(metadata, tokens, kinds, roles)
    elif model == "t5":
        if "mask" in roles and kinds[roles["mask"]] == Kind.UNUSED:
            tokens = [*tokens]
            tokens[roles["mask"]] = "<mask>"  # XLM-RoBERTa's SentencePiece model lacks it, and so does its GGUF.
        tokenizer = _unigram(metadata, tokens, kinds, roles)
    else:
        tokenizer = _with_merges(metadata, model, tokens, roles)
    named = {name: tokens[roles[role]] for role, name in _NAMES.items() if role in roles}
    named |= {f"{role}_token": tokens[roles[role]] for role in ("bos", "eos") if role in roles}
    return encoder_spec(tokenizer, named, "The GGUF file's tokenizer")


def _as_word_piece(token: str, kind: int) -> str:
    """A GGUF marks the pieces that start a word, where WordPiece marks those that go on with one."""
    if token.startswith(SPACE):
        return token.removeprefix(SPACE)
    is_special = kind in ADDED_KINDS or (token.startswith("[") and token.endswith("]"))
    return token if is_special else f"##{token}"


def _word_pieces(metadata: Metadata, tokens: list[str], kinds: list[int], roles: Roles) -> Json:
    vocab = {tokens[i]: i for i in reversed(range(len(tokens))) if kinds[i] != Kind.UNUSED}
    # Older files do not say whether they are cased. Only a cased vocabulary has capitals.
    lowercase = bool(key_value(metadata, "ggml.normalizer.lowercase", int, "A" not in vocab))
    strip_accents = bool(key_value(metadata, "ggml.normalizer.strip_accents", int, lowercase))
    unknown, _ = _token(tokens, roles, "unknown")
    # llama.cpp frames every text so, whatever the file's flags say.
    start, end = [_token(tokens, roles, "cls", "bos")], [_token(tokens, roles, "seperator", "eos")]
    return word_pieces(vocab, unknown, lowercase=lowercase, strip_accents=strip_accents) | {
        "added_tokens": _added_tokens(tokens, kinds, roles),
        "post_processor": frame(start, end, end, second_type=1),
    }


def _unigram(metadata: Metadata, tokens: list[str], kinds: list[int], roles: Roles) -> Json:
    scores = key_list(metadata, "scores", int | float, len(tokens))
    if "unknown" not in roles and Kind.UNKNOWN in kinds:
        roles = {**roles, "unknown": kinds.index(Kind.UNKNOWN)}
    # Unused entries pad the end, with a score so low that it would change what an unknown character costs.
    used = 1 + max((i for i, kind in enumerate(kinds) if kind != Kind.UNUSED), default=0)
    vocab = [(token, scores[i] if i < used else 0.0) for i, token in enumerate(tokens[: max(used, _count(roles))])]
    normalizer = None
    if "tokenizer.ggml.precompiled_charsmap" in metadata:
        charsmap = bytes(value & 0xFF for value in key_list(metadata, "precompiled_charsmap", int))
        normalizer = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(charsmap).decode()}
    return {
        "normalizer": normalizer,
        **spaced_words(bool(key_value(metadata, "ggml.add_space_prefix", int, True))),
        "model": {"type": "Unigram", "unk_id": _token(tokens, roles, "unknown")[1], "vocab": vocab},
        "added_tokens": _added_tokens(tokens, kinds, roles),
        "post_processor": _frame(metadata, tokens, roles, bos=True, eos=True, sep=True),
    }


def _with_merges(metadata: Metadata, model: str, tokens: list[str], roles: Roles) -> Json:
    """The vocabulary of a language model, or one like it."""
    tokenizer, _ = tokenizer_from_gguf(metadata, model)
    for token in tokenizer["added_tokens"]:
        token["lstrip"] = token["id"] == roles.get("mask")  # The mask stands for a word and the space before it.
    is_roberta = metadata.get("general.architecture") == "bert"
    has_bos = is_roberta or "post_processor" in tokenizer
    return tokenizer | {"post_processor": _frame(metadata, tokens, roles, bos=has_bos, eos=is_roberta, sep=is_roberta)}


def _frame(metadata: Metadata, tokens: list[str], roles: Roles, *, bos: bool, eos: bool, sep: bool) -> Json:
    """The flags are for a file that lacks them."""

    def added(flag: str, default: bool, *choices: str) -> list[Token]:
        is_added = key_value(metadata, f"ggml.add_{flag}_token", int, default)
        return [_token(tokens, roles, *choices)] if is_added else []

    start, end = added("bos", bos, "bos", "cls"), added("eos", eos, "eos", "seperator")
    return frame(start, end + added("sep", sep, "seperator", "eos"), end, second_type=0)


def _token(tokens: list[str], roles: Roles, *choices: str) -> Token:
    """That of the first of these roles which the file names."""
    for role in choices:
        if role in roles:
            return tokens[roles[role]], roles[role]
    raise damaged_key(f"ggml.{choices[0]}_token_id", "is missing, though texts need that token")


def _added_tokens(tokens: list[str], kinds: list[int], roles: Roles) -> list[Json]:
    """Those that users added are matched after normalization, as transformers adds them."""
    special = {*roles.values(), *(i for i, kind in enumerate(kinds) if kind in (Kind.UNKNOWN, Kind.CONTROL))}
    ids = special | {i for i, kind in enumerate(kinds) if kind == Kind.USER_DEFINED}
    return [added_token(tokens[i], i, i in special) | {"normalized": i not in special} for i in sorted(ids)]


def _count(roles: Roles) -> int:
    """How many tokens it takes to hold all that have a role."""
    return 1 + max(roles.values(), default=0)
