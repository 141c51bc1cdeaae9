"""Encoders' tokenizers against transformers': from folders, and from what llama.cpp's converter writes for them."""

import base64
import json
import logging
import struct
from pathlib import Path

import gguf
import huggingface_hub
import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import pre_tokenizers, processors

from colibri_jax.errors import ModelError
from colibri_jax.text.sources.encoders.from_folder import encoder_text_from_folder
from colibri_jax.text.sources.encoders.from_gguf import encoder_text_from_gguf
from colibri_jax.text.sources.from_gguf import text_from_gguf
from colibri_jax.text.tokenizer import Tokenizer

TEXTS = [
    "",
    " Why is the Sky blue?  ",
    "Crème brûlée, cafe\u0301 à İstanbul, ΟΔΟΣ",
    "天空是蓝色的 かな 한국어",
    "🦙 👩‍👩‍👧!",
    "a\x00b\x07c\u200bd\ufeff e\tf\r\ng\xa0h",
    f"{'s' * 100} {'s' * 101}",
    "the [MASK] is <mask> [SEP] </s> [unused0] ##s ▁a ~",
    "the blueish Skyline",
]
LETTERS = [*"abcdefghijklmnopqrstuvwxyzASWCéèû天空是,?"]
WORD_PIECES = ["[PAD]", "[unused0]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "sky", "Sky", "blue", "##ish", "cafe"]
WORD_PIECES += [*LETTERS, *(f"##{letter}" for letter in LETTERS)]
PIECES = [(piece, -1.0 - i / 8) for i, piece in enumerate(["▁the", "▁sky", "▁blue", "ish", "▁", *LETTERS])]


def charsmap():
    """SentencePiece's double array, for the one rule that `~` becomes `a`."""
    units = [0] * 768
    units[0] = 256 << 10
    units[256 ^ ord("~")] = ord("~") | 1 << 8 | (256 ^ ord("~") ^ 512) << 10
    units[512] = 1 << 31
    return struct.pack(f"<I{len(units)}I", 4 * len(units), *units) + b"a\0"


def byte_pairs(special):
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(TEXTS, min_frequency=1, special_tokens=special, show_progress=False)
    model = json.loads(trained.to_str())["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


def bert(**options):
    return transformers.BertTokenizer({piece: i for i, piece in enumerate(WORD_PIECES)}, **options)


def with_added_word():
    tokenizer = bert()
    tokenizer.add_tokens(["skyline"])
    return tokenizer


def xlm_roberta():
    vocab = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")] + PIECES + [("<mask>", 0.0)]
    return transformers.XLMRobertaTokenizer(vocab, _spm_precompiled_charsmap=charsmap())


def deberta(**options):
    vocab = [(token, 0.0) for token in ("[PAD]", "[CLS]", "[SEP]", "[UNK]")] + PIECES + [("[MASK]", 0.0)]
    return transformers.DebertaV2Tokenizer(vocab, **options)


def roberta():
    mask = tokenizers.AddedToken("<mask>", lstrip=True, special=True)
    return transformers.RobertaTokenizer(*byte_pairs(["<s>", "<pad>", "</s>", "<unk>", "<mask>"]), mask_token=mask)


def modernbert():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(*byte_pairs(["[CLS]", "[SEP]"])))
    backend.normalizer = tokenizers.normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.add_special_tokens([tokenizers.AddedToken("[MASK]", lstrip=True)])
    marks = [("[CLS]", 0), ("[SEP]", 1)]
    backend.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]", marks)
    named = {"cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]"}
    return transformers.TokenizersBackend(tokenizer_object=backend, **named)


def qwen_embedder():
    tokenizer = transformers.Qwen2Tokenizer(*byte_pairs(["<|endoftext|>"]))
    end = "<|endoftext|>"
    ending = processors.TemplateProcessing(f"$A {end}", f"$A {end} $B {end}", [(end, 0)])
    tokenizer.backend_tokenizer.post_processor = ending
    return tokenizer


# Each with the architecture, the model and the pre-tokenizer of its GGUF.
KINDS = {
    "uncased": (bert, ("bert", "bert", "bert-bge")),
    "cased": (lambda: bert(do_lower_case=False), ("bert", "bert", "bert-bge")),
    "accented": (lambda: bert(strip_accents=False), ("bert", "bert", "bert-bge")),
    "added": (with_added_word, ("bert", "bert", "bert-bge")),
    "xlm-roberta": (xlm_roberta, ("bert", "t5", "default")),
    "roberta": (roberta, ("bert", "gpt2", "roberta-bpe")),
    "modernbert": (modernbert, ("modern-bert", "gpt2", "modern-bert")),
    "qwen": (qwen_embedder, ("qwen3", "gpt2", "qwen2")),
    "deberta": (deberta, None),
    "deberta-with-charsmap": (lambda: deberta(_spm_precompiled_charsmap=charsmap()), None),
}
PUBLISHED = {
    "sentence-transformers/all-MiniLM-L6-v2": ("bert", "bert", "jina-v2-en"),
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": ("bert", "t5", "default"),
    "answerdotai/ModernBERT-base": ("modern-bert", "gpt2", "modern-bert"),
}


class Recorder(gguf.GGUFWriter):
    def __init__(self):
        self.metadata = {}

    def add_key_value(self, key, value, *types, **options):
        self.metadata[key] = value


def converted(folder, architecture, model, pre):
    """The roles, the flags and the merges come from the converter's own library."""
    saved, own = json.loads((folder / "tokenizer.json").read_text()), transformers.AutoTokenizer.from_pretrained(folder)
    tokens = own.convert_ids_to_tokens(range(len(own)))
    kinds = [1] * len(tokens)
    for token_id, token in own.added_tokens_decoder.items():
        kinds[token_id] = 3 if token.special else 4
    keys = {"model": model, "pre": pre, "tokens": tokens, "token_type": kinds}
    if model == "bert":
        marked = (token[2:] if token.startswith("##") else f"▁{token}" for token in tokens)
        keys["tokens"] = [token if kind == 3 else mark for token, kind, mark in zip(tokens, kinds, marked, strict=True)]
        flags = {name: saved["normalizer"][name] for name in ("lowercase", "strip_accents")}
        keys |= {f"normalizer.{name}": value for name, value in flags.items() if value is not None}
    if model == "t5":  # SentencePiece's model has no mask.
        tokens[-1], kinds[-1] = f"[PAD{len(tokens) - 2}]", 5
        keys["scores"] = [score for _, score in saved["model"]["vocab"][:-1]] + [-10000.0]
        keys["precompiled_charsmap"] = list(base64.b64decode(saved["normalizer"]["precompiled_charsmap"]))
    writer = Recorder()
    gguf.SpecialVocab(folder, load_merges=model == "gpt2").add_to_gguf(writer, quiet=True)
    ggml = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return {"general.architecture": architecture, **ggml, **writer.metadata}


def from_folder(folder, model_type=None, lowercase=False):
    return encoder_text_from_folder(folder, {"model_type": model_type}, lowercase)


def assert_same_ids(spec, oracle, texts=TEXTS):
    backend = tokenizers.Tokenizer.from_str(spec.tokenizer_json)
    for text in texts:
        for second in (None, "the sky"):
            ours, theirs = backend.encode(text, second), oracle(text, second, return_token_type_ids=True)
            assert (ours.ids, ours.type_ids) == (theirs.input_ids, theirs.token_type_ids), (text, second)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module", params=KINDS)
def readings(request, tmp_path_factory):
    """transformers' tokenizer, and ours from each kind of source."""
    (make, names), folder = KINDS[request.param], tmp_path_factory.mktemp("tokenizer")
    make().save_pretrained(folder)
    specs = [from_folder(folder), *([encoder_text_from_gguf(converted(folder, *names))] if names else [])]
    return transformers.AutoTokenizer.from_pretrained(folder), specs


@pytest.fixture
def bert_folder(tmp_path):
    bert().save_pretrained(tmp_path)
    return tmp_path


def test_texts_and_pairs_get_transformers_ids_and_types(readings):
    oracle, specs = readings
    for spec in specs:
        assert_same_ids(spec, oracle)
        assert Tokenizer(spec).encode_within("the sky") == oracle.encode("the sky", add_special_tokens=False)
        assert spec.special_tokens.get("mask_token") == oracle.mask_token


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.text(st.sampled_from("".join(TEXTS)) | st.characters(codec="utf-8"), max_size=30))
def test_any_text_gets_transformers_ids(readings, text):
    oracle, specs = readings
    for spec in specs:
        assert_same_ids(spec, oracle, [text])


@pytest.mark.parametrize(
    ("make", "changes"),
    [
        (bert, {"do_lower_case": False}),
        (bert, {"strip_accents": False}),
        (bert, {"tokenize_chinese_chars": False}),
        (deberta, {"do_lower_case": True}),
        (deberta, {"split_by_punct": True}),
        (roberta, {"add_prefix_space": True}),
        (xlm_roberta, {"add_prefix_space": False}),
    ],
)
def test_the_config_overrules_the_tokenizers_own_file(tmp_path, make, changes):
    make().save_pretrained(tmp_path)
    before = from_folder(tmp_path)
    edit(tmp_path / "tokenizer_config.json", **changes)
    assert from_folder(tmp_path) != before
    assert_same_ids(from_folder(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path))


def test_a_tokenizer_of_no_special_class_is_taken_as_it_is_but_never_cuts_or_pads(bert_folder, caplog):
    backend = tokenizers.Tokenizer.from_file(str(bert_folder / "tokenizer.json"))
    backend.enable_truncation(4)
    backend.enable_padding(length=9)
    backend.save(str(bert_folder / "tokenizer.json"))
    edit(bert_folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", do_lower_case=False)
    assert_same_ids(from_folder(bert_folder, "bert"), bert())
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_sentence_transformers_lowercases_all_but_special_tokens(tmp_path):
    bert(do_lower_case=False).save_pretrained(tmp_path)
    backend = tokenizers.Tokenizer.from_str(from_folder(tmp_path, lowercase=True).tokenizer_json)
    assert backend.encode("Sky É [MASK]").tokens == ["[CLS]", "sky", "é", "[MASK]", "[SEP]"]


@pytest.mark.parametrize(("start", "line_end"), [("", "\n"), ("\ufeff", "\r\n")])
def test_a_list_of_words_is_enough_for_bert(tmp_path, start, line_end):
    (tmp_path / "vocab.txt").write_bytes((start + line_end.join([*WORD_PIECES, "", ""])).encode())
    assert_same_ids(from_folder(tmp_path, "bert"), bert(), [*TEXTS, "[PAD]"])
    (tmp_path / "added_tokens.json").write_text(json.dumps({"skyline": len(WORD_PIECES)}))
    assert_same_ids(from_folder(tmp_path, "bert"), with_added_word())


@pytest.mark.parametrize(
    ("file", "config"),
    [("sentencepiece.bpe.model", {}), ("spm.model", {}), ("vocab.txt", {"tokenizer_class": "BertJapaneseTokenizer"})],
)
def test_a_tokenizer_that_needs_another_library_is_refused(tmp_path, file, config):
    assert from_folder(tmp_path, "bert") is None
    (tmp_path / file).write_text("\n".join(WORD_PIECES))
    with pytest.raises(ModelError, match=f"has {file} but no tokenizer.json"):
        encoder_text_from_folder(tmp_path, {"model_type": "bert", **config}, lowercase=False)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"do_lower_case": "no"}, "do_lower_case is 'no'"),
        ({"cls_token": "<start>"}, "lacks '<start>', which is its cls_token"),
        ({"added_tokens_decoder": {"first": {"content": "a"}}}, "added_tokens_decoder"),
    ],
)
def test_a_bad_config_is_refused_with_its_key(bert_folder, changes, message):
    edit(bert_folder / "tokenizer_config.json", **changes)
    with pytest.raises(ModelError, match=message):
        from_folder(bert_folder)


@pytest.mark.parametrize("is_cased", [False, True])
def test_an_old_gguf_without_roles_or_flags_is_told_by_its_vocabulary(tmp_path, is_cased):
    pieces = [piece for piece in WORD_PIECES if is_cased or piece.startswith("[") or piece == piece.lower()]
    oracle = transformers.BertTokenizer({piece: i for i, piece in enumerate(pieces)}, do_lower_case=not is_cased)
    oracle.save_pretrained(tmp_path)
    metadata = converted(tmp_path, "bert", "bert", "default")
    old = {key: metadata[key] for key in (f"tokenizer.ggml.{name}" for name in ("model", "tokens", "token_type"))}
    assert_same_ids(encoder_text_from_gguf(old), oracle)


def test_a_gguf_is_refused_without_its_frame_or_with_a_broken_charsmap(tmp_path):
    xlm_roberta().save_pretrained(tmp_path)
    metadata = converted(tmp_path, "bert", "t5", "default")
    with pytest.raises(ModelError, match="bos_token_id is missing"):
        encoder_text_from_gguf(metadata | {"tokenizer.ggml.bos_token_id": -1})
    with pytest.raises(ModelError, match="tokenizer is damaged"):
        encoder_text_from_gguf(metadata | {"tokenizer.ggml.precompiled_charsmap": [255] * 3})
    with pytest.raises(ModelError, match="'t5' tokenizer"):
        text_from_gguf(metadata)


@pytest.mark.real_model
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_tokenizers_give_transformers_ids(name):
    files = ["config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
    folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=files))
    oracle = transformers.AutoTokenizer.from_pretrained(folder)
    assert_same_ids(from_folder(folder), oracle)
    assert_same_ids(encoder_text_from_gguf(converted(folder, *PUBLISHED[name])), oracle)
