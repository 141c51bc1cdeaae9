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


def byte_level_bpe(pre: PreTokenizer, vocab: dict[str, int], merges: list[str]) -> Json:
    return {
        "normalizer": pre.normalizer,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre.steps},
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "ignore_merges": pre.whole_words},
        "decoder": byte_level(gpt2_words=False),
    }


def with_pattern(pattern: str) -> PreTokenizer:
    """As tiktoken works."""
    return PreTokenizer((_split(pattern), byte_level(gpt2_words=False)), whole_words=True)


def _split(pattern: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _words(*alternatives: str) -> tuple[Json, ...]:
    return _split("|".join((*alternatives, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"))), byte_level(gpt2_words=False)


def _cased(ending: str = "", within: str = "") -> tuple[str, str]:
    """Words that end where a small letter meets a capital. `within` narrows the classes of letters."""
    upper, lower = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{within}]", rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{within}]"
    return f"{_LEAD}{upper}*{lower}+{ending}", f"{_LEAD}{upper}+{lower}*{ending}"


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_NFC = {"type": "NFC"}

_GPT2 = (byte_level(gpt2_words=True),)
_DIGITS_FIRST = ({"type": "Digits", "individual_digits": True}, *_GPT2)
_DIGITS_IN_THREES = _words(_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _SYMBOLS + r"[\r\n]*")
_DIGITS_ALONE = _words(_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}", _SYMBOLS + r"[\r\n]*")
_WITH_ACCENTS = _words(_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
_O200K = _words(*_cased(f"{_CONTRACTION}?"), r"\p{N}{1,3}", _SYMBOLS + r"[\r\n/]*")
_HAN_APART = _words(r"\p{Han}+", *_cased(f"{_CONTRACTION}?", r"&&[^\p{Han}]"), r"\p{N}{1,3}", _SYMBOLS + r"[\r\n]*")
_DEEPSEEK = (
    _split(r"\p{N}{1,3}"),
    _split("[\u4e00-\u9fa5\u3040-\u30ff]+"),  # Han and kana
    *_words(r"[!-/:-@\[-`{-~][A-Za-z]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+", r" ?[\p{P}\p{S}]+[\r\n]*"),
)
_THREES_FROM_THE_RIGHT = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
_TEKKEN, _TEKKEN_THREES = (
    PreTokenizer(_words(*_cased(), digits, _SYMBOLS + r"[\r\n/]*"), whole_words=True, add_bos=True)
    for digits in (r"\p{N}", _THREES_FROM_THE_RIGHT)
)
_LLAMA_CPP_DEFAULT = (
    _split(r"[\p{P}$+<=>^~|]+"),
    _split(r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"),
    _split(r"\p{N}+"),
    _split("[0-9]{3}"),
    byte_level(gpt2_words=False),
)
_QWEN2 = PreTokenizer(_DIGITS_ALONE, _NFC)
_GLM = PreTokenizer(_DIGITS_IN_THREES, whole_words=True)
_LLAMA3 = PreTokenizer(_DIGITS_IN_THREES, whole_words=True, add_bos=True)

UNNAMED = "default"
# For a file that names none, as many of Ollama's do: special tokens that only the vocabularies of one rule have.
NAMES_BY_TOKEN = {
    "<|start_header_id|>": "llama-bpe",
    "<|header_start|>": "llama4",
    "<|constrain|>": "gpt-4o",
    "[AVAILABLE_TOOLS]": "tekken",
}
PRE_TOKENIZERS = {
    UNNAMED: PreTokenizer(_LLAMA_CPP_DEFAULT),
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
    "smaug-bpe": PreTokenizer(_DIGITS_IN_THREES),
    "chatglm-bpe": PreTokenizer(_DIGITS_IN_THREES),
    "qwen2": _QWEN2,
    "deepseek-r1-qwen": _QWEN2,
    "qwen35": PreTokenizer(_WITH_ACCENTS, _NFC),
    "tekken": _TEKKEN,
    "pixtral": _TEKKEN,
    "tekken-num3": _TEKKEN_THREES,
    "olmo": PreTokenizer(_GPT2, _NFC),
    "modern-bert": PreTokenizer(_GPT2, _NFC, add_bos=True),
    "roberta-bpe": PreTokenizer(_GPT2, add_bos=True),
    "gpt-4o": PreTokenizer(_O200K, whole_words=True),
    "inkling": PreTokenizer(_O200K, whole_words=True),
    "inkling2": PreTokenizer(_O200K, whole_words=True),
    "llama4": PreTokenizer(_O200K, whole_words=True, add_bos=True),
    "minimax-m2": PreTokenizer(_O200K, _NFC),
    "glm4": _GLM,
    "glm5": _GLM,
    "deepseek-v3": PreTokenizer(_DEEPSEEK, add_bos=True),
    "joyai-llm": PreTokenizer(_DEEPSEEK),  # The name that DeepSeek's vocabulary gets if it adds no BOS.
    "kimi-k2": PreTokenizer(_HAN_APART, whole_words=True),
}
