"""Choosing a device, and what `plan` and `doctor` say of it."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import colibri_jax
from colibri_jax.errors import MachineError, SettingsError
from colibri_jax.gpu import vulkan
from colibri_jax.gpu.vulkan import Kind
from colibri_jax.kernels.cpu.library import instruction_sets
from colibri_jax.kernels.vulkan.library import VulkanError
from colibri_jax.kernels.vulkan.programs import Fusion
from colibri_jax.kernels.vulkan.samples import Sample
from colibri_jax.kernels.vulkan.scratch import ALLOCATIONS
from colibri_jax.notation.sizes import GIB, MIB
from colibri_jax.plan import make_plan
from colibri_jax.plan.figures import layout_of
from colibri_jax.plan.machine import Machine
from colibri_jax.plan.measure.vulkan_probes import VulkanProbe
from colibri_jax.plan.planner import plan_for
from colibri_jax.settings.schema import Settings
from colibri_jax.store.locate import locate, locate_recipe
from colibri_jax.store.recipes import recipes
from tests import tiny
from tests.cli.test_commands import colibri
from tests.cuda.rig import answer_of, on_cpu
from tests.vulkan.test_tiers import load, on_device

FASTEST = instruction_sets()[-1]


def test_the_best_device_with_the_cpus_bits_is_chosen(lavapipe, monkeypatch):
    def chosen(*kinds, inexact=(), index=None):
        devices = [replace(lavapipe, index=index, kind=kind) for index, kind in enumerate(kinds)]
        monkeypatch.setattr(vulkan, "list_devices", lambda: devices)
        monkeypatch.setattr(vulkan, "tested", lambda each, _: vulkan.VulkanGpu(each, None, each.index not in inexact))
        return vulkan.choose_device(index, FASTEST).listed.index

    kinds = Kind.SOFTWARE, Kind.INTEGRATED, Kind.DISCRETE
    assert [chosen(*kinds, inexact=inexact) for inexact in ((), (2,), (1, 2))] == [2, 1, 2]
    assert chosen(*kinds, index=0) == 0
    with pytest.raises(MachineError, match=r"no device vulkan:3\. This machine has: vulkan:0, llvmpipe"):
        chosen(*kinds, index=3)


def test_a_device_that_fails_its_test_is_passed_over(lavapipe, monkeypatch, caplog):
    def tested(device, _):
        if device.kind == Kind.DISCRETE:
            raise VulkanError("vkCreateDevice gave VK_ERROR_INITIALIZATION_FAILED")
        return vulkan.VulkanGpu(device, None, is_exact=True)

    kinds = Kind.SOFTWARE, Kind.DISCRETE, Kind.INTEGRATED
    devices = [replace(lavapipe, index=index, kind=kind) for index, kind in enumerate(kinds)]
    monkeypatch.setattr(vulkan, "list_devices", lambda: devices)
    monkeypatch.setattr(vulkan, "tested", tested)
    assert vulkan.choose_device(None, FASTEST).listed.index == 2 and "failed its test" in caplog.text
    devices.pop()
    with pytest.raises(MachineError, match=r"vulkan:1, .* failed its test: vkCreateDevice .* --device cpu"):
        vulkan.choose_device(None, FASTEST)


@pytest.mark.parametrize("output", [0, np.nan])
def test_wrong_outputs_do_not_pass_for_rounding(pose, monkeypatch, output):
    monkeypatch.setattr(Sample, "on_device", lambda _, queue, x, chosen: np.full_like(x[:, None], output))
    pose("own", name="Miscompiling GPU")
    with pytest.raises(MachineError, match="Miscompiling GPU failed its test: it computed an expert wrongly"):
        vulkan.choose_device(None, FASTEST)


def test_a_device_that_fails_while_it_is_timed_is_named(lavapipe, watched):
    probe = VulkanProbe(vulkan.tested(lavapipe, FASTEST), MIB)
    watched.allocations_left = 0
    with pytest.raises(MachineError, match=r"vulkan:0, .* failed while it was timed: .* --device cpu"):
        probe.submissions_s()


def test_shared_memory_is_not_limited_to_a_carve_out(lavapipe, watched):
    watched.carve_out_bytes = 64 * MIB
    assert vulkan.list_devices()[lavapipe.index].free_bytes > 64 * MIB


def test_no_device_is_used_unasked(moe, watched):
    with colibri_jax.load(moe) as model:
        assert "vulkan" not in model.generate([1], max_tokens=1).backend and watched.peak_bytes == 0


@pytest.mark.skipif(FASTEST == "portable", reason="These kernels do not fuse either.")
def test_a_device_that_rounds_differently_gets_a_warning(moe, pose, monkeypatch):
    monkeypatch.setattr(vulkan, "fusions_for", lambda _: (Fusion.NONE,))
    pose("own", name="Loose GPU")
    with load(moe) as model:
        assert any("Loose GPU rounds differently" in each for each in model.plan.warnings)
        assert answer_of(model)[0] != on_cpu(moe)[0]


def test_an_encoding_without_a_shader_stays_on_the_cpu(tmp_path, pose):
    pose("own")
    tiny.save_hf(tmp_path, "granitemoe", hidden_size=256, intermediate_size=256)
    path = tiny.save_gguf(tmp_path, tmp_path / "m.gguf", lambda name: "tq2_0" if "blk.0.ffn_up" in name else "q8_0")
    with load(path) as model:
        assert any("stay on the CPU: there is no shader for tq2_0" in each for each in model.plan.warnings)
        assert answer_of(model) == on_cpu(path)
        assert 0 not in (layers := {model._engine.outline.blocks[each].layer for each in on_device(model)}) and layers


def test_a_dense_model_is_told_that_it_has_no_use_for_the_device(dense, watched):
    with load(dense) as model:
        assert any("has none, so the CPU computes it all" in each for each in model.plan.warnings)
        assert answer_of(model) == on_cpu(dense) and watched.allocations == 0


def test_a_plan_measures_the_device_and_says_when_the_cpu_is_faster(moe):
    plan = json.loads(colibri("plan", moe, "--device", "Vulkan 0", "--json")[0])
    assert plan["vulkan"]["kept_experts"] == 32 and plan["vulkan"]["cpu_decode_tok_s"] > 0
    is_slower = plan["vulkan"]["cpu_decode_tok_s"] > plan["predicted_decode_tok_s"]
    assert any("The CPU alone is predicted to decode faster" in each for each in plan["warnings"]) == is_slower


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"kernels": "jax"}, SettingsError, "takes no kernels = jax"),
        ({"gpu_layers": 2}, SettingsError, "takes no gpu_layers"),
        ({"gpu_memory": "3G"}, MachineError, r"has 2\.00 GiB to spare"),
        ({"device": "vulcan"}, SettingsError, "vulkan"),
    ],
)
def test_refusals(moe, pose, settings, error, words):
    pose("own")
    with pytest.raises(error, match=words):
        make_plan(moe, **{"device": "vulkan"} | settings)


def test_without_a_driver_only_asking_for_vulkan_fails(moe, monkeypatch):
    monkeypatch.setenv("VK_ICD_FILENAMES", "/nonexistent.json")
    assert "Vulkan\n  ok    none: " in colibri("doctor")[0]
    _, err = colibri("run", moe, "--prompt", "why", "--device", "vulkan", status=1)
    assert "Vulkan did not start" in err and "--device cpu" in err


def test_doctor_lists_the_devices():
    assert "vulkan:0, " in colibri("doctor")[0]


@pytest.mark.parametrize("device", ["vulkan", "gpu"])
def test_doctor_does_not_plan_for_the_cpu_in_place_of_a_device_that_failed(moe, device):
    report = colibri("doctor", moe, "--device", device, "--gpu-memory", "900G", status=1)[0]
    assert report.count("FAIL") == 1 and "no plan to check" in report and "no effect" not in report


def test_any_plan_keeps_within_both_budgets_and_the_devices_limits(lavapipe, moe):
    outlines = locate_recipe(recipes()["qwen3-30b-a3b"], Settings()).outline, locate(moe).outline
    tested = vulkan.tested(lavapipe, FASTEST)

    @given(
        st.sampled_from(outlines),
        st.sampled_from([(Kind.DISCRETE, False), (Kind.INTEGRATED, False), (Kind.INTEGRATED, True)]),
        st.integers(MIB, 24 * GIB),
        st.integers(GIB // 2, 32 * GIB),
        st.sampled_from([4096, 2**32 - 1]),
    )
    def check(outline, memory, gpu_bytes, host_bytes, most_allocations):
        kind, imports = memory
        access = replace(tested.access, imports=imports, most_allocations=most_allocations)
        gpu = vulkan.VulkanGpu(replace(lavapipe, kind=kind, free_bytes=gpu_bytes), access, is_exact=True)
        machine, settings = Machine(host_bytes, "", 0, 2, vulkan=gpu), Settings(device="vulkan", memory=host_bytes)
        plan = plan_for(outline, machine, settings)
        if plan.verdict == "too-small":
            return
        assert plan.predicted_peak_bytes <= host_bytes and plan.vulkan.nbytes <= gpu_bytes
        if imports:
            placement = layout_of(plan).placement.device
            assert sum(placement.cache_slots.values()) + sum(placement.ring.values()) <= most_allocations - ALLOCATIONS
        elif kind == Kind.INTEGRATED:
            assert plan.vulkan.nbytes + plan.hot_bytes + plan.cache_bytes <= plan.predicted_peak_bytes

    check()
