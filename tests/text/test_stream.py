import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from colibri_jax.errors import SettingsError
from colibri_jax.text.stream import TextStream


def pieces(stream, ids):
    return [*map(stream.push, ids), stream.flush()]


@given(ids=st.lists(st.integers(-1, 400)))
def test_any_ids_stream_to_their_decoded_text(tokenizer, ids):
    assert "".join(pieces(TextStream(tokenizer), ids)) == tokenizer.decode(ids)


def test_a_character_shows_when_its_last_byte_arrives(tokenizer):
    assert pieces(TextStream(tokenizer), tokenizer.encode("🦙"))[-5:] == ["", "", "", "🦙", ""]


def test_an_unfinished_character_is_flushed_as_a_replacement(tokenizer):
    assert "".join(pieces(TextStream(tokenizer), tokenizer.encode("a🦙")[:-1])) == "a\ufffd"


def test_special_tokens_and_ids_past_the_vocabulary_show_nothing(tokenizer):
    assert pieces(TextStream(tokenizer), [0, 3, 10**6, 2**40, -1]) == [""] * 6


@given(text=st.text("abc é"), stops=st.lists(st.text("abc é", min_size=1, max_size=3), max_size=3))
@example(text="cab", stops=["cab", "a"])  # one token holds both
def test_text_ends_before_the_first_stop_string_to_be_completed(tokenizer, text, stops):
    ends = [(end, end - len(stop)) for end in range(len(text) + 1) for stop in stops if text[:end].endswith(stop)]
    stream = TextStream(tokenizer, stops)
    assert "".join(pieces(stream, tokenizer.encode(text))) == (text[: min(ends)[1]] if ends else text)
    assert stream.stopped == bool(ends)


def test_only_a_possible_stop_string_is_held_back(tokenizer):
    shown = pieces(TextStream(tokenizer, "XYZ"), tokenizer.encode("QXYXQX"))
    assert shown[-7:] == ["Q", "", "", "XY", "XQ", "", "X"]


@given(text=st.text("abc ", min_size=1), data=st.data())
def test_an_answer_continues_its_prompt_with_the_right_spaces(tokenizer, library, text, data):
    ids = tokenizer.encode(text)
    cut = data.draw(st.integers(0, len(ids)))
    answer = "".join(pieces(TextStream(tokenizer, prompt_ids=ids[:cut]), ids[cut:]))
    assert library.decode(ids[:cut]) + answer == text


def test_an_answer_after_a_special_token_starts_afresh(tokenizer):
    stream = TextStream(tokenizer, prompt_ids=tokenizer.encode("cab<|im_start|>"))
    assert "".join(pieces(stream, tokenizer.encode("ab ab"))) == "ab ab"


def test_an_empty_stop_string_is_refused(tokenizer):
    with pytest.raises(SettingsError, match="stop string"):
        TextStream(tokenizer, ["end", ""])
