"""A tokenizer rebuilt from the vocabulary in a GGUF file's metadata.

Where llama.cpp and a model's own tokenizer differ, this follows the latter: for Granite's digits after spaces, and
Qwen's combining accents.
"""

import json
import logging
from collections.abc import Mapping
from enum import IntEnum
from typing import Any

from colibri_jax.errors import ModelError
from colibri_jax.text.backend import Json, added_token, bos_processor, load_backend
from colibri_jax.text.marks import END_THINK, THINK, ends_of_turn, is_frame
from colibri_jax.text.sources.pre_tokenizers import NAMES_BY_TOKEN, PRE_TOKENIZERS, UNNAMED, byte_level_bpe
from colibri_jax.text.sources.sampling_defaults import from_gguf_metadata
from colibri_jax.text.spec import TextSpec

log = logging.getLogger(__name__)

Metadata = Mapping[str, Any]


class Kind(IntEnum):
    """The values of `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


_ADDED_KINDS = (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)
_TEMPLATE_NAMES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_STOP_ROLES = ("eos", "eot", "eom")
_PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")  # Its other added tokens take the white space after them.
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's stand-in for a space


def text_from_gguf(metadata: Metadata) -> TextSpec | None:
    """None if the file has no vocabulary."""
    model = _value(metadata, "ggml.model", str, "none")
    if model in ("none", "no_vocab"):
        return None
    if model not in ("gpt2", "llama", "gemma4"):
        raise ModelError(
            f"The GGUF file has a {model!r} tokenizer; only 'gpt2' (byte-level BPE), 'llama' (SentencePiece) "
            "and 'gemma4' are supported. Use the model's safetensors instead."
        )
    tokens = _list(metadata, "tokens", str)
    kinds = list(_list(metadata, "token_type", int, len(tokens)))
    if model == "llama" and metadata.get("tokenizer.ggml.pre") == "gemma4":  # As Ollama labels it.
        model = "gemma4"
    if model == "llama":  # Gemma's runs of spaces are added tokens, and so are matched before spaces are replaced.
        tokens = [_as_spaces(token) if kinds[i] == Kind.USER_DEFINED else token for i, token in enumerate(tokens)]
    roles = _role_ids(metadata, len(tokens))
    added = {token: i for i, token in enumerate(tokens) if kinds[i] in _ADDED_KINDS}
    named = {tokens[roles[role]]: roles[role] for role in _STOP_ROLES if role in roles}
    if "tokenizer.ggml.eos_token_ids" in metadata:  # Ollama's key.
        named |= {tokens[i]: i for i in _list(metadata, "eos_token_ids", int) if 0 <= i < len(tokens)}
    # llama.cpp's files have room for one eos id, and many chat models end their turn with another token.
    stop_ids = {(added | named)[token] for token in ends_of_turn(named, added, add_usual=True)}
    if not stop_ids:
        log.warning("The GGUF file names no end-of-sequence token, so answers end only at max_tokens or a stop string.")
    for token, i in added.items():
        if token in (THINK, END_THINK):  # Kimi's are control tokens, but without them reasoning runs into the answer.
            kinds[i] = Kind.USER_DEFINED
        elif is_frame(token):
            kinds[i] = Kind.CONTROL
    # Converters often give BOS and the stop tokens the wrong kind, so their role decides.
    for i in stop_ids | ({roles["bos"]} if "bos" in roles else set()):
        kinds[i] = Kind.CONTROL
    # Unused entries only pad the embedding. Of two equal spellings the first wins.
    vocab = {tokens[i]: i for i in reversed(range(len(tokens))) if kinds[i] != Kind.UNUSED}

    if model == "gpt2":
        tokenizer, add_bos = _byte_level_bpe(metadata, vocab)
    elif model == "gemma4":
        merges = [merge.partition(" ")[::2] for merge in _listed_merges(metadata, vocab)]
        tokenizer, add_bos = _with_byte_fallback(metadata, vocab, kinds, merges, has_space_prefix=False), True
    else:
        tokenizer, add_bos = _sentencepiece(metadata, vocab, kinds), True
    added_ids = [i for i in sorted(vocab.values()) if kinds[i] in _ADDED_KINDS]
    tokenizer["added_tokens"] = [added_token(tokens[i], i, kinds[i] != Kind.USER_DEFINED) for i in added_ids]
    if model == "llama" and metadata.get("general.architecture") == "phi3":
        for token in tokenizer["added_tokens"]:
            token["rstrip"] = token["content"] not in _PHI3_UNSTRIPPED
    if _value(metadata, "ggml.add_bos_token", int, add_bos):
        if "bos" not in roles:
            raise _damaged("ggml.bos_token_id", "is missing, though prompts must start with that token")
        tokenizer["post_processor"] = bos_processor(tokens[roles["bos"]], roles["bos"])

    tokenizer_json = json.dumps({"version": "1.0", **tokenizer}, ensure_ascii=False, separators=(",", ":"))
    load_backend(tokenizer_json, "The GGUF file's tokenizer")  # fail at import, not at the first prompt
    special_tokens = {name: tokens[roles[role]] for role, name in _TEMPLATE_NAMES.items() if role in roles}
    template = _value(metadata, "chat_template", str, "") or None
    return TextSpec(tokenizer_json, template, special_tokens, tuple(sorted(stop_ids)), from_gguf_metadata(metadata))


def _byte_level_bpe(metadata: Metadata, vocab: dict[str, int]) -> tuple[Json, bool]:
    """The tokenizer, and whether its family adds BOS."""
    name = _value(metadata, "ggml.pre", str, "") or UNNAMED
    if name == UNNAMED:
        name = next((known for token, known in NAMES_BY_TOKEN.items() if token in vocab), UNNAMED)
    if name == UNNAMED:
        log.warning(
            "The GGUF file names no pre-tokenizer, so text is cut into words as llama.cpp does by default. That may "
            "give tokens that the model was not trained on, and worse answers. Use a newer GGUF if there is one."
        )
    if name not in PRE_TOKENIZERS:
        raise ModelError(
            f"The GGUF file's pre-tokenizer {name!r} is not known, and a guess would cut prompts into the wrong "
            f"tokens. Known ones: {', '.join(sorted(PRE_TOKENIZERS))}. Use the model's safetensors instead."
        )
    pre = PRE_TOKENIZERS[name]
    return byte_level_bpe(pre, vocab, _listed_merges(metadata, vocab)), pre.add_bos


def _listed_merges(metadata: Metadata, vocab: dict[str, int]) -> list[str]:
    merges = _list(metadata, "merges", str)
    for merge in merges:
        left, _, right = merge.partition(" ")
        if not (left in vocab and right in vocab and left + right in vocab):
            raise _damaged("ggml.merges", f"has {merge!r}, which the vocabulary lacks")
    return merges


def _sentencepiece(metadata: Metadata, vocab: dict[str, int], kinds: list[int]) -> Json:
    scores = _list(metadata, "scores", int | float, len(kinds))
    merges = _merges({piece: scores[i] for piece, i in vocab.items() if kinds[i] == Kind.NORMAL})
    is_gemmas = "<start_of_turn>" in vocab  # Ollama's files do not say that it puts no space before a text.
    has_space_prefix = _value(metadata, "ggml.add_space_prefix", int, not is_gemmas)
    return _with_byte_fallback(metadata, vocab, kinds, merges, has_space_prefix)


def _with_byte_fallback(
    metadata: Metadata, vocab: dict[str, int], kinds: list[int], merges: list[tuple[str, str]], has_space_prefix: bool
) -> Json:
    """BPE over characters, with a stand-in for spaces."""
    unknown = next((piece for piece, i in reversed(vocab.items()) if kinds[i] == Kind.UNKNOWN), None)
    normalizers: list[Json] = [_replace(" ", _SPACE)]
    decoders: list[Json] = [_replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    first_space = None
    if has_space_prefix:
        # Mistral's templates write the space after a special token themselves, and it must not be doubled.
        has_marks = "[INST]" in vocab and kinds[vocab["[INST]"]] in _ADDED_KINDS
        if has_marks or "' [INST] '" in _value(metadata, "chat_template", str, ""):
            first_space = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "first", "split": False}
        else:
            normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    model = {"vocab": vocab, "merges": merges, "unk_token": unknown, "fuse_unk": True, "byte_fallback": True}
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": first_space,
        "model": {"type": "BPE", **model},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the best-scoring piece, so every cut of a piece is a merge.

    It breaks ties leftmost first. Putting the longer left half first does the same to a run of one character.
    """
    cuts = ((piece[:at], piece[at:]) for piece in scores for at in range(1, len(piece)))
    merges = [(left, right) for left, right in cuts if left in scores and right in scores]
    return sorted(merges, key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0]), -len(pair[1])))


def _as_spaces(token: str) -> str:
    return token if token.strip(_SPACE) else " " * len(token)


def _replace(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _role_ids(metadata: Metadata, vocab_size: int) -> dict[str, int]:
    """Converters write "no such token" as -1, or as that number unsigned."""
    ids = {role: _value(metadata, f"ggml.{role}_token_id", int, -1) for role in (*_TEMPLATE_NAMES, *_STOP_ROLES)}
    return {role: token_id for role, token_id in ids.items() if 0 <= token_id < vocab_size}


def _value(metadata: Metadata, key: str, kind: type, default: Any) -> Any:
    value = metadata.get(f"tokenizer.{key}", default)
    if not isinstance(value, kind):
        raise _damaged(key, f"has type {type(value).__name__}, not {kind.__name__}")
    return value


def _list(metadata: Metadata, key: str, kind: Any, length: int | None = None) -> list[Any]:
    values = metadata.get(f"tokenizer.ggml.{key}")
    if not isinstance(values, list) or not all(isinstance(value, kind) for value in values):
        raise _damaged(f"ggml.{key}", "is missing or of the wrong type")
    if length not in (None, len(values)):
        raise _damaged(f"ggml.{key}", f"has {len(values)} entries for {length} tokens")
    return values


def _damaged(key: str, reason: str) -> ModelError:
    return ModelError(f"The GGUF file is damaged: tokenizer.{key} {reason}. Get a fresh copy of the model.")
