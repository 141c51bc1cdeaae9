import json
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from colibri_jax.errors import SettingsError
from colibri_jax.gpu.starting import Gpu
from colibri_jax.notation.sizes import GIB, KIB, MIB
from colibri_jax.plan.figures import layout_of
from colibri_jax.plan.footprint import long_bucket_bytes
from colibri_jax.plan.machine import Machine, probe_machine
from colibri_jax.plan.plan import plans_of_other_devices
from colibri_jax.plan.planner import plan_for
from colibri_jax.settings.schema import Settings
from colibri_jax.store.locate import locate
from tests.plan.outlines import DENSE, MACHINE, MOE, outline_of, outlines

any_settings = st.builds(
    Settings,
    memory=st.integers(1, 12 * GIB),
    context=st.sampled_from([1, 100, 4096]),
    batch_size=st.integers(1, 3),
    hot_layers=st.none() | st.integers(0, 14) | st.just((0,)),
    tiering=st.sampled_from([True, True, False]),
    cache_size=st.none() | st.integers(0, GIB),
    reader=st.sampled_from(["direct", "tensorstore", "mmap"]),
    kernels=st.sampled_from([None, "jax"]),
)


@given(outlines, any_settings)
def test_a_plan_stays_within_its_budget_or_names_the_least_that_does(outline, settings):
    plan = plan_for(outline, MACHINE, settings)
    assert (plan.verdict == "too-small") == (settings.memory < plan.least_budget_bytes)
    assert plan.predicted_peak_bytes <= max(settings.memory, plan.least_budget_bytes)
    assert min(plan.cache_bytes, plan.ring_bytes, plan.cold_bytes) >= 0
    assert plan_for(outline, MACHINE, replace(settings, memory=plan.least_budget_bytes)).verdict != "too-small"


@given(st.sampled_from([1, 128, 4096]), st.sampled_from([100, 4096, 131_072]), any_settings)
def test_windows_take_room_for_a_chunk_and_a_few_of_themselves_and_never_more_than_the_context(
    window, context, settings
):
    shape, settings = {"layers": 2, "width": 1024, "hidden_width": 512}, replace(settings, context=context)
    plan = plan_for(outline_of("mistral", **shape, windows=(window, window)), MACHINE, settings)
    token_bytes, sequences = 2 * 2 * 4 * 64 * 2, settings.batch_size  # Layers, keys and values, heads, width, f16.
    least = min(sequences * window + plan.chunk_tokens, sequences * context)
    most = sequences * 4 * (window + 3 * 64) + plan.chunk_tokens
    assert least <= plan.kv_bytes // token_bytes <= most
    assert plan.kv_bytes <= plan_for(outline_of("mistral", **shape), MACHINE, settings).kv_bytes
    assert plan.predicted_peak_bytes <= max(settings.memory, plan.least_budget_bytes)


@pytest.mark.parametrize("devices", [1, 2])
def test_the_least_budget_of_one_process_does_for_a_slightly_larger_one(monkeypatch, devices):
    def planned(held_bytes, memory):
        monkeypatch.setattr("colibri_jax.plan.machine.rss_bytes", lambda: held_bytes)
        return plan_for(MOE, probe_machine(whole_process=True), Settings(memory=memory, devices=devices))

    for held in range(160 * MIB, 170 * MIB, 512 * KIB):
        least = planned(held, 1).least_budget_bytes
        plan = planned(held + 1536 * KIB, least)
        assert plan.verdict == "tiered"
        assert plan.predicted_peak_bytes <= least
        assert planned(held + 11 * MIB, least).verdict == "too-small"


@given(outlines, any_settings)
def test_the_ring_holds_the_largest_lease(outline, settings):
    plan = plan_for(outline, MACHINE, settings)
    cold = [block for block in outline.blocks if block.index not in set(layout_of(plan).placement.host_hot)]
    assert plan.hot_bytes == outline.block_bytes - sum(block.nbytes for block in cold)
    for block in cold:
        mates = [other for other in cold if (other.role, other.layer) == ("dense", block.layer)]
        assert plan.ring_bytes >= max(block.nbytes, sum(other.nbytes for other in mates))


@given(
    outlines, any_settings, st.integers(1, 12 * GIB), st.booleans(), st.none() | st.integers(1, 30), st.integers(1, 3)
)
@example(DENSE, Settings(memory=12 * GIB, tiering=False), 1, True, None, 1)  # All of it then fits on the device.
@example(DENSE, Settings(memory=12 * GIB, cache_size=GIB), 1, True, None, 1)
def test_a_gpu_is_held_to_its_memory_and_can_take_any_lease(outline, settings, free, is_unified, layers, devices):
    settings = replace(settings, gpu_layers=layers, devices=devices if outline.config.experts else 1)
    machine = replace(MACHINE, gpu=Gpu("any", free, is_unified))
    plan = plan_for(outline, machine, settings)
    assert plan.verdict == "too-small" or (plan.gpu_bytes <= free and plan.predicted_peak_bytes <= settings.memory)
    # A GPU that is given less than it had may keep other blocks, and the host then needs another budget.
    gpu_memory = plan.gpu_bytes if plan.gpu_bytes > free else None
    enough = replace(settings, memory=plan.least_budget_bytes, gpu_memory=gpu_memory)
    assert plan_for(outline, machine, replace(settings, gpu_memory=plan.gpu_bytes or None)).gpu_bytes <= plan.gpu_bytes
    assert plan_for(outline, machine, enough).verdict != "too-small"
    for share in (plan, *plans_of_other_devices(plan)):
        device, sizes = layout_of(share).placement.device, outline.for_shard(layout_of(share).shard).sizes.copy()
        assert layout_of(share).placement.host_limit_bytes >= sizes.max()
        # Plain JAX takes a buffer for a block on its way. The native tier copies straight into the block's slot.
        assert device.upload_bytes >= sizes.max() if settings.kernels == "jax" else device.upload_bytes == 0
        sizes[list(device.hot)] = 0
        for lease in (*outline.stages.dense, *([block] for block in range(len(sizes)))):
            assert all(device.ring[size] >= count for size, count in Counter(sizes[list(lease)]).items() if size)


@given(outlines, st.integers(300 * MIB, 12 * GIB))
def test_a_tiered_plan_uses_its_whole_budget(outline, memory):
    plan = plan_for(outline, MACHINE, Settings(memory=memory))
    assert plan.verdict != "tiered" or plan.predicted_peak_bytes == memory


def test_hot_layers_are_spread_evenly_and_the_others_get_only_the_ring():
    plan = plan_for(DENSE, MACHINE, Settings(hot_layers=6))
    assert plan.hot_layer_indices == (0, 4, 8, 12, 16, 20)
    assert (plan.cache_bytes, plan.ring_bytes) == (0, 2 * plan.layer_bytes[0])


def test_what_every_token_uses_is_hot_before_any_expert():
    plan = plan_for(MOE, MACHINE, Settings(memory=2 * GIB))
    assert (plan.verdict, plan.hot_layers, len(plan.hot_dense_indices)) == ("tiered", 0, 24)
    assert plan.cache_bytes > plan.hot_bytes


def test_without_a_stated_budget_it_is_what_is_free_less_a_reserve():
    plan = plan_for(DENSE, MACHINE, Settings())
    assert (plan.budget_bytes, plan.verdict) == (16 * GIB - 16 * GIB // 20, "fits")
    assert plan_for(DENSE, MACHINE, Settings(reserve=15 * GIB)).budget_bytes == GIB


def test_plain_jax_has_one_chunk_size_at_every_budget():
    sizes = {plan_for(MOE, MACHINE, Settings(memory=gib * GIB, kernels="jax")).chunk_tokens for gib in (2, 4, 30)}
    assert len(sizes) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"context": 1 << 20}, "at most 131072"),
        ({"hot_layer_limit": MIB}, r"Raise it to \d+M"),
        ({"device_memory": MIB}, r"Raise it to \d+M"),
    ],
)
def test_settings_that_cannot_be_met_say_what_can(settings, message):
    with pytest.raises(SettingsError, match=message):
        plan_for(DENSE, MACHINE, Settings(**settings))


def test_a_name_stays_text_in_a_notebook():
    page = plan_for(replace(DENSE, name="<script>"), MACHINE, Settings())._repr_html_()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page


@pytest.mark.parametrize("outline", [DENSE, MOE], ids=["dense", "moe"])
def test_a_stated_cache_holds_even_when_everything_would_fit(outline):
    plan = plan_for(outline, MACHINE, Settings(cache_size=256 * MIB))
    assert (plan.hot_layers, plan.cache_bytes) == (0, 256 * MIB)


def test_keys_that_can_do_nothing_get_a_notice():
    assert "Set cache_size" in plan_for(DENSE, MACHINE, Settings(hot_layers=2, preload=True)).warnings[0]
    assert "no effect: hot_layers" in plan_for(DENSE, MACHINE, Settings(tiering=False, hot_layers=(99,))).warnings[0]


@pytest.mark.parametrize("reserve", [None, 100 * MIB])
def test_the_memory_that_a_refusal_names_is_the_least_that_works(reserve):
    refused = plan_for(DENSE, replace(MACHINE, available_bytes=300 * MIB), Settings(reserve=reserve))
    mib = int(refused.reason.split()[-1].removesuffix("M"))
    verdicts = [plan_for(DENSE, MACHINE, Settings(memory=n * MIB, reserve=reserve)).verdict for n in (mib - 1, mib)]
    assert verdicts == ["too-small", "tiered"]


@pytest.mark.parametrize("speculation", [False, True])
def test_a_deep_model_is_compiled_as_one_call_only_where_the_weights_can_spare_the_memory(tmp_path, speculation):
    shape = {"hidden_size": 1024, "intermediate_size": 512, "num_hidden_layers": 61, "num_local_experts": 64}
    config = {"model_type": "granitemoe", "dtype": "bfloat16", "vocab_size": 4096, "num_attention_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps(config | shape | {"num_experts_per_tok": 4}))
    outline, settings = locate(tmp_path, to_plan=True).outline, Settings(context=256, speculation=speculation)

    def planned(memory):
        return plan_for(outline, Machine(1 << 40, "a test", 0, 2), replace(settings, memory=memory))

    least = planned(1 << 39).least_budget_bytes
    tight, roomy = planned(least), planned(least + (2 << 30))
    assert (layout_of(tight).one_call.most_tokens, layout_of(roomy).one_call.most_tokens) == (
        0,
        16 if speculation else 1,
    )
    assert ("a call for each layer" in tight.warnings[0], roomy.warnings) == (True, ())
    for_longer_chunks = long_bucket_bytes(roomy.chunk_tokens) - long_bucket_bytes(tight.chunk_tokens)
    assert (
        roomy.runtime_bytes - tight.runtime_bytes - for_longer_chunks == layout_of(roomy).one_call.kept_bytes > 20 << 20
    )
    assert roomy.cache_bytes > layout_of(roomy).one_call.compiling_bytes
    assert all(plan.predicted_peak_bytes <= plan.budget_bytes for plan in (tight, roomy))
    uncached = plan_for(outline, Machine(1 << 40, "a test", 0, 2), replace(settings, hot_layers=0, chunk_tokens=16))
    assert uncached.predicted_peak_bytes >= uncached.runtime_bytes + layout_of(uncached).one_call.compiling_bytes
