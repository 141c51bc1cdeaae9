"""Encoders on the emulated GPU, in three tiers."""

import numpy as np
import pytest

import colibri_jax
from tests.cuda.rig import load
from tests.encoders import tiny

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize(("model_type", "share"), [("bert", 0.5), ("modernbert", 0), ("mistral", 1)])
def test_vectors_have_the_cpus_bits(model_type, share, tmp_path):
    tiny.save_embedder(tmp_path, model_type, dense=(20,))
    with colibri_jax.load(tmp_path, device="cpu") as model:
        expected = model.embed(tiny.TEXTS)
    with load(tmp_path, share, hot_layers=0) as model:
        assert model.plan.gpu_bytes
        np.testing.assert_array_equal(model.embed(tiny.TEXTS), expected)
