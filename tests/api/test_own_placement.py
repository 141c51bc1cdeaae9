"""A user's own placement, policy, prefetcher and budget change the traffic and never the answer."""

import inspect
import itertools
import sys

import numpy as np
import pytest

import colibri_jax
from colibri_jax import BudgetError, SettingsError
from colibri_jax.machine.memory import rss_bytes
from colibri_jax.notation.sizes import MIB
from colibri_jax.store.readers.registry import READERS
from tests import tiny
from tests.engine.test_same_answer import TOKENS, answer, limits, resident


class Highest(colibri_jax.Policy):
    def record(self, stage, shares, tokens, now):
        self.worth[stage] = np.arange(stage.start, stage.stop)


class Again(colibri_jax.Prefetcher):
    def __init__(self, layers, experts):
        self.last = {}

    def record(self, layer, chosen):
        self.last[layer] = chosen[-1]

    def guess(self, layer, lookahead):
        return self.last.get(layer, [])


def test_a_policy_of_one_s_own_decides_what_stays(moe):
    settings = {"hot_layer_limit": limits(moe)["half"], "prefetch": False}
    with colibri_jax.load(moe, policy=Highest, **settings) as model:
        model.logits(TOKENS)
        held = [row["layer"] for row in model.blocks() if row["role"] == "expert" and row["tier"] == "host"]
    assert held.count(3) > held.count(0)
    assert answer(moe, policy=f"{__name__}:Highest", **settings)[0] == resident(moe)


def test_a_prefetcher_of_one_s_own_decides_what_is_read_early(moe):
    class Nothing(colibri_jax.Prefetcher):
        def guess(self, layer, lookahead):
            return []

    settings = {"cache_size": 0, "speculation": False}
    assert answer(moe, prefetcher=Nothing, **settings)[1].wasted_bytes == 0
    assert answer(moe, prefetcher=Again, **settings)[0] == resident(moe)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"policy": "no.such:Thing"}, "Cannot import no.such:Thing"),
        ({"policy": "os:system"}, "not a subclass of colibri_jax.Policy"),
        ({"policy": Again}, "not a subclass of colibri_jax.Policy"),
        ({"policy": type("Bare", (Highest,), {"__init__": lambda *_: None})}, "Bare.worth must be"),
        ({"prefetcher": type("Wild", (Again,), {"guess": lambda *_: [-1]}), "hot_layers": 0}, "experts 0 to 7"),
        ({"placement": lambda block: "gpu"}, "puts block 0 .* in 'gpu'"),
        ({"placement": {99: "host"}}, "names block 99"),
        ({"placement": ["host"]}, "has 1 tiers"),
        ({"placement": {}, "hot_layers": 1}, "Keep one"),
        ({"placement": lambda block: "device", "device_memory": "40K"}, "what is placed there need"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_in_one_is_named(moe, settings, message):
    with pytest.raises(SettingsError, match=message):
        answer(moe, **settings)


@pytest.mark.parametrize("seed", range(3))
def test_any_set_of_hot_blocks_gives_the_same_bits(source, seed):
    with colibri_jax.load(source) as model:
        tiers = np.random.default_rng(seed).choice(["host", "disk"], len(model.blocks()))
        model.replan(placement=tiers)
        assert [row["hot"] for row in model.blocks()] == [tier == "host" for tier in tiers]
    assert answer(source, placement=tiers)[0] == resident(source)


@pytest.mark.parametrize("settings", [{"reader": name} for name in READERS] + [{"device_memory": "150K"}], ids=str)
def test_a_new_plan_in_mid_answer_changes_no_bit(source, settings):
    changes = [{"hot_layers": 1}, {"hot_layers": None, "hot_layer_limit": limits(source)["least"]}, {"tiering": False}]
    with colibri_jax.load(source, **settings) as model:
        options = {"max_tokens": 40, "ignore_eos": True, "temperature": 2, "seed": 0}
        wanted, stream = model.generate(TOKENS, **options), model.stream(TOKENS, **options)
        for change in changes:
            next(stream)
            assert model.replan(**change) is model.plan
            assert sum(row["bytes"] for row in model.blocks() if row["hot"]) == model.plan.hot_bytes
        list(stream)
    assert stream.completion.logprobs == wanted.logprobs


def test_memory_follows_the_budget_and_comes_back_from_one_of_two_models(tmp_path):
    tiny.save_hf(tmp_path, "granitemoe", hidden_size=256, intermediate_size=1024, num_local_experts=24)
    with colibri_jax.load(tmp_path, hot_layers=0) as other, colibri_jax.load(tmp_path) as model:
        wanted, plan = np.asarray(other.logits(TOKENS)), model.plan
        np.testing.assert_array_equal(model.logits(TOKENS), wanted)
        full, read = rss_bytes(), model.counters()["read_bytes"]
        with pytest.raises(BudgetError):
            model.replan(memory="1M")
        with pytest.raises(SettingsError, match="cannot change context"):
            model.replan(context=9)
        assert model.plan is plan
        model.replan(memory=plan.least_budget_bytes + 40 * MIB)
        held = model.counters()["weights_bytes"]
        assert held < 50 * MIB < 130 * MIB < plan.weights_bytes
        assert rss_bytes() < full - 80 * MIB
        model.replan(memory=None)
        assert model.counters()["read_bytes"] - read == plan.weights_bytes - held
        np.testing.assert_array_equal(model.logits(TOKENS), wanted)
        full = rss_bytes()
        model.close()
        assert rss_bytes() < full - 130 * MIB
        np.testing.assert_array_equal(other.logits(TOKENS), wanted)


def test_an_interrupt_anywhere_leaves_the_model_usable(moe, tmp_path):
    def work(model):
        model.logits([TOKENS, TOKENS[::-1]], [-1])
        model.replan(hot_layers=1 - model.plan.hot_layers)
        model.routing(TOKENS)
        model.generate(TOKENS[:9], max_tokens=4, ignore_eos=True)

    def interrupt(frame, event, argument):
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR  # One that is being dropped would swallow it.
        if "/colibri_jax/" in frame.f_code.co_filename and not is_generator and not next(calls):
            raise KeyboardInterrupt

    with colibri_jax.load(moe, hot_layers=0, batch_size=2, trace=tmp_path / "trace") as model:
        wanted = np.asarray(model.logits([TOKENS, TOKENS[::-1]]))
        for count in np.random.default_rng(5).integers(0, 3000, 25):
            calls, tracing = itertools.count(count, -1), sys.gettrace()
            with pytest.raises(KeyboardInterrupt):
                sys.settrace(interrupt)
                for _ in range(50):
                    work(model)
            sys.settrace(tracing)
            np.testing.assert_array_equal(model.logits([TOKENS, TOKENS[::-1]]), wanted)
