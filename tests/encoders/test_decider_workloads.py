"""A layer's compiled function takes no more memory than the planner is told."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

from colibri_jax.kernels.cpu.backend import CpuBackend
from colibri_jax.kernels.operands import Batch
from colibri_jax.models.encoders.families.gliner2 import GLINER2
from colibri_jax.models.encoders.families.laya import LAYA
from colibri_jax.models.header import Fields
from colibri_jax.plan.footprint import call_bytes
from tests.encoders.test_published_deciders import DEBERTA_LARGE, MMBERT
from tests.matrices import as_rows

NARROW = {"hidden_size": 256, "num_attention_heads": 4, "num_hidden_layers": 1}


def params_of(family, config, layer):
    def value(shape):
        zeros = np.zeros(shape, np.float32)
        return (as_rows(zeros.view(np.uint8), "f32", shape[1]),) if len(shape) == 2 else zeros

    own = (weight for weight in family.weights(config) if weight.layer == layer and weight.role != "embedding")
    return {weight.name: value(weight.shape) for weight in own}


@pytest.mark.parametrize("tokens", [16, 256, 1024])
@pytest.mark.parametrize(
    ("family", "values", "layer"),
    [(GLINER2, DEBERTA_LARGE | {"intermediate_size": 1024}, 0), (LAYA, MMBERT | {"intermediate_size": 384}, 1)],
    ids=["gliner2", "laya's head"],
)
def test_a_layer_stays_within_its_workload(family, values, layer, tokens):
    config, ops = family.config_from_hf(Fields(values | NARROW, "config.json")), CpuBackend(None, 1).ops
    column, pairs = np.zeros(tokens, np.int32), np.zeros((tokens, 2), np.int32)
    batch = Batch(np.int32(tokens), column, column, None, None, bounds=pairs, marks=column[:, None])
    words = np.zeros((tokens, config.width), np.float32)
    carry = jax.eval_shape(
        lambda top: family.first_carry(ops, config, top, words, batch), params_of(family, config, None)
    )

    def compute(params, carry, batch):
        return family.before_experts(ops, config, family.layers(config)[layer], params, carry, (), batch)

    memory = jax.jit(compute).lower(params_of(family, config, layer), carry, batch).compile().memory_analysis()
    outline = SimpleNamespace(workload=family.workload(config), stages=SimpleNamespace(output=()))
    assert 0 < memory.temp_size_in_bytes + memory.output_size_in_bytes <= call_bytes(outline, tokens)
