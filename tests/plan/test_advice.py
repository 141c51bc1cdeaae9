"""Predicted speeds, the ladder, remedies and warnings, on machines with stated rates."""

import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import colibri_jax
from colibri_jax.gpu.starting import Gpu
from colibri_jax.machine.disk import Disk
from colibri_jax.notation.sizes import GIB, MIB
from colibri_jax.plan import make_plan
from colibri_jax.plan.advice import Case, advise, smaller_models
from colibri_jax.plan.figures import layout_of
from colibri_jax.plan.fit import PYTHON_STEPS_S, Fit
from colibri_jax.plan.machine import Link, Rates
from colibri_jax.plan.measure import probes
from colibri_jax.plan.pass_time import TABLE_ROW_S
from colibri_jax.settings.schema import Settings
from colibri_jax.store.records.routing import RoutingRecord
from colibri_jax.store.tables import new_table
from tests.plan.outlines import DENSE, MACHINE, MOE, outline_of, outlines

RATES = Rates(2e9, defaultdict(lambda: 40e9, q8_0=40e9), defaultdict(lambda: 200e9), PYTHON_STEPS_S)


def case(outline, disk_bytes_s=2e9, routing=None, **settings):
    machine = replace(MACHINE, rates=replace(RATES, disk_bytes_s=disk_bytes_s))
    return Case(outline, machine, Settings.parse(settings), routing, smaller_models(outline))


def test_a_resident_model_runs_near_the_memorys_rate():
    plan = advise(case(DENSE), None)
    bound = 40e9 / sum(block.nbytes for block in DENSE.blocks if block.role != "embedding")
    assert 0.9 * bound < plan.predicted_decode_tok_s < bound
    assert (plan.verdict, plan.speed.bound, plan.speed.prefill_bound) == ("fits", "memory bandwidth", "compute")
    assert plan.advice.remedies == ()


def test_a_tables_rows_add_to_the_time_of_every_token():
    family = replace(DENSE.family, pick_rows=lambda config, ngrams: {"words": np.zeros((len(ngrams), 16), np.int64)})
    with_table = replace(DENSE, family=family, tables=(new_table("words", "q8_0", 1000, 64),))
    plain, slower = (case(outline).plan().speed for outline in (DENSE, with_table))
    assert 1 / slower.decode_tok_s - 1 / plain.decode_tok_s == pytest.approx(16 * TABLE_ROW_S)
    assert 1 / slower.prefill_tok_s - 1 / plain.prefill_tok_s == pytest.approx(16 * TABLE_ROW_S)


def test_a_slow_processor_costs_most_where_many_small_blocks_are_read():
    def slowdown(outline, **settings):
        fast = case(outline, disk_bytes_s=50e9, **settings)
        slow = replace(fast, machine=replace(fast.machine, rates=replace(RATES, python_steps_s=2e6)))
        return 1 / slow.plan().predicted_decode_tok_s - 1 / fast.plan().predicted_decode_tok_s

    assert slowdown(MOE, hot_layers=0, cache_size="64M") > 4 * slowdown(MOE) > 0


def test_cold_layers_on_a_slow_disk_run_at_the_disks_rate_and_are_called_slow():
    plan = case(DENSE, disk_bytes_s=1e8, hot_layers=4).plan()
    usable_bytes_s = 1e8 * Fit().disk_efficiency
    assert plan.predicted_decode_tok_s == pytest.approx(usable_bytes_s / (20 * plan.layer_bytes[0]), rel=0.01)
    assert plan.verdict == "slow"
    assert "bound by disk" in plan.reason


def test_the_prior_is_a_range_and_recorded_routing_replaces_it():
    low, high = case(MOE, memory="4G").plan().speed.expert_hit_range
    even, few = np.full(32, 600.0), np.array([2400.0] * 8 + [0] * 24)
    speeds = [
        case(MOE, routing=RoutingRecord(np.full((24, 32), 25.0), r), memory="4G").plan().speed for r in (even, few)
    ]
    assert low < high
    assert [speed.expert_hit_range for speed in speeds] == [pytest.approx((low, low)), (1, 1)]
    assert "100 recorded tokens" in speeds[0].hit_rate_origin


@given(outlines, st.integers(300 * MIB, 8 * GIB))
def test_the_longest_context_fits_and_a_longer_one_does_not(outline, memory):
    start = case(outline, memory=memory)
    advice = advise(start, None).advice
    for context in (advice.longest_context, advice.longest_context + 64):
        if 0 < context <= outline.config.max_context:
            assert (start.but(context=context).plan().verdict == "too-small") == (context > advice.longest_context)
    assert [rung.context for rung in advice.ladder] == [2048 << step for step in range(7)]
    assert all((rung.verdict == "too-small") == (rung.context > advice.longest_context) for rung in advice.ladder)


def test_the_ladder_charges_the_weights_for_the_kv_cache():
    advice = advise(case(MOE, memory="4G"), None).advice
    assert advice.kv_bytes_per_1000_tokens == 1000 * 24 * 2 * 4 * 64 * 2
    assert all(rung.displaced_bytes == pytest.approx(rung.kv_bytes, rel=0.05) for rung in advice.ladder[:4])


def test_remedies_are_ranked_and_each_is_the_plan_that_it_names():
    bf16 = outline_of("llama", layers=24, width=2048, hidden_width=8192, encoding="bf16")
    start = case(bf16, memory="2G", context=32768)
    plan = advise(start, None)
    remedies = {remedy.how: remedy.full_decode_tok_s for remedy in plan.advice.remedies}
    assert list(remedies.values()) == sorted(remedies.values(), reverse=True)
    for how, changed in {
        "--context 16384": start.but(context=16384),
        "--kv-dtype q8": start.but(kv_dtype="q8"),
        "a budget of 4.00 GiB": start.but(memory=4 * GIB),
        "--quantize q8_0": replace(start, outline=DENSE),
        "one that reads 6.52 GiB/s": case(bf16, disk_bytes_s=7e9, memory="2G", context=32768),
    }.items():
        assert remedies[how] == pytest.approx(changed.plan().speed.full_decode_tok_s, rel=0.1)


def test_a_plan_that_is_too_small_gets_remedies_that_run():
    plan = advise(case(DENSE, memory="1G", context=65536), None)
    assert (plan.verdict, plan.predicted_decode_tok_s) == ("too-small", None)
    assert {remedy.name for remedy in plan.advice.remedies} == {"a shorter context", "1 GiB more RAM"}
    assert "least memory that works is --memory" in str(plan)


@pytest.mark.parametrize("outline", [DENSE, MOE], ids=["dense", "moe"])
def test_the_target_is_the_least_memory_that_reaches_it(outline):
    start = case(outline, memory="1G")
    memory = advise(start, 5).advice.target.memory_bytes
    speeds = [start.but(memory=nbytes).plan().predicted_decode_tok_s for nbytes in (memory - 16 * MIB, memory)]
    assert speeds[0] < 5 <= speeds[1]
    assert "out of reach" in str(advise(start, 500))


def test_a_gpu_takes_the_dense_parts_first_and_experts_fill_the_rest():
    without = case(MOE, memory="2G")
    plan = replace(without, machine=replace(without.machine, gpu=Gpu("any", 4 * GIB))).plan()
    assert (len(plan.hot_dense_indices), plan.hot_layers, plan.hot_bytes) == (MOE.config.layers, 0, 0)
    assert 0.98 * 4 * GIB < plan.gpu_bytes <= 4 * GIB
    assert plan.predicted_peak_bytes == 2 * GIB
    assert "supposes one" in plan.warnings[0]


def test_hosts_add_their_memory_and_the_network_takes_its_time():
    one, two = case(MOE, memory="7G"), case(MOE, memory="7G", num_hosts=2)
    far = replace(two, machine=replace(two.machine, link=Link(latency_s=0.02)))
    assert two.plan().cold_bytes == 0 < one.plan().cold_bytes
    assert far.plan().speed.bound == "the network"
    assert 1 / far.plan().speed.decode_tok_s > 2 * 0.02 * MOE.config.layers > 1 / two.plan().speed.decode_tok_s


@pytest.mark.parametrize(
    ("filesystem", "bytes_s", "words"),
    [("tmpfs", 9e9, "takes RAM"), ("nfs4", 1e9, "network"), ("fuse.sshfs", 1e9, "network"), ("ext4", 2e8, "slow disk")],
)
def test_a_bad_place_for_the_cold_folder_gets_a_warning(filesystem, bytes_s, words):
    start = case(MOE, disk_bytes_s=bytes_s, memory="2G")
    machine = replace(start.machine, disk=Disk("a disk", filesystem, Path("/"), 0))
    (warning,) = replace(start, machine=machine).plan().warnings
    assert words in warning


def test_a_folder_with_only_a_config_is_planned_like_the_whole_model(dense, tmp_path):
    (tmp_path / "config.json").write_bytes((dense / "config.json").read_bytes())
    alone, whole = (make_plan(folder, memory="1G", disk_rate="500MB/s") for folder in (tmp_path, dense))
    assert (alone.weights_bytes, alone.layer_bytes) == (whole.weights_bytes, whole.layer_bytes)
    assert json.loads(json.dumps(alone.to_json()))["speed"]["disk_bytes_s"] == 5e8
    with pytest.raises(colibri_jax.ModelError, match=r"no \.safetensors"):
        colibri_jax.load(tmp_path)


def test_the_engine_runs_the_plan_that_was_printed_and_rates_are_measured_once(moe, monkeypatch):
    settings = {"memory": "400M", "hot_layer_limit": "50%", "context": 100}
    colibri_jax.load(moe).close()
    planned = make_plan(moe, **settings)
    monkeypatch.setattr(probes, "median_s", None)
    assert make_plan(moe, **settings).speed == planned.speed
    with colibri_jax.load(moe, **settings) as model:
        assert replace(planned, advice=None, mem_available_bytes=model.plan.mem_available_bytes) == model.plan
        assert model._engine.tiers.resident == set(layout_of(planned).placement.host_hot)
