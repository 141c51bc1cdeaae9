"""A tokenizer rebuilt from tiktoken's list of ranks, as Kimi's models ship it."""

import base64
from collections.abc import Iterable
from pathlib import Path

from colibri_jax.errors import ModelError
from colibri_jax.text.backend import CHARACTER_OF, Json, added_token
from colibri_jax.text.sources.pre_tokenizers import PRE_TOKENIZERS, byte_level_bpe

_KIMI_TOKENS = "<|im_middle|>", "<|end_of_msg|>"  # K2's and Kimi Linear's, and K3's.


def tokenizer_from_tiktoken(path: Path, ranks: str, config: Json) -> Json:
    """`ranks` is the text of `path`, and `config` is its tokenizer_config.json."""
    vocab = vocabulary_of(path, filter(str.strip, ranks.splitlines()))
    added = _added_tokens(path.with_name("tokenizer_config.json"), config, len(vocab))
    # The rule that cuts words is in the repository's Python, which is never run, so the vocabulary must be a known one.
    if not any(token["content"] in _KIMI_TOKENS for token in added):
        raise ModelError(
            f"{path} does not say how to cut text into words, and tokenizer_config.json lacks the <|im_middle|> or "
            "<|end_of_msg|> of Kimi, whose rule is the only one known. Add a tokenizer.json, or use a GGUF."
        )
    merges = merges_of(vocab)
    vocab |= {token["content"]: token["id"] for token in added}  # Or the library would close the gaps between ids.
    return {"version": "1.0", "added_tokens": added, **byte_level_bpe(PRE_TOKENIZERS["kimi-k2"], vocab, merges)}


def merges_of(vocab: dict[str, int]) -> list[str]:
    """tiktoken joins the two neighbours that make the token of the lowest rank, so every cut of a token is a merge."""
    cuts = ((token[:at], token[at:]) for token in vocab for at in range(1, len(token)))
    return [f"{left} {right}" for left, right in cuts if left in vocab and right in vocab]


def vocabulary_of(path: Path, lines: Iterable[str]) -> dict[str, int]:
    """Each line is a token in base64, and its rank."""
    vocab: dict[str, int] = {}
    for number, line in enumerate(lines):
        try:
            data, rank = line.split()
            token = base64.b64decode(data, validate=True).decode("latin-1").translate(CHARACTER_OF)
            is_sound = vocab.setdefault(token, number) == int(rank) == number
        except ValueError:
            is_sound = False
        if not is_sound:
            raise _damaged(path, f"line {number + 1} is not a new token in base64 and the rank {number}")
    if not vocab.keys() >= set(CHARACTER_OF.values()):
        raise _damaged(path, "it lacks a token for some of the 256 bytes")
    return vocab


def _added_tokens(path: Path, config: Json, first_id: int) -> list[Json]:
    listed, added = config.get("added_tokens_decoder", {}), []
    if not isinstance(listed, dict):
        raise _damaged(path, "added_tokens_decoder is not an object")
    for key, entry in listed.items():
        content = entry.get("content") if isinstance(entry, dict) else None
        is_id = key.isdecimal() and len(key) < 9 and int(key) >= first_id
        if not (is_id and isinstance(content, str) and content):
            raise _damaged(path, f"added token {key!r:.40} needs a content, and an id of {first_id} or more")
        added.append(added_token(content, int(key), bool(entry.get("special"))))
    return sorted(added, key=lambda token: token["id"])


def _damaged(path: Path, reason: str) -> ModelError:
    return ModelError(f"{path} is damaged: {reason}. Get a fresh copy of the model.")
