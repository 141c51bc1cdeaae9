"""Placement changes speed, never the answer."""

import functools

import numpy as np
import pytest

import colibri_jax
from colibri_jax.engine.feeds import Feed
from colibri_jax.plan.split import Splitter
from colibri_jax.settings.schema import Settings
from colibri_jax.store.locate import locate
from colibri_jax.store.readers.registry import READERS
from colibri_jax.tiers.policies import POLICIES

TOKENS = np.random.default_rng(1).integers(0, 300, 90).tolist()


def answer(source, **settings):
    """A prompt's logits, the log-probabilities of an answer, and the traffic that they took."""
    with colibri_jax.load(source, **settings) as model:
        logits = np.asarray(model.logits(TOKENS))
        completion = model.generate(TOKENS[:20], max_tokens=12, ignore_eos=True)
        return (logits.tobytes(), completion.logprobs), model._engine.tiers.traffic


@functools.cache
def resident(source, **settings):
    result, traffic = answer(source, **settings)
    assert traffic.missed_bytes == 0
    return result


def limits(source):
    splitter = Splitter(locate(source).outline, Settings())
    return {"half": splitter.total_bytes // 2, "least": splitter.least_bytes()}


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("limit", ["half", "least"])
def test_every_budget_reader_and_policy_gives_the_same_bits(source, limit, reader, policy):
    result, traffic = answer(source, hot_layer_limit=limits(source)[limit], reader=reader, policy=policy)
    assert traffic.missed_bytes > 0
    assert result == resident(source)


@pytest.mark.parametrize("limit", [None, "half", "least"])
def test_three_tiers_give_the_same_bits(source, limit):
    sizes = limits(source)
    result, traffic = answer(source, hot_layer_limit=sizes.get(limit), device_memory=3 * sizes["least"])
    assert traffic.promoted_bytes > 0
    assert (traffic.missed_bytes > 0) == (limit is not None)
    assert result == resident(source)


@pytest.mark.parametrize(
    "settings",
    [
        {"chunk_tokens": 1},
        {"chunk_tokens": 7, "hot_layers": 1},
        {"chunk_tokens": 64, "hot_layers": 3, "prefetch": False},
        {"hot_layers": 0, "cache_size": "100K"},
        {"threads": 1, "context": 128},
        {"threads": 5, "prefix_reuse": False},
    ],
    ids=str,
)
def test_chunks_hot_layers_threads_and_context_give_the_same_bits(source, settings):
    assert answer(source, **settings)[0] == resident(source)


def test_plain_jax_gives_the_same_bits_at_every_budget(source):
    result, traffic = answer(source, kernels="jax", hot_layer_limit=limits(source)["least"])
    assert traffic.missed_bytes > 0
    assert result == resident(source, kernels="jax")


@pytest.mark.parametrize("hot_layers", [None, 1])
def test_batch_mates_change_no_bit(source, hot_layers):
    prompts = [TOKENS[:70], TOKENS[5:8], TOKENS[20:50]]
    with colibri_jax.load(source, batch_size=4, hot_layers=hot_layers) as model:
        alone = [np.asarray(model.logits(prompt)) for prompt in prompts]
        engine = model._engine
        sequences, together = model._scheduler.sequences.all[1:], [np.empty_like(each) for each in alone]
        for part in (slice(0, -1), slice(-1, None)):
            feeds = zip(sequences, prompts, together, strict=True)
            engine.step([Feed(sequence, prompt[part], logits[part]) for sequence, prompt, logits in feeds])
    for one, other in zip(alone, together, strict=True):
        np.testing.assert_array_equal(one, other)
