"""A tokenizer rebuilt from the vocabulary in a GGUF file's metadata.

Where llama.cpp and a model's own tokenizer differ, this follows the latter: for Granite's digits after spaces, and
Qwen's combining accents.
"""

import json
import logging

from colibri_jax.errors import ModelError
from colibri_jax.text.backend import Json, added_token, bos_processor, load_backend
from colibri_jax.text.marks import END_THINK, THINK, ends_of_turn, is_frame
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
from colibri_jax.text.sources.pre_tokenizers import NAMES_BY_TOKEN, PRE_TOKENIZERS, UNNAMED, byte_level_bpe
from colibri_jax.text.sources.sampling_defaults import from_gguf_metadata
from colibri_jax.text.spec import TextSpec

log = logging.getLogger(__name__)

MODELS = ("gpt2", "llama", "gemma4")  # The values of `tokenizer.ggml.model` that language models have.

_TEMPLATE_NAMES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_STOP_ROLES = ("eos", "eot", "eom")
_PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")  # Its other added tokens take the white space after them.


def text_from_gguf(metadata: Metadata) -> TextSpec | None:
    """None if the file has no vocabulary."""
    if (model := tokenizer_model(metadata, MODELS)) is None:
        return None
    tokenizer, stop_ids = tokenizer_from_gguf(metadata, model)
    if not stop_ids:
        log.warning("The GGUF file names no end-of-sequence token, so answers end only at max_tokens or a stop string.")
    tokenizer_json = json.dumps({"version": "1.0", **tokenizer}, ensure_ascii=False, separators=(",", ":"))
    load_backend(tokenizer_json, "The GGUF file's tokenizer")  # fail at import, not at the first prompt
    tokens = key_list(metadata, "tokens", str)
    roles = role_ids(metadata, _TEMPLATE_NAMES, len(tokens))
    special_tokens = {_TEMPLATE_NAMES[role]: tokens[token_id] for role, token_id in roles.items()}
    template = key_value(metadata, "chat_template", str, "") or None
    return TextSpec(tokenizer_json, template, special_tokens, tuple(sorted(stop_ids)), from_gguf_metadata(metadata))


def tokenizer_from_gguf(metadata: Metadata, model: str) -> tuple[Json, set[int]]:
    """The tokenizer and its stop ids. `model` is one of MODELS."""
    tokens = key_list(metadata, "tokens", str)
    kinds = list(key_list(metadata, "token_type", int, len(tokens)))
    if model == "llama" and metadata.get("tokenizer.ggml.pre") == "gemma4":  # As Ollama labels it.
        model = "gemma4"
    if model == "llama":  # Gemma's runs of spaces are added tokens, and so are matched before spaces are replaced.
        tokens = [_as_spaces(token) if kinds[i] == Kind.USER_DEFINED else token for i, token in enumerate(tokens)]
    roles = role_ids(metadata, (*_TEMPLATE_NAMES, *_STOP_ROLES), len(tokens))
    added = {token: i for i, token in enumerate(tokens) if kinds[i] in ADDED_KINDS}
    named = {tokens[roles[role]]: roles[role] for role in _STOP_ROLES if role in roles}
    if "tokenizer.ggml.eos_token_ids" in metadata:  # Ollama's key.
        named |= {tokens[i]: i for i in key_list(metadata, "eos_token_ids", int) if 0 <= i < len(tokens)}
    # llama.cpp's files have room for one eos id, and many chat models end their turn with another token.
    stop_ids = {(added | named)[token] for token in ends_of_turn(named, added, add_usual=True)}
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
    added_ids = [i for i in sorted(vocab.values()) if kinds[i] in ADDED_KINDS]
    tokenizer["added_tokens"] = [added_token(tokens[i], i, kinds[i] != Kind.USER_DEFINED) for i in added_ids]
    if model == "llama" and metadata.get("general.architecture") == "phi3":
        for token in tokenizer["added_tokens"]:
            token["rstrip"] = token["content"] not in _PHI3_UNSTRIPPED
    if key_value(metadata, "ggml.add_bos_token", int, add_bos):
        if "bos" not in roles:
            raise damaged_key("ggml.bos_token_id", "is missing, though prompts must start with that token")
        tokenizer["post_processor"] = bos_processor(tokens[roles["bos"]], roles["bos"])
    return tokenizer, stop_ids


def _byte_level_bpe(metadata: Metadata, vocab: dict[str, int]) -> tuple[Json, bool]:
    """The tokenizer, and whether its family adds BOS."""
    name = key_value(metadata, "ggml.pre", str, "") or UNNAMED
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
    merges = key_list(metadata, "merges", str)
    for merge in merges:
        left, _, right = merge.partition(" ")
        if not (left in vocab and right in vocab and left + right in vocab):
            raise damaged_key("ggml.merges", f"has {merge!r}, which the vocabulary lacks")
    return merges


def _sentencepiece(metadata: Metadata, vocab: dict[str, int], kinds: list[int]) -> Json:
    scores = key_list(metadata, "scores", int | float, len(kinds))
    merges = _merges({piece: scores[i] for piece, i in vocab.items() if kinds[i] == Kind.NORMAL})
    is_gemmas = "<start_of_turn>" in vocab  # Ollama's files do not say that it puts no space before a text.
    has_space_prefix = key_value(metadata, "ggml.add_space_prefix", int, not is_gemmas)
    return _with_byte_fallback(metadata, vocab, kinds, merges, has_space_prefix)


def _with_byte_fallback(
    metadata: Metadata, vocab: dict[str, int], kinds: list[int], merges: list[tuple[str, str]], has_space_prefix: bool
) -> Json:
    """BPE over characters, with a stand-in for spaces."""
    unknown = next((piece for piece, i in reversed(vocab.items()) if kinds[i] == Kind.UNKNOWN), None)
    normalizers: list[Json] = [_replace(" ", SPACE)]
    decoders: list[Json] = [_replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    first_space = None
    if has_space_prefix:
        # Mistral's templates write the space after a special token themselves, and it must not be doubled.
        has_marks = "[INST]" in vocab and kinds[vocab["[INST]"]] in ADDED_KINDS
        if has_marks or "' [INST] '" in key_value(metadata, "chat_template", str, ""):
            first_space = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "first", "split": False}
        else:
            normalizers.insert(0, {"type": "Prepend", "prepend": SPACE})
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
    return token if token.strip(SPACE) else " " * len(token)


def _replace(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}
