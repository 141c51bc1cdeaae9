"""Two small vocabularies, one of each kind, as GGUF metadata."""

import json

import pytest
import tokenizers

from colibri_jax.text.sources.from_gguf import text_from_gguf
from colibri_jax.text.tokenizer import Tokenizer

CORPUS = ["Why is the sky blue? The sky is blue, it's said.", "def f(x):\n    return x  +   12345", "天空是蓝色的"]
CONTROL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def metadata(**keys):
    common = {"bos_token_id": 0, "eos_token_id": 1, "add_bos_token": True}
    ggml = {f"tokenizer.ggml.{key}": value for key, value in (common | keys).items()}
    return ggml | {"tokenizer.chat_template": TEMPLATE}


@pytest.fixture(scope="session")
def trained():
    """A byte-level BPE that the `tokenizers` library trained itself."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(CORPUS, min_frequency=1, special_tokens=CONTROL, show_progress=False)
    tokenizer.add_tokens([tokenizers.AddedToken("<pensée>", normalized=False)])
    return tokenizers.Tokenizer.from_str(tokenizer.to_str())


@pytest.fixture(scope="session")
def bpe_metadata(trained):
    tokens = [trained.id_to_token(i) for i in range(trained.get_vocab_size())]
    kinds = [3] * len(CONTROL) + [1] * (len(tokens) - len(CONTROL) - 1) + [4]
    merges = [" ".join(pair) for pair in json.loads(trained.to_str())["model"]["merges"]]
    return metadata(model="gpt2", pre="gpt-2", tokens=[*tokens, "[PAD]"], token_type=[*kinds, 5], merges=merges)


@pytest.fixture(scope="session")
def spm_metadata():
    pieces = ["bc", "▁a", "ab", "▁ab", "abc", "ca", "▁c", "▁cab", "cab", "▁", "a", "b", "c", "▁▁", "▁▁▁", "▁▁▁▁"]
    tokens = [*CONTROL, "<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    kinds = [3] * len(CONTROL) + [2] + [6] * 256 + [1] * len(pieces)
    # As in Llama 2, runs of spaces share the lowest score.
    scores = [-1e9 if "▁▁" in token else -float(i) for i, token in enumerate(tokens)]
    return metadata(model="llama", tokens=tokens, token_type=kinds, scores=scores, unknown_token_id=4)


@pytest.fixture(scope="session", params=["bpe_metadata", "spm_metadata"])
def spec(request):
    return text_from_gguf(request.getfixturevalue(request.param))


@pytest.fixture(scope="session")
def tokenizer(spec):
    return Tokenizer(spec)


@pytest.fixture(scope="session")
def library(spec):
    """The same vocabulary with none of this package's code around it."""
    return tokenizers.Tokenizer.from_str(spec.tokenizer_json)
