"""What must hold for every family."""

import itertools

import numpy as np

import colibri_jax
from colibri_jax.engine.feeds import Feed

TOKENS = np.random.default_rng(0).integers(0, 300, 100).tolist()
SAMPLED = {"max_tokens": 14, "ignore_eos": True, "temperature": 0.7, "seed": 1}


def logits(source, **settings):
    with colibri_jax.load(source, **settings) as model:
        return np.asarray(model.logits(TOKENS))


def decoded(model):
    """After a prompt, token by token."""
    engine, (sequence, *_) = model._engine, model._scheduler.sequences.all
    found = np.empty((len(TOKENS), 300), np.float32)
    engine.cache.rollback(sequence, 0)
    for start, stop in itertools.pairwise([0, *range(60, len(TOKENS) + 1)]):
        engine.step([Feed(sequence, TOKENS[start:stop], found[start:stop])])
    return found


def check_against_oracle(model, oracle, tolerance=1e-4):
    """In prefill and in decoding. Gives the logits."""
    np.testing.assert_allclose(found := np.asarray(model.logits(TOKENS)), oracle, atol=tolerance)
    np.testing.assert_array_equal(decoded(model), found)
    return found


def make_all_cold(model):
    model.replan(memory=model.replan(hot_layers=0).least_budget_bytes)
    assert model.plan.cold_bytes


def always_draft(model, truth):
    """Two right tokens and a wrong one, so that every step is rolled back."""
    model._scheduler.speculator.propose = lambda tokens, most, *_: [*truth[len(tokens) :][:2], 299][:most]
