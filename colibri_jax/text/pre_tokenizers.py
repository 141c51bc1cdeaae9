"""How byte-level vocabularies cut text into words. A GGUF file gives only the name of the rule."""

from dataclasses import dataclass

from colibri_jax.text.backend import Json


@dataclass(frozen=True)
class PreTokenizer:
    steps: tuple[Json, ...]
    normalizer: Json | None = None
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges would make of it
    add_bos: bool = False  # for files that do not say


def byte_level(*, gpt2_words: bool) -> Json:
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": gpt2_words}


def _words(*alternatives: str) -> tuple[Json, ...]:
    pattern = "|".join((*alternatives, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"))
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return split, byte_level(gpt2_words=False)


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"

_GPT2 = (byte_level(gpt2_words=True),)
_DIGITS_FIRST = ({"type": "Digits", "individual_digits": True}, *_GPT2)
_DIGITS_IN_THREES = _words(_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _SYMBOLS + r"[\r\n]*")
_DIGITS_ALONE = _words(_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}", _SYMBOLS + r"[\r\n]*")
_BY_CASE = _words(f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*", r"\p{N}", _SYMBOLS + r"[\r\n/]*")
_LLAMA3 = PreTokenizer(_DIGITS_IN_THREES, whole_words=True, add_bos=True)

PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer(_GPT2),
    # Granite's files carry this name. llama.cpp cuts digits off first; IBM's own tokenizer does not, and the two
    # disagree on a digit after several spaces. This follows IBM.
    "refact": PreTokenizer(_GPT2),
    "smollm": PreTokenizer(_DIGITS_FIRST),
    "starcoder": PreTokenizer(_DIGITS_FIRST),
    "llama-bpe": _LLAMA3,
    "llama-v3": _LLAMA3,
    "llama3": _LLAMA3,
    "dbrx": PreTokenizer(_DIGITS_IN_THREES),
    "qwen2": PreTokenizer(_DIGITS_ALONE, normalizer={"type": "NFC"}),
    "tekken": PreTokenizer(_BY_CASE, whole_words=True, add_bos=True),
}
