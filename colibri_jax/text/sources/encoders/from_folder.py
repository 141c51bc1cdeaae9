"""An encoder's tokenizer, from a Hugging Face folder.

For a few classes of tokenizer, transformers takes only the vocabulary from tokenizer.json, and makes the steps around
it from tokenizer_config.json. Where the two files disagree, this follows transformers.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from colibri_jax.text.backend import Json, added_token, load_backend
from colibri_jax.text.sources.encoders.parts import (
    LOWERCASE,
    Token,
    encoder_spec,
    frame,
    metaspace,
    spaced_words,
    word_pieces,
)
from colibri_jax.text.sources.from_folder import TOKENIZER_MEMORY_BYTES, named_tokens, refuse_other_tokenizers
from colibri_jax.text.sources.small_files import damaged, is_listed, read_optional_json, read_text
from colibri_jax.text.spec import TextSpec

_BERT_NAMES = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
_ROBERTA_NAMES = {f"{role}_token": f"<{role}>" for role in ("unk", "pad", "mask")}
_ROBERTA_NAMES |= {"bos_token": "<s>", "cls_token": "<s>", "eos_token": "</s>", "sep_token": "</s>"}
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class _Saved:
    """What a folder says."""

    folder: Path
    tokenizer: Json
    config: Json
    named: Mapping[str, str]  # cls_token, sep_token and their like.
    id_of: Callable[[str], int | None]

    def token(self, name: str) -> Token:
        if (token_id := self.id_of(self.named[name])) is None:
            raise damaged(self.folder, f"its vocabulary lacks {self.named[name]!r:.60}, which is its {name}")
        return self.named[name], token_id

    def flag(self, key: str, default: bool) -> bool:
        value = self.config.get(key)
        if not isinstance(value, bool | None):
            raise damaged(self.folder / "tokenizer_config.json", f"{key} is {value!r:.60}, not true or false")
        return default if value is None else value

    @property
    def bert_frame(self) -> Json:
        separator = [self.token("sep_token")]
        return frame([self.token("cls_token")], separator, separator, second_type=1)

    @property
    def charsmap(self) -> Json | None:
        """SentencePiece's table of normalizations."""
        return next((step for step in _normalizers(self.tokenizer) if step.get("type") == "Precompiled"), None)


def _bert(saved: _Saved) -> Json:
    lowercase = saved.flag("do_lower_case", True)
    steps = word_pieces(
        saved.tokenizer["model"]["vocab"],
        saved.token("unk_token")[0],
        lowercase=lowercase,
        strip_accents=saved.flag("strip_accents", lowercase),
        splits_han=saved.flag("tokenize_chinese_chars", True),
    )
    return steps | {"post_processor": saved.bert_frame}


def _xlm_roberta(saved: _Saved) -> Json:
    end = [saved.token("eos_token")]
    post_processor = frame([saved.token("bos_token")], 2 * end, end, second_type=0)
    words = spaced_words(saved.flag("add_prefix_space", True))
    return {"normalizer": saved.charsmap, **words, "post_processor": post_processor}


def _roberta(saved: _Saved) -> Json:
    end = [saved.token("sep_token")]
    prefix = {"add_prefix_space": saved.flag("add_prefix_space", False)}
    return {
        "normalizer": None,
        "pre_tokenizer": {"type": "ByteLevel", **prefix, "trim_offsets": True, "use_regex": True},
        "post_processor": frame([saved.token("cls_token")], 2 * end, end, second_type=0),
    }


def _deberta(saved: _Saved) -> Json:
    def to_space(pattern: str) -> Json:
        return {"type": "Replace", "pattern": {"Regex": pattern}, "content": " "}

    strip_end = {"type": "Strip", "strip_left": False, "strip_right": True}
    normalizers: list[Json] = [LOWERCASE] if saved.flag("do_lower_case", False) else []
    if charsmap := saved.charsmap:
        normalizers += [charsmap, strip_end, to_space(" {2,}")]
    else:
        normalizers += [to_space(r"\s{2,}|[\n\r\t]"), {"type": "NFC"}, strip_end]
    cuts = [{"type": "Punctuation", "behavior": "Isolated"}] if saved.flag("split_by_punct", False) else []
    spaces = metaspace("always" if saved.flag("add_prefix_space", True) else "first")
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*cuts, spaces]},
        "post_processor": saved.bert_frame,
    }


@dataclass(frozen=True)
class _Class:
    """One of transformers' classes of tokenizer."""

    model: str  # The kind of vocabulary that it takes.
    named: Mapping[str, str]  # Unless the folder names others.
    steps: Callable[[_Saved], Json]


_BERT = _Class("WordPiece", _BERT_NAMES, _bert)
_CLASSES = {
    **dict.fromkeys(("BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer"), _BERT),
    "XLMRobertaTokenizer": _Class("Unigram", _ROBERTA_NAMES, _xlm_roberta),
    "RobertaTokenizer": _Class("BPE", _ROBERTA_NAMES, _roberta),
    "DebertaV2Tokenizer": _Class("Unigram", _BERT_NAMES, _deberta),
}
_CLASSES_BY_MODEL_TYPE = {
    "bert": "BertTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
    "roberta": "RobertaTokenizer",
    "deberta-v2": "DebertaV2Tokenizer",
}


def encoder_text_from_folder(folder: Path, model_config: Mapping[str, object], lowercase: bool) -> TextSpec | None:
    """None if the folder has no tokenizer at all. `lowercase` is sentence-transformers' own `do_lower_case`."""
    config = read_optional_json(folder / "tokenizer_config.json")
    declared = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    name = str(declared or _CLASSES_BY_MODEL_TYPE.get(str(model_config.get("model_type"))))
    kind = _CLASSES.get(name.removesuffix("Fast"))
    if is_listed(path := folder / "tokenizer.json"):
        tokenizer = read_optional_json(path, TOKENIZER_MEMORY_BYTES)
    elif kind == _BERT and is_listed(path := folder / "vocab.txt"):
        tokenizer = _from_word_list(path)
    else:
        refuse_other_tokenizers(folder, ("sentencepiece.bpe.model", "spm.model", "vocab.txt"))
        return None
    backend = load_backend(json.dumps(tokenizer), str(path))
    if kind and kind.model != type(backend.model).__name__:
        kind = None
    named = named_tokens(read_optional_json(folder / "special_tokens_map.json")) | named_tokens(config)
    named = {**(kind.named if kind else {}), **named}
    saved = _Saved(folder, tokenizer, config, named, backend.token_to_id)
    tokenizer = tokenizer | (kind.steps(saved) if kind else {}) | {"added_tokens": _added_tokens(saved)}
    if lowercase and LOWERCASE not in (normalizers := _normalizers(tokenizer)):
        tokenizer["normalizer"] = {"type": "Sequence", "normalizers": [LOWERCASE, *normalizers]}
    del backend, saved  # The next step loads a second one.
    return encoder_spec(tokenizer, named, str(path))


def _from_word_list(path: Path) -> Json:
    """A token's id is the number of its line. Those that were added later are in added_tokens.json."""
    lines = read_text(path).rstrip(" \t\n").split("\n")
    vocab = {line.rstrip(): token_id for token_id, line in enumerate(lines)}
    added = read_optional_json(path.with_name("added_tokens.json"))
    if not all(type(token_id) is int for token_id in added.values()):
        raise damaged(path.with_name("added_tokens.json"), "it does not map tokens to numbers")
    tokens = [
        added_token(token, token_id, is_special=False) | {"normalized": True} for token, token_id in added.items()
    ]
    return word_pieces(vocab, "[UNK]", lowercase=False, strip_accents=None) | {"added_tokens": tokens}


def _added_tokens(saved: _Saved) -> list[Json]:
    """Those of tokenizer.json, as tokenizer_config.json changes them, and the named ones."""
    tokens = {token["content"]: token for token in saved.tokenizer.get("added_tokens", ())}
    listed = saved.config.get("added_tokens_decoder") or {}
    if not isinstance(listed, dict) or not all(map(_is_listed_token, listed, listed.values())):
        raise damaged(saved.folder / "tokenizer_config.json", "added_tokens_decoder does not map numbers to tokens")
    for token_id, entry in listed.items():
        flags = {flag: bool(entry[flag]) for flag in _TOKEN_FLAGS if flag in entry}
        tokens[entry["content"]] = added_token(entry["content"], int(token_id), is_special=False) | flags
    for token in saved.named.values():
        if token not in tokens and (named_id := saved.id_of(token)) is not None:
            tokens[token] = added_token(token, named_id, is_special=True)
    return sorted(tokens.values(), key=lambda token: token["id"])


def _is_listed_token(token_id: str, entry: object) -> bool:
    is_number = token_id.isdecimal() and len(token_id) < 10
    return is_number and isinstance(entry, dict) and isinstance(entry.get("content"), str)


def _normalizers(tokenizer: Json) -> list[Json]:
    normalizer = tokenizer.get("normalizer")
    return normalizer.get("normalizers", [normalizer]) if normalizer else []
