"""The keys of a GGUF file that describe its tokenizer, read with checks."""

from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from typing import Any

from colibri_jax.errors import ModelError

Metadata = Mapping[str, Any]


class Kind(IntEnum):
    """The values of `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


ADDED_KINDS = (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's stand-in for a space
_MODEL_NAMES = {"gpt2": "byte-level BPE", "llama": "SentencePiece", "bert": "WordPiece", "t5": "Unigram"}


def tokenizer_model(metadata: Metadata, supported: Sequence[str]) -> str | None:
    """None if the file has no vocabulary."""
    model = key_value(metadata, "ggml.model", str, "none")
    if model in ("none", "no_vocab"):
        return None
    if model not in supported:
        *others, last = (
            f"{name!r} ({_MODEL_NAMES[name]})" if name in _MODEL_NAMES else repr(name) for name in supported
        )
        raise ModelError(
            f"The GGUF file has a {model!r} tokenizer; only {', '.join(others)} and {last} are supported. "
            "Use the model's safetensors instead."
        )
    return model


def role_ids(metadata: Metadata, roles: Iterable[str], vocab_size: int) -> dict[str, int]:
    """Converters write "no such token" as -1, or as that number unsigned."""
    ids = {role: key_value(metadata, f"ggml.{role}_token_id", int, -1) for role in roles}
    return {role: token_id for role, token_id in ids.items() if 0 <= token_id < vocab_size}


def key_value(metadata: Metadata, key: str, kind: type, default: Any) -> Any:
    value = metadata.get(f"tokenizer.{key}", default)
    if not isinstance(value, kind):
        raise damaged_key(key, f"has type {type(value).__name__}, not {kind.__name__}")
    return value


def key_list(metadata: Metadata, key: str, kind: Any, length: int | None = None) -> list[Any]:
    values = metadata.get(f"tokenizer.ggml.{key}")
    if not isinstance(values, list) or not all(isinstance(value, kind) for value in values):
        raise damaged_key(f"ggml.{key}", "is missing or of the wrong type")
    if length not in (None, len(values)):
        raise damaged_key(f"ggml.{key}", f"has {len(values)} entries for {length} tokens")
    return values


def damaged_key(key: str, reason: str) -> ModelError:
    return ModelError(f"The GGUF file is damaged: tokenizer.{key} {reason}. Get a fresh copy of the model.")
