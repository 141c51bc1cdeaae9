"""Routing that prefers the experts in memory."""

import json

import numpy as np
import pytest

import colibri_jax
from colibri_jax.errors import SettingsError
from colibri_jax.plan import make_plan
from colibri_jax.tiers.policies import Frequency
from tests.engine.test_one_call import InPython, step
from tests.engine.test_same_answer import limits
from tests.serve.running import Server

TOKENS = np.random.default_rng(0).integers(0, 299, 96).tolist()
QUIET = {"speculation": False, "heat_profile": False}


def half(moe):
    return {"hot_layer_limit": limits(moe)["half"]}


def score(moe, **options):
    """The logits, token by token, and the bytes that those missed."""
    with colibri_jax.load(moe, **QUIET | options) as model:
        return np.asarray(model.logits(TOKENS)), model.counters()["missed_bytes"]


def test_it_misses_less_the_stronger_it_is_and_changes_the_logits(moe):
    exact, exact_misses = score(moe, chunk_tokens=1, **half(moe))
    (_, mild_misses), (strong, strong_misses) = (score(moe, prefer_cached=each, **half(moe)) for each in (0.2, 1))
    assert strong_misses < mild_misses < exact_misses
    assert np.isfinite(strong).all() and not np.array_equal(strong, exact)


def test_the_walk_prefers_what_the_loop_in_python_does(moe):
    class Own(Frequency):
        """The same as the default, but a user's own."""

    options = QUIET | half(moe) | {"prefer_cached": 0.3, "prefetch": False}  # Prefetches would let timing count.
    with colibri_jax.load(moe, **options) as native, colibri_jax.load(moe, policy=Own, **options) as plain:
        assert native._engine._walker and not plain._engine._walker
        for token in TOKENS[:32]:
            np.testing.assert_array_equal(step(native, [token]), step(plain, [token]))


@pytest.mark.parametrize("prefetcher", ["lookahead", InPython])
def test_with_every_expert_cached_it_changes_no_bit(moe, prefetcher):
    cached, _ = score(moe, prefer_cached=1, hot_layers=0, cache_size="1G", preload=True, prefetcher=prefetcher)
    np.testing.assert_array_equal(cached, score(moe)[0])


def test_a_long_prompt_is_computed_exactly(moe):
    with colibri_jax.load(moe, prefer_cached=1, **QUIET | half(moe)) as model:
        step(model, [5])
        np.testing.assert_array_equal(step(model, TOKENS), score(moe)[0])


def test_every_result_names_it_and_the_heat_profile_is_left_alone(moe, tmp_path):
    files = {"trace": tmp_path / "trace.jsonl", "heat_file": tmp_path / "heat.routing"}
    with colibri_jax.load(moe, prefer_cached=0.25, **files | half(moe)) as model:
        assert any("prefer_cached = 0.25" in warning for warning in model.plan.warnings)
        results = model.generate(TOKENS[:9], max_tokens=9, ignore_eos=True), model.decide("why", ["a", "b"])
    trace = colibri_jax.read_trace(files["trace"])
    assert [each.to_json()["prefer_cached"] for each in (*results, trace)] == [0.25] * 3
    assert "prefer_cached = 0.25" in repr(trace)
    assert not files["heat_file"].exists()


def test_the_servers_responses_name_it(moe):
    with Server("serve", moe, "--prefer-cached", "0.25") as server:
        answer = server.call("/v1/completions", {"prompt": "why", "max_tokens": 2})
    assert '"prefer_cached": 0.25' in json.dumps(answer)


def test_an_exact_run_does_not_resume_from_its_sessions(moe, tmp_path):
    def cached_tokens(**options):
        with colibri_jax.load(moe, sessions=tmp_path, **QUIET | options) as model:
            return model.generate(TOKENS, max_tokens=1).cached_tokens

    assert [bool(cached_tokens(prefer_cached=each)) for each in (0.5, 0.5, 0)] == [False, True, False]


def test_it_is_refused_where_a_router_cannot_see_all_the_memory(moe):
    with pytest.raises(SettingsError, match="prefer_cached needs one host and one device"):
        make_plan(moe, prefer_cached=0.1, num_hosts=2, coordinator="localhost:1")
