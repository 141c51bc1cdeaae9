"""Whole models with experts on the device, against the CPU's bits."""

import logging

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import colibri_jax
from colibri_jax.gpu.vulkan import choose_device
from colibri_jax.kernels.cpu.library import instruction_sets
from tests import tiny
from tests.cuda.rig import PROMPT, SAMPLED, SMALL, answer_of, on_cpu
from tests.engine.test_one_call import InPython, step
from tests.engine.test_same_answer import limits
from tests.specimens import specimens

MEMORIES = "own", "shared", "imported"
NO_REUSE = {"speculation": False, "prefix_reuse": False}


def load(source, share=None, **more):
    """With the device's memory for about that share of the experts."""
    more = SMALL | {"device": "vulkan"} | more
    if share is not None:
        with colibri_jax.load(source, **SMALL) as model:
            blocks = [row["bytes"] for row in model.blocks().records if row["role"] == "expert"]
        more["gpu_memory"] = int(share * sum(blocks)) + 60_000
    return colibri_jax.load(source, **more)


def on_device(model):
    return {row["block"] for row in model.blocks().records if row["tier"] == "device"}


@pytest.fixture(scope="module")
def reference(moe):
    with colibri_jax.load(moe, **SMALL, **NO_REUSE) as model:
        yield model


@pytest.mark.parametrize("host", [None, "half"])
@pytest.mark.parametrize("share", [0.5, None], ids=["some", "all"])
@pytest.mark.parametrize("memory", MEMORIES)
def test_every_pair_of_budgets_gives_the_cpus_bits(moe, pose, watched, memory, share, host):
    pose(memory)
    with load(moe, share, hot_layer_limit=limits(moe).get(host)) as model:
        watched.peak_bytes, before, plan = 0, watched.submissions, model.plan.vulkan
        assert answer_of(model) == on_cpu(moe)
        assert plan.memory == memory and model.generate([1], max_tokens=1).backend.endswith("+vulkan")
        assert watched.submissions > before and 0 < len(on_device(model)) <= plan.experts
        assert max(watched.peak_bytes, watched.allocated_bytes) <= plan.nbytes <= plan.budget_bytes
        if memory == "own" or not host:
            assert (plan.kept_experts == plan.experts) == (share is None)


def test_a_device_with_room_for_no_expert_is_left_alone(moe, pose, watched):
    pose("own")
    with load(moe, gpu_memory="20K") as model:
        assert answer_of(model) == on_cpu(moe)
        assert not on_device(model) and watched.allocations == 0
        assert any("has no room for an expert" in each for each in model.plan.warnings)


@pytest.mark.parametrize("model_type", ["gpt_oss", "deepseek_v32", "nemotron_h", "llama4", "gemma4"])
def test_each_kind_of_expert(tmp_path, pose, model_type):
    pose("own")
    if specimen := specimens().get(model_type):
        specimen.saved(tmp_path, specimen.shapes[0])
    else:
        tiny.save_hf(tmp_path, model_type)
    with load(tmp_path) as model:
        assert answer_of(model) == on_cpu(tmp_path) and on_device(model)


@pytest.mark.parametrize(
    "more", [{"in_place": True}, {"reader": "mmap"}, {"prefetcher": InPython}, {"prefetch": False}]
)
def test_other_settings(moe, pose, more):
    pose("imported")
    with load(moe, 0.5, hot_layer_limit="70%", **more) as model:
        assert answer_of(model) == on_cpu(moe, **more) and on_device(model)


def test_a_layer_takes_one_submission_of_commands_that_are_reused(moe, pose, watched):
    pose("own")
    with load(moe, **NO_REUSE) as model:
        for tokens in [5], PROMPT:
            submissions, recordings = watched.submissions, watched.recordings
            step(model, tokens)
            assert (watched.submissions - submissions, watched.recordings) == (4, recordings)


@pytest.mark.parametrize("memory", ["own", "imported"])
def test_experts_that_grow_hot_migrate_and_change_no_bit(moe, reference, pose, memory):
    pose(memory)
    with load(moe, 0.7, **NO_REUSE) as model:
        stages, held = model._engine.outline.stages.experts, []
        for token in 7, 200:
            picks = np.asarray(reference.routing([token]).experts)[:, 0]
            picked = {stages[layer][expert] for layer, own in enumerate(picks) for expert in own}
            for _ in range(60):
                np.testing.assert_array_equal(step(model, [token]), step(reference, [token]))
            held.append(on_device(model))
            assert len(picked & held[-1]) > 0.8 * len(picked)
        assert held[0] != held[1]


@pytest.mark.parametrize("memory", ["own", "imported"])
def test_any_order_of_steps_and_plans_gives_the_cpus_bits(moe, reference, pose, memory):
    tokens = st.lists(st.integers(0, 299), min_size=1, max_size=5) | st.just(PROMPT)

    @settings(max_examples=25, suppress_health_check=[HealthCheck.too_slow])
    @given(tokens, st.booleans(), st.sampled_from([None, None, None, "60%", "100%"]))
    def check(tokens, from_python, limit):
        if limit:
            model.replan(hot_layer_limit=limit)
        if from_python:
            np.testing.assert_array_equal(*(each.routing(tokens).experts for each in (model, reference)))
        np.testing.assert_array_equal(step(model, tokens), step(reference, tokens))

    pose(memory)
    with load(moe, 0.5, hot_layer_limit="60%", **NO_REUSE) as model:
        check()
        assert model.counters()["promoted_bytes"] > 0


def test_imported_experts_give_way_when_memory_is_short(moe, pose):
    pose("imported")
    with load(moe, hot_layer_limit="70%", preload=True, **NO_REUSE) as model:
        residence, host = model._engine.tiering.residence, model._engine.tiers.host
        assert on_device(model)
        residence.allow(0)
        assert answer_of(model) == on_cpu(moe)
        assert host.committed_bytes <= residence.allowed_bytes and not on_device(model)
        residence.allow(residence.placement.host_limit_bytes)
        assert answer_of(model) == on_cpu(moe) and on_device(model)


def test_imported_experts_give_way_to_a_loan(moe, pose):
    pose("imported")
    with load(moe, hot_layer_limit="70%", preload=True, **NO_REUSE) as model:
        engine = model._engine
        engine.rest()
        cached_bytes = engine.tiers.host.committed_bytes - engine.plan.hot_bytes
        assert on_device(model)
        with engine.lending(engine.tiers.ledger.free_bytes + cached_bytes):
            assert not on_device(model)
        assert answer_of(model) == on_cpu(moe) and on_device(model)


def test_the_limits_on_buffers_and_allocations_hold(moe, pose, watched):
    pose("imported", most_allocations=20)
    with load(moe) as model:
        assert answer_of(model) == on_cpu(moe)
        assert 4 < len(on_device(model)) < watched.peak_allocations <= 20
    pose("own", largest_buffer_bytes=100_000)
    with load(moe) as model:
        assert answer_of(model) == on_cpu(moe) and on_device(model)


@pytest.mark.parametrize("calls", [0, 5])
@pytest.mark.parametrize("fault", ["submissions_left", "waits_left"])
@pytest.mark.parametrize(("memory", "share"), [("own", None), ("own", 0.5), ("imported", 0.5)])
def test_a_lost_device_is_a_warning(moe, pose, watched, caplog, memory, share, fault, calls):
    pose(memory)
    with load(moe, share, hot_layer_limit="70%", preload=True, **NO_REUSE) as model:
        setattr(watched, fault, calls)
        answer = model.generate(PROMPT[5:9], **SAMPLED)
        assert answer.logprobs == on_cpu(moe)[1] and "vulkan" not in answer.backend
        assert answer_of(model) == on_cpu(moe) and not on_device(model) and watched.allocations == 0
    (warning,) = (each.message for each in caplog.records if "has failed" in each.message)
    assert "VK_ERROR_DEVICE_LOST" in warning


@pytest.mark.parametrize(("memory", "allocations"), [("own", 0), ("own", 3), ("imported", 8)])
def test_a_failed_allocation_is_a_warning(moe, pose, watched, caplog, memory, allocations):
    pose(memory)
    choose_device(None, instruction_sets()[-1])  # Its test is made once.
    watched.allocations_left = allocations
    with caplog.at_level(logging.WARNING), load(moe) as model:
        assert answer_of(model) == on_cpu(moe) and not on_device(model)
    assert "VK_ERROR_OUT_OF_DEVICE_MEMORY" in caplog.text
