import base64
import json

import pytest

from colibri_jax.errors import ModelError
from colibri_jax.text.sources.from_folder import text_from_folder
from colibri_jax.text.tokenizer import Tokenizer

TOKENS = [*(bytes([byte]) for byte in range(256)), b"ab", b" ab", b"12", b"cd"]
TEKKEN = {
    "config": {"pattern": r" ?\p{L}+|\p{N}|\s+", "default_vocab_size": 269, "default_num_special_tokens": 10},
    "vocab": [{"rank": rank, "token_bytes": base64.b64encode(token).decode()} for rank, token in enumerate(TOKENS)],
    "special_tokens": [{"rank": rank, "token_str": text} for rank, text in enumerate(["<unk>", "<s>", "</s>", "[A]"])],
}


def loaded(folder, tekken):
    (folder / "tekken.json").write_text(json.dumps(tekken))
    return Tokenizer(text_from_folder(folder))


def test_ranks_follow_the_special_tokens_and_end_at_the_models_size(tmp_path):
    tokenizer = loaded(tmp_path, TEKKEN)
    assert tokenizer.encode("[A]abcd ab12") == [1, 3, *(10 + rank for rank in (256, *b"cd", 257, *b"12"))]
    assert tokenizer.stop_ids == {2}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"special_tokens": None}, "does not name its special tokens"),
        ({"config": {}}, "pattern"),
        ({"vocab": [1]}, "wrong type"),
        ({"config": TEKKEN["config"] | {"default_num_special_tokens": 10**12}}, "default_num_special_tokens"),
        ({"config": TEKKEN["config"] | {"default_num_special_tokens": 10.0}}, "default_num_special_tokens"),
        ({"config": TEKKEN["config"] | {"default_vocab_size": None}}, "default_vocab_size"),
        ({"config": TEKKEN["config"] | {"pattern": "("}}, "damaged"),
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(tmp_path, change, cause):
    with pytest.raises(ModelError, match=cause):
        loaded(tmp_path, TEKKEN | change)
