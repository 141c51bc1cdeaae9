"""Guesses change the time of an answer and nothing else."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import colibri_jax
from colibri_jax.generation import speculation
from colibri_jax.generation.drafters import LONGEST_MATCH, DraftToken, look_up
from colibri_jax.generation.speculation import Speculator
from colibri_jax.plan import make_plan
from tests import tiny

PROMPT = np.random.default_rng(2).integers(0, 300, 50).tolist()


@pytest.fixture
def eager(monkeypatch):
    """Guess whatever it costs: a tiny model's times are noise."""
    monkeypatch.setattr(
        speculation, "best_choice", lambda chances, *costs: speculation.Choice(next(gains), len(chances))
    )
    gains = itertools.count(2)  # Whichever drafter is asked last wins.


def answers(source, options, **settings):
    with colibri_jax.load(source, **settings) as model:
        first = model.generate(PROMPT, max_tokens=70, ignore_eos=True, **options)
        second = model.generate(PROMPT + first.token_ids[:30], max_tokens=20, ignore_eos=True, **options)
    return [(each.token_ids, each.logprobs, each.text) for each in (first, second)], first


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.8, "top_k": 2, "seed": 5, "repetition_penalty": 0.9}], ids=str
)
@pytest.mark.parametrize("settings", [{}, {"hot_layers": 1, "context": 110}], ids=str)
def test_lookup_changes_no_token_and_no_bit(source, options, settings):
    plain, unguessed = answers(source, options, speculation=False, **settings)
    guessing, first = answers(source, options, **settings)
    assert guessing == plain
    assert first.guessed_tokens > first.accepted_tokens > unguessed.guessed_tokens == 0


@pytest.mark.usefixtures("eager")
def test_a_draft_that_is_the_model_itself_is_always_right_and_another_changes_nothing(moe, dense, monkeypatch):
    monkeypatch.setattr(speculation, "look_up", lambda tokens, count: [])
    plain, _ = answers(moe, {}, speculation=False)
    same, first = answers(moe, {}, draft=moe, hot_layers=1)
    assert same == plain
    assert first.accepted_tokens == first.guessed_tokens > 25
    other, first = answers(moe, {}, draft=dense)
    assert other == plain
    assert first.accepted_tokens < first.guessed_tokens


@pytest.mark.usefixtures("eager")
def test_a_stop_among_accepted_guesses_ends_the_answer_there(moe):
    with colibri_jax.load(moe, draft=moe) as model:
        whole = model.generate(PROMPT, max_tokens=40, ignore_eos=True)
        model._prompts.tokenizer.stop_ids = frozenset([stop := whole.token_ids[12]])
        assert model.generate(PROMPT).token_ids == whole.token_ids[: whole.token_ids.index(stop) + 1]
        assert model.generate(PROMPT, max_tokens=40, ignore_eos=True).logprobs == whole.logprobs


def test_the_plan_sets_the_drafts_memory_aside(moe, dense):
    alone, drafted = (make_plan(dense, memory="300M", disk_rate="1G", draft=draft) for draft in (None, moe))
    assert alone.hot_limit_bytes - drafted.hot_limit_bytes == drafted.draft_bytes > make_plan(moe).weights_bytes
    assert "draft model" in repr(drafted)


def test_a_draft_that_cannot_work_is_refused(moe, tmp_path):
    tiny.save_hf(tmp_path, "llama", vocab_size=2000)
    with pytest.raises(colibri_jax.SettingsError, match=r"has 2000 tokens and .* Choose a draft"):
        colibri_jax.load(moe, draft=tmp_path)
    with pytest.raises(colibri_jax.SettingsError, match="needs the C"):
        colibri_jax.load(moe, draft=moe, kernels="jax")


@given(st.lists(st.integers(0, 3), min_size=1, max_size=40), st.integers(1, 9))
def test_lookup_continues_the_longest_and_latest_match(tokens, count):
    def matched(end):
        return max(n for n in range(min(end, LONGEST_MATCH) + 1) if tokens[end - n : end] == tokens[len(tokens) - n :])

    length, end = max(((matched(end), end) for end in range(1, len(tokens))), default=(0, 0))
    text = list(tokens)
    for index in range(count * bool(length)):
        text.append(text[end + index])
    levels = (min(length + index, LONGEST_MATCH) - 1 for index in itertools.count())
    assert look_up(tokens, count) == list(map(DraftToken, text[len(tokens) :], levels))


def simulate(text, token_cost):
    """The gain on a machine where a pass takes 1 and each guess adds `token_cost`."""
    speculator, done, seconds = Speculator(0.12), 100, 0.0
    while done < len(text):
        guessed = speculator.propose(text[:done], min(15, len(text) - done - 1), lambda done: None)
        right = next((index for index, token in enumerate(guessed) if token != text[done + index]), len(guessed))
        speculator.learn(text[done : done + right + 1], pass_s := 1 + token_cost * len(guessed))
        done, seconds = done + right + 1, seconds + pass_s
    return (len(text) - 100) / seconds


def test_it_guesses_where_that_gains_and_stops_where_it_does_not():
    noise = np.random.default_rng(3).integers(0, 12, 1500).tolist()
    repeating = noise[:100] * 60  # It takes some twenty passes to learn that the first estimate was far off.
    assert simulate(repeating, token_cost=0.02) > 8
    assert simulate(repeating, token_cost=1.5) > 0.95
    assert simulate(noise, token_cost=0.3) > 0.95
