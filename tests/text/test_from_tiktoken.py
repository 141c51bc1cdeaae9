import base64
import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from colibri_jax.errors import ModelError
from colibri_jax.text.sources.from_folder import text_from_folder
from colibri_jax.text.tokenizer import Tokenizer

TOKENS = [bytes([byte]) for byte in range(256)] + [b"bc", b"ab", b"aa", b"abc", b"aab", b"cccc", b"\xc3\xa9", b"caa"]
RANKS = "".join(f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(TOKENS))
ADDED = {
    "270": {"content": "[EOS]", "special": True},
    "275": {"content": "<|im_middle|>", "special": True},
    "280": {"content": "<think>", "special": False},
}


def read(folder, ranks=RANKS, added=ADDED):
    (folder / "tiktoken.model").write_text(ranks)
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added, "eos_token": "[EOS]"}))
    return Tokenizer(text_from_folder(folder))


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    return read(tmp_path_factory.mktemp("kimi"))


def by_ranks(word):
    """The algorithm itself: a word that is a token stays whole, and in others the lowest rank joins first."""
    parts = [word] if word in TOKENS else [bytes([byte]) for byte in word]
    while joins := [
        (TOKENS.index(a + b), at) for at, (a, b) in enumerate(itertools.pairwise(parts)) if a + b in TOKENS
    ]:
        at = min(joins)[1]
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return list(map(TOKENS.index, parts))


@given(word=st.lists(st.sampled_from([*"abcé", "cccc"]), min_size=1).map("".join))
def test_a_word_is_joined_by_ranks(kimi, word):
    assert kimi.encode(word) == by_ranks(word.encode())
    assert kimi.decode(kimi.encode(word)) == word


def test_added_tokens_keep_their_ids_across_gaps(kimi):
    assert kimi.encode("<think><|im_middle|>[EOS]") == [280, 275, 270]
    assert (kimi.stop_ids, kimi.decode([280, 275, 272])) == ({270}, "<think>")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"ranks": RANKS + "!! 264"}, "line 265 is not"),
        ({"ranks": RANKS + "YWI= 264"}, "line 265 is not"),
        ({"ranks": RANKS + "eHl6 300"}, "line 265 is not"),
        ({"ranks": ""}, "256 bytes"),
        ({"added": {}}, "does not say how to cut"),
        ({"added": []}, "added_tokens_decoder"),
        ({"added": {"5": {"content": "x"}}}, "an id of 264 or more"),
    ],
)
def test_an_unknown_or_damaged_vocabulary_is_refused_by_name(tmp_path, files, message):
    with pytest.raises(ModelError, match=message):
        read(tmp_path, **files)
