import itertools

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from colibri_jax.errors import ModelError
from colibri_jax.text.sources.from_gguf import text_from_gguf
from colibri_jax.text.tokenizer import Tokenizer

WORDS = ["the", " sky", "  ", "\n", "12345", "'s", "天空", "🦙", "<|im_end|>", "<pensée>"]


def changed(metadata, **keys):
    """None removes a key."""
    merged = metadata | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return {key: value for key, value in merged.items() if value is not None}


def rebuilt(metadata, **keys):
    return Tokenizer(text_from_gguf(changed(metadata, **keys)))


@given(text=st.lists(st.sampled_from(WORDS) | st.text(max_size=3)).map("".join))
def test_a_byte_level_vocabulary_gives_the_ids_of_its_original(bpe_metadata, trained, text):
    assert rebuilt(bpe_metadata, add_bos_token=False).encode(text) == trained.encode(text).ids


def sentencepiece(text, scores):
    """The algorithm itself: join the best-scoring neighbours, leftmost first, then spell the rest as bytes."""
    pieces = list(text.replace(" ", "▁"))
    while joins := [(-scores[a + b], at) for at, (a, b) in enumerate(itertools.pairwise(pieces)) if a + b in scores]:
        at = min(joins)[1]
        pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
    spelled = ([piece] if piece in scores else [f"<0x{byte:02X}>" for byte in piece.encode()] for piece in pieces)
    return list(itertools.chain.from_iterable(spelled))


@given(text=st.lists(st.sampled_from([*"abc é🦙", "   ", " cab"]), min_size=1).map("".join), prefix=st.booleans())
def test_merges_from_scores_tokenize_as_sentencepiece_does(spm_metadata, text, prefix):
    tokens = spm_metadata["tokenizer.ggml.tokens"]
    scores = dict(zip(tokens, spm_metadata["tokenizer.ggml.scores"], strict=True))
    tokenizer = rebuilt(spm_metadata, add_space_prefix=prefix)
    ids = tokenizer.encode(text)
    assert [tokens[i] for i in ids] == ["<s>", *sentencepiece(" " * prefix + text, scores)]
    assert tokenizer.decode(ids) == text


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("gpt-2 refact", "myVar|'|S| | 12345|;/|\n"),
        ("smollm starcoder", "myVar|'|S|  |1|2|3|4|5|;/|\n"),
        ("llama-bpe llama3 llama-v3 dbrx smaug-bpe chatglm-bpe", "myVar|'S| | |123|45|;/\n"),
        ("qwen2", "myVar|'S| | |1|2|3|4|5|;/\n"),
        ("gpt-4o llama4 minimax-m2 inkling inkling2", "my|Var'S| | |123|45|;/\n"),
        ("tekken-num3", "my|Var|'S| | |12|345|;/\n"),
        ("default", "myVar|'|S| | |123|45|;/|\n"),
        ("tekken", "my|Var|'S| | |1|2|3|4|5|;/\n"),
    ],
)
def test_each_pre_tokenizer_cuts_words_its_own_way(bpe_metadata, names, words):
    text = words.replace("|", "")
    for name in names.split():
        library = tokenizers.Tokenizer.from_str(text_from_gguf(changed(bpe_metadata, pre=name)).tokenizer_json)
        assert "|".join(text[start:end] for _, (start, end) in library.pre_tokenizer.pre_tokenize_str(text)) == words


def test_a_file_that_names_no_pre_tokenizer_is_known_by_its_tokens_or_warned_of(bpe_metadata, caplog):
    tokens = [*bpe_metadata["tokenizer.ggml.tokens"][:-2], "<|header_start|>", "[PAD]"]
    named, unnamed = (text_from_gguf(changed(bpe_metadata, tokens=tokens, pre=pre)) for pre in ("llama4", None))
    assert named == unnamed and not caplog.records
    assert rebuilt(bpe_metadata, pre=None).encode("a") and "names no pre-tokenizer" in caplog.text


@pytest.mark.parametrize("labels", [{"model": "gemma4"}, {"model": "llama", "pre": "gemma4"}])
def test_gemma_4_merges_in_the_listed_order_and_adds_no_space(spm_metadata, labels):
    tokenizer = rebuilt(spm_metadata, merges=["a b", "▁ ab", "b c"], **labels)
    ids = tokenizer.encode("abc ab\n")
    assert [spm_metadata["tokenizer.ggml.tokens"][i] for i in ids] == ["<s>", "ab", "c", "▁ab", "<0x0A>"]


def test_gemma_3s_runs_of_spaces_are_matched_however_a_file_spells_them(spm_metadata):
    tokens = spm_metadata["tokenizer.ggml.tokens"]
    kinds = [*spm_metadata["tokenizer.ggml.token_type"][:-3], 4, 4, 4]
    tokenizer = rebuilt(spm_metadata, token_type=kinds, add_space_prefix=False)
    assert tokenizer.encode("a   b")[1:] == [tokens.index(token) for token in ("a", "▁▁▁", "b")]


def test_phi_3s_marks_take_the_line_break_after_them(spm_metadata):
    tokenizer = rebuilt(spm_metadata | {"general.architecture": "phi3"})
    assert tokenizer.encode("<|im_end|>\nab") == tokenizer.encode("<|im_end|>ab")


def test_llama_3_takes_a_whole_word_that_no_merge_reaches(bpe_metadata, trained):
    assert rebuilt(bpe_metadata, pre="llama3", merges=[]).encode(" sky") == [0, trained.token_to_id("Ġsky")]
    assert len(rebuilt(bpe_metadata, pre="dbrx", merges=[]).encode(" sky")) == 5


@pytest.mark.parametrize(
    ("pre", "stated", "added"), [("gpt-2", None, False), ("llama3", None, True), ("llama3", False, False)]
)
def test_bos_follows_the_file_and_then_the_family(bpe_metadata, pre, stated, added):
    assert (rebuilt(bpe_metadata, pre=pre, add_bos_token=stated).encode("a")[0] == 0) == added


def test_stop_ids_come_from_every_role_and_from_known_ends_of_turn(bpe_metadata):
    assert rebuilt(bpe_metadata).stop_ids == {1, 3}
    assert rebuilt(bpe_metadata, eot_token_id=2, eom_token_id=0, eos_token_id=2**32 - 1).stop_ids == {0, 2, 3}
    assert rebuilt(bpe_metadata, eos_token_ids=[1, 2]).stop_ids == {1, 2, 3}


def test_a_stop_token_of_the_wrong_kind_is_still_special(spm_metadata):
    tokenizer = rebuilt(spm_metadata, token_type=[1, 1, 3, 4, *spm_metadata["tokenizer.ggml.token_type"][4:]])
    assert tokenizer.encode("<s></s><|im_end|>") == [0, 1, 3]
    assert tokenizer.decode([0, 1, 3]) == ""


def test_user_defined_tokens_show_and_padding_does_not(bpe_metadata):
    count = len(bpe_metadata["tokenizer.ggml.tokens"])
    assert rebuilt(bpe_metadata).decode([count - 2, count - 1]) == "<pensée>"


@pytest.mark.parametrize("metadata", [{}, {"tokenizer.ggml.model": "no_vocab"}])
def test_a_file_may_have_no_vocabulary(metadata):
    assert text_from_gguf(metadata) is None


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pre": "falcon"}, "'falcon' is not known"),
        ({"model": "bert"}, "'bert' tokenizer"),
        ({"model": "llama"}, "scores is missing"),
        ({"tokens": [1, 2]}, "tokens is missing or of the wrong type"),
        ({"token_type": [1]}, "token_type has 1 entries"),
        ({"merges": ["q z"]}, "merges has 'q z'"),
        ({"eos_token_id": "two"}, "eos_token_id has type str"),
        ({"bos_token_id": 10**6}, "bos_token_id is missing"),
    ],
)
def test_an_unknown_or_damaged_vocabulary_is_refused_by_name(bpe_metadata, keys, message):
    with pytest.raises(ModelError, match=message):
        text_from_gguf(changed(bpe_metadata, **keys))
