import gguf
import jax
import numpy as np
import pytest

from colibri_jax.formats.packing import Packing, dequantize
from colibri_jax.formats.quantize import quantize
from colibri_jax.formats.registry import ENCODINGS
from tests.matrices import laid_out, random_matrix


@pytest.mark.parametrize("layout", ["rows", "panels"])
@pytest.mark.parametrize("name", ENCODINGS)
def test_dequantizing_agrees_with_the_gguf_package(name, layout):
    data, expected = random_matrix(np.random.default_rng(0), name, 21, 512)
    packing = Packing(name, layout, 21, 512)
    flat = laid_out(data, name, layout)
    assert len(flat) == packing.nbytes
    np.testing.assert_allclose(jax.jit(dequantize, static_argnums=1)(flat, packing), expected, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("name", ENCODINGS)
def test_group_sizes_are_ggufs(name):
    encoding = ENCODINGS[name]
    kind = gguf.GGMLQuantizationType(encoding.ggml_type)
    assert (kind.name.lower(), *gguf.GGML_QUANT_SIZES[kind]) == (name, encoding.group_weights, encoding.group_bytes)


@pytest.mark.parametrize(("name", "steps"), [("q8_0", 254), ("q4_0", 8)])
def test_quantized_weights_come_back_within_one_step(name, steps):
    weights = np.random.default_rng(0).normal(size=(5, 64)).astype(np.float32)
    restored = dequantize(quantize(weights, name).reshape(-1), Packing(name, "rows", 5, 64))
    assert 0 < np.abs(restored - weights).max() <= 1.1 * np.abs(weights).max() / steps
