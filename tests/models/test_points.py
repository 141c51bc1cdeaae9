"""Every family has the points that users tap, and tapping them changes no bit."""

import contextlib

import numpy as np
import pytest

import colibri_jax
from colibri_jax import Edit
from colibri_jax.models.registry import FAMILIES
from tests import tiny
from tests.models.checks import TOKENS
from tests.specimens import specimens

PROMPT = TOKENS[:20]
MIXER_POINTS = "heads", "attention_output"
EXPERT_POINTS = "router_logits", "expert_weights", "expert_outputs"


@pytest.mark.parametrize("name", FAMILIES)
def test_an_identity_at_every_point_changes_no_bit_and_the_lens_ends_in_the_logits(tmp_path, name):
    if specimen := specimens().get(name):
        specimen.saved(tmp_path, specimen.shapes[0])
    else:
        tiny.save_hf(tmp_path, name)
    with colibri_jax.load(tmp_path, hot_layers=0, context=64) as model, contextlib.ExitStack() as stack:
        plain, layers = np.asarray(model.logits(PROMPT)), model._engine.outline.layers
        routed = [index for index, spec in enumerate(layers) if spec.experts]
        points = [*MIXER_POINTS, "hidden", *(EXPERT_POINTS if routed else ())]
        found = {point: stack.enter_context(model.record(point)) for point in points}
        with model.intervene(*(Edit.scale(point, 1) for point in points)):
            lens = model.logit_lens(PROMPT, targets=range(plain.shape[1]))
        stack.close()
    np.testing.assert_array_equal(lens.logits[-1], plain)
    assert np.isfinite(lens.logprobs).all()
    mixing = [
        index
        for index, spec in enumerate(layers)
        if spec.state.paged or spec.state.recurrent or spec.lender is not None
    ]
    for point in points:
        assert list(found[point]) == (
            mixing if point in MIXER_POINTS else routed if point in EXPERT_POINTS else lens.layers
        )
    assert all(heads.shape[1] > 1 for heads in found["heads"].values())
