"""Plans for an image model as wide and as deep as the published one."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from colibri_jax.models.stacks.painting.qwen_image import FAMILY, Part, Sketch
from colibri_jax.notation.sizes import GIB, MIB
from colibri_jax.pictures.tokens import Grid
from colibri_jax.plan.figures import layout_of
from colibri_jax.plan.machine import Machine
from colibri_jax.plan.painting import plan_painting
from colibri_jax.settings.schema import Settings
from colibri_jax.store.blocks import cut_blocks
from colibri_jax.store.locate import locate

MACHINE = Machine(64 * GIB, "a test", 200 * MIB, 8)


@pytest.fixture(scope="module")
def outline(painter):
    tiny = locate(painter[0]).outline
    denoiser = replace(tiny.config.denoiser, width=4096, heads=32, hidden_width=12288, layers=32)
    config = replace(tiny.config, denoiser=denoiser, layers=tiny.config.layers + 28)
    weights = list(FAMILY.weights(config))
    blocks = cut_blocks((weight, "bf16") for weight in weights if weight.role != "trunk")
    trunk = {weight.path: weight.shape for weight in weights if weight.role == "trunk"}
    return replace(tiny, config=config, blocks=blocks, trunk=trunk)


@settings(max_examples=25)
@given(st.integers(1, 64), st.integers(1, 64), st.integers(0, 2), st.integers(1, 2), st.integers(0, 20 * 1024))
def test_no_turn_passes_the_budget_or_holds_another_stacks_blocks(outline, rows, columns, edited, prompts, spare_mib):
    sketch = Sketch(Grid(2 * rows, 2 * columns), 8, 100, prompts, (Grid(64, 64),) * edited)
    least_bytes = plan_painting(outline, MACHINE, Settings(memory=0), sketch).plan.least_budget_bytes
    plan, turns, _ = plan_painting(outline, MACHINE, Settings(memory=least_bytes + spare_mib * MIB), sketch)
    assert plan.verdict != "too-small" and not layout_of(plan).placement.host_limit_bytes
    for turn in turns.values():
        assert turn.plan.predicted_peak_bytes <= plan.predicted_peak_bytes <= plan.budget_bytes
        hot = [outline.blocks[index] for index in layout_of(turn.plan).placement.host_hot]
        assert all(block.layer in turn.demand.layers or turn.demand.has_embedding for block in hot)
    assert plan_painting(outline, MACHINE, Settings(memory=least_bytes - MIB), sketch).plan.verdict == "too-small"


def test_the_prefix_of_an_edit_waits_on_disk_only_where_memory_is_short(outline):
    sketch = Sketch(Grid(64, 64), 8, 100, edited=(Grid(64, 64),))
    small, large = (plan_painting(outline, MACHINE, Settings(memory=gib * GIB), sketch) for gib in (3, 24))
    assert (small.spills, small.plan.verdict, large.spills, large.plan.verdict) == (True, "tiered", False, "fits")
    assert small.plan.ring_bytes >= 2 * small.turns[Part.DENOISER].plan.layer_bytes[0]
