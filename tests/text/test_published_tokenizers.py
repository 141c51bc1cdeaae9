import json
from pathlib import Path

import gguf
import huggingface_hub
import pytest
import tokenizers
import transformers

from colibri_jax.text.sources.from_folder import text_from_folder
from colibri_jax.text.sources.from_gguf import text_from_gguf
from colibri_jax.text.tokenizer import Tokenizer

pytestmark = pytest.mark.real_model

PRE_TOKENIZER = {"ibm-granite/granite-3.1-1b-a400m-instruct": "refact", "HuggingFaceTB/SmolLM2-135M-Instruct": "smollm"}
TEXTS = [
    "Why is the sky blue? It's Rayleigh's doing, they'd say.",
    "天空为什么是蓝色的？因为瑞利散射。",
    "def f(x):\n\tif x >= 0x1F:\r\n        return {'a': [1.5e-3]}\n\n",
    "x =    1234567,   8 ½\n\n  9",
    "🦙 👩‍👩‍👧 🇨🇭!",
]


@pytest.fixture(scope="module", params=PRE_TOKENIZER)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def folder(name):
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "merges.txt"]))


def gguf_metadata(name, folder):
    """What a converter writes for this folder."""
    saved = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    control = {token["content"]: token["id"] for token in saved["added_tokens"]}
    vocab = saved["model"]["vocab"] | control
    tokens = sorted(vocab, key=vocab.get)
    special = gguf.SpecialVocab(folder, load_merges=True)
    keys = {
        "model": "gpt2",
        "pre": PRE_TOKENIZER[name],
        "tokens": tokens,
        "token_type": [gguf.TokenType.CONTROL if token in control else gguf.TokenType.NORMAL for token in tokens],
        "merges": special.merges,
        **{f"{role}_token_id": token_id for role, token_id in special.special_token_ids.items()},
    }
    ggml = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return ggml | {"tokenizer.chat_template": special.chat_template}


@pytest.fixture(scope="module", params=["folder", "gguf"])
def ours(request, name, folder):
    from_gguf = request.param == "gguf"
    return Tokenizer(text_from_gguf(gguf_metadata(name, folder)) if from_gguf else text_from_folder(folder))


def test_ids_equal_those_of_the_publishers_tokenizer(ours, folder):
    published = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for text in TEXTS:
        assert ours.encode(text) == published.encode(text).ids
        assert ours.decode(ours.encode(text)) == text


def test_a_chat_tokenizes_and_stops_as_in_transformers(ours, folder):
    # Not AutoTokenizer: in transformers 5 it swaps SmolLM2's published pre-tokenizer for GPT-2's.
    oracle = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(TEXTS)]
    assert ours.encode_chat(messages) == oracle.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert oracle.eos_token_id in ours.stop_ids
