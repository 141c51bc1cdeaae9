import numpy as np
import pytest
import torch
import transformers

from colibri_jax.errors import ModelError, SettingsError
from colibri_jax.generation.sampling import Sampler, Sampling

LOGITS = np.random.default_rng(0).normal(0, 2, 1000).astype(np.float32)
WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.6},
        {"temperature": 1.5, "top_k": 7},
        {"temperature": 1.0, "top_p": 0.4},
        {"temperature": 3.0, "top_p": 0.6},
        {"temperature": 1.0, "min_p": 0.2},
        {"temperature": 2.0, "top_k": 50, "top_p": 0.7, "min_p": 0.35},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_of_transformers(options):
    scores = torch.tensor(LOGITS[None])
    for name, value in options.items():
        scores = WARPERS[name](value)(None, scores)
    wanted = scores[0].softmax(-1).numpy()
    sampler, draws = Sampler(Sampling.parse(options | {"seed": 0}), []), 3000
    seen = np.bincount([sampler.pick(LOGITS)[0] for _ in range(draws)], minlength=len(LOGITS)) / draws
    assert not seen[wanted == 0].any()
    order = np.argsort(-wanted)
    assert np.abs(np.cumsum((seen - wanted)[order])).max() < 0.03


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({}, [0, 0, 0, 0]),
        ({"repetition_penalty": 2}, [1, 0, 0, 0]),
        ({"presence_penalty": 5}, [0, 1, 2, 0]),
        ({"frequency_penalty": 0.6}, [0, 0, 1, 0]),
    ],
)
def test_penalties_move_the_greedy_choice_and_not_the_log_probability(options, tokens):
    logits, sampler = np.array([4, 3, 1, -9], np.float32), Sampler(Sampling.parse(options), prompt=[0])
    picks = [sampler.pick(logits) for _ in tokens]
    assert [token for token, _ in picks] == tokens
    assert [logprob for _, logprob in picks] == pytest.approx(torch.tensor(logits).log_softmax(-1)[tokens].tolist())


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_logits_that_are_not_finite_give_an_error_and_no_text(bad):
    with pytest.raises(ModelError, match="not finite"):
        Sampler(Sampling(), []).pick(np.array([1, bad, 2], np.float32))


@pytest.mark.parametrize(
    "options", [{"temperature": -1}, {"top_p": "nan"}, {"max_tokens": 0}, {"seed": 1.5}, {"stop": [""]}], ids=str
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(SettingsError, match=next(iter(options))):
        Sampling.parse(options)
