"""Whoever touches the engine's state holds its turn, with the memory watcher awake. See `engine/__init__.py`."""

import threading

import pytest

import colibri_jax
from colibri_jax.engine.cache import StateCache
from colibri_jax.engine.weights import Weights
from colibri_jax.machine.memory import Available
from colibri_jax.notation.sizes import GIB
from colibri_jax.tiers import pressure
from tests import tiny
from tests.generation.test_scheduler import OPTIONS, ids
from tests.serve.running import until


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    tiny.save_hf(folder := tmp_path_factory.mktemp("recurrent"), "qwen3_next")
    return folder


@pytest.fixture
def free_memory(monkeypatch):
    state = {"bytes": 100 * GIB}
    monkeypatch.setattr(pressure, "headroom", lambda groups: Available(state["bytes"], "a test"))
    monkeypatch.setattr(pressure, "LOOK_EVERY_S", (0.001, 0.001))
    monkeypatch.setattr(pressure, "CALM_S", 0)
    return state


def watch(monkeypatch, engine, owner, attribute):
    """Gives a list that gets (thread, whether it holds the turn) for each read of the attribute."""
    reads = []

    def read(instance):
        if instance is engine.cache or instance is engine._weights:
            reads.append((threading.current_thread().name, engine.turn.is_mine))
        return vars(instance)[attribute]

    def write(instance, value):
        vars(instance)[attribute] = value

    monkeypatch.setattr(owner, attribute, property(read, write), raising=False)
    return reads


def test_the_arrays_and_the_operands_are_touched_only_within_the_turn(recurrent, free_memory, monkeypatch):
    with colibri_jax.load(recurrent, batch_size=2) as model:
        engine, prompt = model._engine, ids(0, 100)
        arrays = watch(monkeypatch, engine, StateCache, "arrays")
        operands = watch(monkeypatch, engine, Weights, "resident_layers")
        first = model.generate(prompt, **OPTIONS)
        assert model.generate(prompt, **OPTIONS).cached_tokens  # Rolls back to a snapshot, which donates the arrays.
        model.generate_many([prompt + ids(1, 5), prompt + ids(2, 5)], **OPTIONS)  # Copies pages between sequences.
        free_memory["bytes"] = 0
        until(lambda: not engine.tiering.residence.is_loaded)
        assert model.generate(prompt, **OPTIONS).logprobs == first.logprobs
    for reads in arrays, operands:
        assert all(holds_turn for _, holds_turn in reads)
    assert {thread for thread, _ in arrays} == {threading.current_thread().name, "colibri-watch"}
    assert operands


def test_the_scheduler_the_policy_and_the_prefetcher_stay_on_the_callers_thread(moe, free_memory):
    threads = set()

    class Policy(colibri_jax.Policy):
        def record(self, *arguments):
            threads.add(("policy", threading.current_thread().name))

    class Prefetcher(colibri_jax.Prefetcher):
        def record(self, *arguments):
            threads.add(("prefetcher", threading.current_thread().name))

    def progress(stage, done, total):
        threads.add((stage, threading.current_thread().name))

    with colibri_jax.load(moe, hot_layers=0, policy=Policy, prefetcher=Prefetcher, progress=progress) as model:
        threads.clear()
        caller = threading.Thread(target=lambda: model.generate(ids(0, 20), **OPTIONS), name="caller")
        caller.start()
        caller.join()
    assert threads == {("policy", "caller"), ("prefetcher", "caller"), ("prefill", "caller")}


def test_a_model_that_is_used_from_within_its_own_pass_says_so_and_goes_on(moe):
    with colibri_jax.load(moe, hot_layers=0) as model:
        expected = model.logits([1, 2, 3])
        with (
            pytest.raises(colibri_jax.ColibriError, match="within its own pass"),
            model.intervene(after_layer=lambda layer, hidden, positions: model.logits([1])),
        ):
            model.logits([1, 2, 3])
        assert (model.logits([1, 2, 3]) == expected).all()


def test_closing_the_engine_ends_another_threads_step_within_a_layer(dense):
    layers, engine = [], (model := colibri_jax.load(dense, hot_layers=0))._engine
    closer = threading.Thread(target=engine.close)

    def close_after_the_first(layer, hidden, positions):
        layers.append(layer)
        closer.start()
        until(lambda: engine._is_closing)
        return hidden

    engine.alter(close_after_the_first, {})
    with pytest.raises(colibri_jax.ColibriError, match="closed while"):
        model.logits([1, 2])
    closer.join()
    assert layers == [0]
