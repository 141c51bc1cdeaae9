"""Asking for fewer hot layers never costs memory."""

from dataclasses import replace
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from colibri_jax.notation.sizes import GIB, MIB
from colibri_jax.plan.planner import plan_for
from colibri_jax.settings.schema import Settings
from colibri_jax.store.blocks import cut_blocks
from tests.plan.outlines import MACHINE, outline_of, outlines

ROOMY = replace(MACHINE, available_bytes=1024 * GIB)
SMOL = outline_of("llama", 576, "bf16", layers=30, hidden_width=1536, kv_heads=3, tied_embedding=True)
LARGE = outline_of("granitemoe", 4096, layers=12, hidden_width=4096, experts=64, top_k=4)


def peaks(outline, **keys):
    counts = range(outline.config.layers + 1)
    return [plan_for(outline, ROOMY, Settings(hot_layers=count, **keys)).predicted_peak_bytes for count in counts]


def with_large_layers(outline, large):
    weights = [weight for weight in outline.family.weights(outline.config) if weight.role != "trunk"]
    return replace(outline, blocks=cut_blocks((each, "f32" if each.layer in large else "q4_k") for each in weights))


def test_half_of_a_small_models_layers_save_memory_on_a_long_prompt():
    untiered, half = (plan_for(SMOL, ROOMY, Settings(**keys)) for keys in ({"tiering": False}, {"hot_layers": 15}))
    assert half.chunk_tokens == untiered.chunk_tokens == 512
    assert half.predicted_peak_bytes < untiered.predicted_peak_bytes - 12 * half.layer_bytes[0]


def test_a_large_model_pays_for_the_longest_chunk_out_of_what_it_saves():
    assert plan_for(LARGE, ROOMY, Settings(hot_layers=4)).chunk_tokens == 4096


@pytest.mark.parametrize(
    "keys",
    [
        {"hot_layers": tuple(range(20))},
        {"hot_layer_limit": Fraction(4, 5)},
        {"cache_size": 100 * MIB},
        {"hot_layers": 15, "reader": "mmap"},
    ],
    ids=str,
)
def test_any_limit_on_the_weights_saves_memory(keys):
    untiered = plan_for(SMOL, ROOMY, Settings(tiering=False))
    assert plan_for(SMOL, ROOMY, Settings(**keys)).predicted_peak_bytes < untiered.predicted_peak_bytes


def test_layers_that_the_ring_would_hold_anyway_are_loaded():
    plan = plan_for(SMOL, ROOMY, Settings(hot_layers=29))
    assert plan.hot_layers == 30
    assert "ask for fewer" in plan.warnings[0]
    assert peaks(SMOL) == sorted(peaks(SMOL))


@settings(max_examples=40)
@given(outlines, st.sets(st.integers(0, 11)), st.sampled_from([None, 0, 300 * MIB]), st.sampled_from([100, 4096]))
def test_the_peak_never_rises_as_layers_of_any_sizes_go_cold(outline, large, cache_size, context):
    found = peaks(with_large_layers(outline, large), cache_size=cache_size, context=context)
    if cache_size is not None:  # A cache that holds every block still leases them, which takes a larger program.
        found.pop()
    assert found == sorted(found)


def test_fewer_layers_are_no_larger_where_every_other_one_is_large():
    outline = with_large_layers(LARGE, large=range(1, 12, 2))
    six, five = (plan_for(outline, ROOMY, Settings(hot_layers=count)) for count in (6, 5))
    assert (six.hot_layers, five.hot_layers) == (6, 5)
    assert five.hot_bytes < six.hot_bytes


@given(outlines, st.integers(0, 12), st.integers(0, GIB))
def test_under_any_budget_hot_layers_take_no_more_than_an_untiered_run(outline, count, spare):
    memory = plan_for(outline, ROOMY, Settings(tiering=False)).least_budget_bytes + spare
    untiered, tiered = (
        plan_for(outline, ROOMY, Settings(memory=memory, **keys))
        for keys in ({"tiering": False}, {"hot_layers": count})
    )
    assert tiered.predicted_peak_bytes <= untiered.predicted_peak_bytes


@pytest.mark.parametrize("outline", [SMOL, LARGE], ids=["small", "large"])
def test_the_peak_never_rises_as_a_list_of_hot_layers_shrinks(outline):
    lists = (tuple(range(count)) for count in range(1, outline.config.layers + 1))
    found = [plan_for(outline, ROOMY, Settings(hot_layers=each)).predicted_peak_bytes for each in lists]
    assert found == sorted(found)
