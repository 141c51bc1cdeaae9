"""Leases from within a jitted function: against the loop in Python, and when a pass must end early."""

import errno
import json
import os
import shutil
import signal
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import colibri_jax
from colibri_jax.engine import tiering, walker
from colibri_jax.engine.feeds import Feed
from colibri_jax.engine.jit.compiling import Jitted
from colibri_jax.engine.turn import CancelledError
from colibri_jax.machine.memory import Available
from colibri_jax.notation.sizes import GIB
from colibri_jax.store.locate import locate
from colibri_jax.tiers import pressure
from colibri_jax.tiers.policies import POLICIES
from tests.engine.test_same_answer import limits
from tests.serve.running import until
from tests.tiers.rig import hooked_reader

PROMPT = list(range(10, 40))
QUIET = {"speculation": False, "heat_profile": False, "prefix_reuse": False, "batch_size": 2}


class InPython(colibri_jax.Prefetcher):
    """The same as the default, but a user's own."""


def step(model, tokens, after_layer=lambda layer: None):
    """The logits of a first step with these tokens."""
    engine, logits = model._engine, np.empty((len(tokens), model._engine.outline.config.vocabulary), np.float32)
    sequence = model._scheduler.sequences.all[0]
    engine.cache.rollback(sequence, 0)
    engine.step([Feed(sequence, tokens, logits)], after_layer)
    return logits


@pytest.fixture(scope="module", params=[(limit, policy) for limit in ("least", "half") for policy in POLICIES], ids=str)
def pair(request, moe):
    limit, policy = request.param
    options = QUIET | {"hot_layer_limit": limits(moe)[limit], "policy": policy}
    with colibri_jax.load(moe, **options) as native, colibri_jax.load(moe, prefetcher=InPython, **options) as plain:
        assert native._engine._walker and not plain._engine._walker
        yield native, plain


@settings(max_examples=15)
@given(st.lists(st.lists(st.integers(0, 299), min_size=1, max_size=20), max_size=6))
def test_the_walk_gives_the_loops_bits_and_tells_the_policy_and_the_routing_the_same(pair, steps):
    for tokens in [[7], *steps, [8]]:
        np.testing.assert_array_equal(*(step(model, tokens) for model in pair))
    native, plain = (model._engine for model in pair)
    np.testing.assert_allclose(native.tiering.policy.worth, plain.tiering.policy.worth, rtol=1e-6)
    np.testing.assert_allclose(native.routing.heat, plain.routing.heat)
    assert native.tiers.traffic.used_bytes == plain.tiers.traffic.used_bytes
    assert native.tiers.ledger.free_block_bytes >= 0


@pytest.mark.parametrize("policy", POLICIES)
def test_without_prefetches_the_walk_hits_misses_and_evicts_as_the_loop_does(moe, tmp_path, policy):
    def events(name, policy):
        options = QUIET | {"hot_layer_limit": "70%", "prefetch": False, "trace": tmp_path / name}
        with colibri_jax.load(moe, policy=policy, **options) as model:
            model.generate([5], max_tokens=40, ignore_eos=True, temperature=2, seed=0)
        lines = [json.loads(line) for line in (tmp_path / name).read_text().splitlines()]
        return sorted((e["token"], e["block"], e.get("source") or e["event"]) for e in lines if "block" in e)

    class OwnPolicy(POLICIES[policy]):
        pass

    walked = events("walk", policy)
    assert walked == events("loop", OwnPolicy)
    assert {kind for _, _, kind in walked} == {"resident", "disk", "evict"}


@pytest.mark.parametrize("tokens", [[3], [3, 4, 5, 6]], ids=["one token", "a few"])
def test_a_streamed_pass_is_one_call_after_the_embedding(source, tokens, monkeypatch):
    called, executable = [], Jitted.executable

    def noting(self, *args, **kwargs):
        called.append(self._function.__name__)
        return executable(self, *args, **kwargs)

    with colibri_jax.load(source, hot_layer_limit=limits(source)["least"], **QUIET) as model:
        monkeypatch.setattr(Jitted, "executable", noting)
        step(model, tokens)
        assert model.counters()["missed_bytes"]
    assert called == ["_look_up", "leased_pass"]


def test_the_walk_prefetches_the_next_layers_likely_experts(moe, tmp_path):
    with colibri_jax.load(moe, hot_layer_limit="60%", trace=tmp_path / "t", **QUIET) as model:
        model.generate([5], max_tokens=30, ignore_eos=True, temperature=2, seed=0)
    misses = colibri_jax.read_trace(tmp_path / "t").to_pandas().query("source == 'disk' and role == 'expert'")
    assert misses[misses.layer > 0].prefetched.mean() > 0.4
    assert not misses[misses.layer == 0].prefetched.any()


@pytest.fixture
def disk(monkeypatch):
    """Reads of the blocks in `held` wait for `gate`."""

    class Disk:
        held, gate, is_waiting = (), threading.Event(), threading.Event()

    def before_read(block):
        if block in Disk.held:
            Disk.is_waiting.set()
            assert Disk.gate.wait(60)

    monkeypatch.setattr(tiering, "open_reader", lambda name, store, hot: hooked_reader(store, before_read))
    monkeypatch.setattr(walker, "QUICK_PASS_S", 0)
    yield Disk
    Disk.gate.set()


@pytest.fixture
def ctrl_c_interrupts():
    """A shell starts a background job with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("ctrl_c_interrupts")
@pytest.mark.parametrize("tokens", [[3], PROMPT], ids=["decoding", "a prompt"])
@pytest.mark.parametrize("error", [CancelledError, KeyboardInterrupt])
def test_a_pass_that_waits_for_the_disk_can_be_ended_and_the_next_is_right(moe, disk, tokens, error):
    told = []

    def after_layer(layer):
        told.append(layer)
        if disk.is_waiting.is_set() and told.count(1) > 2:
            if error is CancelledError:
                raise error
            os.kill(os.getpid(), signal.SIGINT)

    with colibri_jax.load(moe, hot_layers=0, cache_size=0, prefetch=False, **QUIET) as model:
        wanted = step(model, tokens)
        disk.held = model._engine.outline.stages.experts[2]
        with pytest.raises(error):
            step(model, tokens, after_layer)
        assert (max(told), disk.gate.is_set()) == (1, False)
        disk.gate.set()
        np.testing.assert_array_equal(step(model, tokens), wanted)


def test_hot_blocks_are_let_go_while_a_pass_waits_for_the_disk(moe, disk, monkeypatch):
    free = {"bytes": 8 * GIB}
    monkeypatch.setattr(pressure, "headroom", lambda groups: Available(free["bytes"], "a test"))
    monkeypatch.setattr(pressure, "LOOK_EVERY_S", (0.001, 0.001))
    with colibri_jax.load(moe, **QUIET) as model:
        wanted = step(model, [3])
    with colibri_jax.load(moe, hot_layer_limit="60%", **QUIET) as model:
        engine = model._engine
        disk.held = engine.outline.stages.experts[2]

        def squeeze():
            disk.is_waiting.wait(60)
            free["bytes"] = 0
            until(lambda: not engine.tiering.residence.is_loaded)
            disk.gate.set()

        (thread := threading.Thread(target=squeeze)).start()
        np.testing.assert_array_equal(step(model, [3]), wanted)
        thread.join()
        assert not engine.tiers.resident


@pytest.mark.parametrize("quick_s", [0, 60], ids=["on another thread", "directly"])
@pytest.mark.parametrize("fault", ["gone", "short", "a folder"])
def test_a_failed_read_is_named_and_loses_nothing_of_the_kv_cache(moe, tmp_path, fault, quick_s, monkeypatch):
    monkeypatch.setattr(walker, "QUICK_PASS_S", quick_s)
    store = shutil.copytree(locate(moe).open().path, tmp_path / "store")
    with colibri_jax.load(store, hot_layer_limit=limits(moe)["least"], **QUIET) as model:
        engine, wanted = model._engine, step(model, [3, 4, 5])
        step(model, [3, 4])
        (block,) = engine.outline.stages.dense[2]
        path, sequence = engine.store.extents(block)[0].path, model._scheduler.sequences.all[0]
        whole, feed = path.read_bytes(), Feed(sequence, [5], np.empty_like(wanted[:1]))
        path.unlink()
        {"gone": lambda: None, "short": lambda: path.write_bytes(whole[:100]), "a folder": path.mkdir}[fault]()
        cause = {"gone": os.strerror(errno.ENOENT), "short": "The file ends", "a folder": os.strerror(errno.EISDIR)}
        with pytest.raises(colibri_jax.StoreError, match=rf"layer 2.*{cause[fault]}.*3 attempts"):
            engine.step([feed])
        if fault == "a folder":
            path.rmdir()
        path.write_bytes(whole)
        assert sequence.tokens == [3, 4]
        engine.step([feed])
        np.testing.assert_array_equal(feed.logits, wanted[2:])
