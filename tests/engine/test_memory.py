"""What the settings for memory really do, and what the engine does when the machine runs short."""

import json
import linecache
import re
import resource
import shutil
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import colibri_jax
from colibri_jax.machine import locking
from colibri_jax.machine.memory import Available, proc_bytes
from colibri_jax.notation.sizes import GIB, MIB
from colibri_jax.plan import make_plan
from colibri_jax.plan.figures import layout_of
from colibri_jax.store.locate import locate
from colibri_jax.store.records.routing import routing_path
from colibri_jax.tiers import pressure

PROMPT = list(range(10, 60))


def ask(model):
    model.logits([1])  # Leaves no prefix to reuse.
    return model.generate(PROMPT, max_tokens=40, ignore_eos=True)


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture
def machine(monkeypatch):
    """What the watcher sees. Set `machine["free"]` to play another process."""
    state = {"free": 8 * GIB, "swapped": 0}
    monkeypatch.setattr(pressure, "headroom", lambda groups: Available(state["free"], "a test"))
    monkeypatch.setattr(pressure, "swapped_bytes", lambda: state["swapped"])
    monkeypatch.setattr(pressure, "LOOK_EVERY_S", (0.001, 0.001))
    monkeypatch.setattr(pressure, "CALM_S", 0)
    return state


@pytest.fixture
def store(moe, tmp_path):
    """One with no routing record."""
    return shutil.copytree(locate(moe).open().path, tmp_path / "store")


@pytest.mark.parametrize("settings", [{"hot_layer_limit": "70%"}, {}], ids=["tiered", "resident"])
def test_an_idle_model_gives_memory_back_answers_the_same_and_grows_again(moe, machine, settings, caplog):
    caplog.set_level("INFO")
    with colibri_jax.load(moe, **settings) as model:
        pool, before = model._engine.tiers.host, ask(model)
        full, least = pool.committed_bytes, layout_of(model.plan).placement.least_bytes
        machine["free"] = MIB
        wait_for(lambda: pool.committed_bytes <= least < full / 2)
        short = ask(model)
        assert (short.logprobs, pool.committed_bytes <= least) == (before.logprobs, True)
        assert short.hit_rate < before.hit_rate
        assert caplog.text.count("Giving cached weights back") == 1
        machine["free"] = 8 * GIB
        wait_for(lambda: "Memory is free again" in caplog.text)
        assert ask(model).logprobs == before.logprobs
        assert pool.committed_bytes > 0.9 * full
        assert model._engine.tiers.resident == set(layout_of(model.plan).placement.host_hot)


def test_pressure_that_comes_and_goes_during_an_answer_changes_no_bit(source, machine):
    stop = threading.Event()

    def flap():
        while not stop.wait(0.003):
            machine["free"] = 8 * GIB if machine["free"] == MIB else MIB

    with colibri_jax.load(source, hot_layer_limit="60%") as model:
        calm = ask(model)
        (thread := threading.Thread(target=flap)).start()
        try:
            answers = [ask(model) for _ in range(3)]
        finally:
            stop.set()
            thread.join()
    assert all(answer.logprobs == calm.logprobs for answer in answers)
    assert max(answer.disk_read_bytes for answer in answers) > calm.disk_read_bytes


def test_layers_that_the_user_made_hot_are_never_given_back(moe, machine, caplog):
    machine["free"] = MIB
    with colibri_jax.load(moe, hot_layers=2, cache_size="100K") as model:
        wait_for(lambda: "nothing more to give back" in caplog.text)
        ask(model)
        assert model._engine.tiers.resident == set(layout_of(model.plan).placement.host_hot)


def test_being_swapped_is_said_once(moe, machine, caplog):
    with colibri_jax.load(moe) as model:
        machine["swapped"] = 200 * MIB
        wait_for(lambda: "200 MiB of this process has been swapped" in caplog.text)
        ask(model)
    assert caplog.text.count("swapped") == 1


def test_pin_locks_the_hot_weights_until_the_model_is_closed(moe):
    def locked():
        return proc_bytes(Path("/proc/self/status"), "VmLck")

    with colibri_jax.load(moe, hot_layers=2, pin=True) as model:
        assert locked() == model.plan.hot_bytes > 0
    assert locked() == 0


@pytest.mark.parametrize(("result", "message"), [(-1, r"lock limit is 64.0 KiB.*ulimit -l \d+"), (0, "only pretend")])
def test_a_lock_that_is_refused_or_has_no_effect_is_an_error(moe, monkeypatch, result, message):
    monkeypatch.setattr(locking._libc, "mlock", lambda address, length: result)
    limits = {resource.RLIMIT_MEMLOCK: (65536, 65536)} if result else {}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: limits.get(kind, (-1, -1)))
    with pytest.raises(colibri_jax.MachineError, match=message):
        colibri_jax.load(moe, pin=True)


@pytest.mark.parametrize("everything", [{"tiering": False}, {"hot_layers": "all"}, {"hot_layers": 99}], ids=str)
def test_turning_tiering_off_loads_everything_and_names_the_leftover_keys(source, everything, caplog):
    with colibri_jax.load(source, cache_size="1K", hot_layer_limit="10%", **everything) as model:
        assert (model.plan.verdict, ask(model).disk_read_bytes) == ("fits", 0)
    assert "no effect: hot_layer_limit, cache_size" in caplog.text


def test_hot_layers_can_be_named_by_index(dense):
    with colibri_jax.load(dense, hot_layers=[1, 2, 5]) as model:
        blocks = model._engine.store.outline.blocks
        assert {blocks[index].layer for index in model._engine.tiers.resident} == {None, 1, 2, 5}
    with pytest.raises(colibri_jax.SettingsError, match=r"layer 6, but .* has layers 0 to 5"):
        colibri_jax.load(dense, hot_layers="0,6")


def test_mmap_maps_cold_blocks_and_reads_hot_ones(store):
    with colibri_jax.load(store, hot_layers=1, reader="mmap") as model:
        ask(model)
        opened, maps = model._engine.store, Path("/proc/self/maps").read_text()
        mapped = {b.index for b in opened.outline.blocks if f"{opened.arrays.chunk(b)}\n" in maps}
        assert mapped
        assert mapped.isdisjoint(model._engine.tiers.resident)


def test_recorded_routing_predicts_the_hit_rate_and_guides_preload(store):
    settings = {"hot_layer_limit": "75%", "speculation": False}  # Only passes of one token are recorded.
    assert "prior" in make_plan(store, **settings).speed.hit_rate_origin
    with colibri_jax.load(store, **settings) as model:
        cold = ask(model)
    speed = make_plan(store, **settings).speed
    assert "recorded" in speed.hit_rate_origin
    assert speed.hit_rate == pytest.approx(1 - cold.decode_missed_bytes / cold.decode_used_bytes, abs=0.1)
    with colibri_jax.load(store, preload=True, **settings) as model:
        pool, blocks = model._engine.tiers.host, model._engine.store.outline.blocks
        assert pool.committed_bytes > 0.7 * model.plan.weights_bytes
        uses = model._engine.routing.earlier.uses
        kept, left = (
            [uses[b.layer, b.expert] for b in blocks if b.role == "expert" and (b.index in pool.slots) == side]
            for side in (True, False)
        )
        assert sorted(kept)[1] >= max(left)
        assert ask(model).logprobs == cold.logprobs


def test_the_heat_profile_ranks_experts_from_the_start_unless_it_is_off(store):
    def run(**settings):
        with colibri_jax.load(store, hot_layer_limit="60%", speculation=False, **settings) as model:
            stage = model._engine.store.outline.stages.experts[0]
            return model._engine.tiering.policy.worth[stage].copy(), ask(model).logprobs

    _, answer = run(heat_profile=False)
    assert not routing_path(store).exists()
    run()
    uses = np.array(json.loads(routing_path(store).read_text())["uses"][0])
    (warm, first), (cold, second) = run(), run(heat_profile=False)
    assert uses[warm.argmax()] == uses.max() > uses.min() == uses[warm.argmin()]
    assert np.isneginf(cold).all()
    assert first == second == answer


@pytest.mark.parametrize("content", ["", "[]", '{"version": 1, "uses": [[1]], "ranks": [1]}'])
def test_a_damaged_routing_record_is_ignored_and_replaced(store, content, caplog):
    routing_path(store).write_text(content)
    with colibri_jax.load(store, hot_layers=0, speculation=False) as model:
        ask(model)
    assert "is ignored" in caplog.text
    assert "recorded" in make_plan(store, hot_layers=0).speed.hit_rate_origin


def test_an_8_bit_kv_cache_takes_less_and_stays_close(dense):
    results = []
    for settings in ({}, {"kv_dtype": "q8"}, {"kv_dtype": "q8", "chunk_tokens": 3, "hot_layers": 0}):
        with colibri_jax.load(dense, **settings) as model:
            results.append((model.plan.kv_bytes, model.logits(PROMPT)))
    (wide_bytes, wide), (narrow_bytes, narrow), (_, chunked) = results
    assert narrow_bytes == wide_bytes * (16 + 4) // (2 * 16)
    assert 0 < abs(narrow - wide).mean() < 0.05 * wide.std()
    assert (narrow == chunked).all()


def test_a_load_backs_off_when_the_machine_runs_short(moe, machine, caplog):
    def progress(stage, done, total):
        if stage == "load" and done > total / 3:
            machine["free"] = MIB
            wait_for(lambda: "Memory is short" in caplog.text)

    with colibri_jax.load(moe) as model:
        wanted = ask(model).logprobs
    with colibri_jax.load(moe, progress=progress) as model:
        assert model._engine.tiers.host.committed_bytes < model.plan.hot_bytes / 2
        assert ask(model).logprobs == wanted


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [
        ({"hot_layer_limit": "40%"}, PROMPT),
        ({"hot_layer_limit": "40%"}, PROMPT[:3]),
        ({"hot_layers": 1, "device_memory": "100K"}, PROMPT),
    ],
    ids=["a call for each layer", "one call", "a device tier"],
)
def test_ctrl_c_on_any_line_of_the_tiers_changes_no_later_answer(moe, settings, tokens):
    def lines_run(interrupt_at=0):
        count = 0

        def trace(frame, event, argument):
            nonlocal count
            # Not on a `with` line, where CPython itself lets no signal in between its body and its exit.
            if event == "line" and "with " not in linecache.getline(frame.f_code.co_filename, frame.f_lineno):
                count += 1
                if count == interrupt_at:
                    raise KeyboardInterrupt
            return trace

        traced = re.compile(r"colibri_jax/(tiers/|engine/(walker|caller))")
        sys.settrace(lambda frame, *_: trace if traced.search(frame.f_code.co_filename) else None)
        try:
            model.logits(tokens[::-1])
        finally:
            sys.settrace(None)
        return count

    with colibri_jax.load(moe, **settings) as model:
        wanted, interrupted_count = model.logits(tokens), 0
        total = lines_run()
        for line in (lines := range(1, total, total // 150 + 1)):
            try:
                lines_run(interrupt_at=line)
            except KeyboardInterrupt:
                interrupted_count += 1
            assert (model.logits(tokens) == wanted).all()
    assert interrupted_count > len(lines) / 2 > 10  # The number of lines varies with the timing of reads.
