"""K-quant groups, as the `gguf` package decodes them."""

import gguf
import numpy as np
import pytest

from colibri_jax.formats.quantize import quantize

pytestmark = pytest.mark.filterwarnings("error")

# The relative error of llama.cpp's quantizer on normal weights.
THEIR_ERRORS = {"q4_k": 0.0713, "q5_k": 0.0361, "q6_k": 0.0177}
NORMAL = np.random.default_rng(0).standard_normal((300, 512), np.float32)


def restored(weights, name):
    return gguf.dequantize(quantize(weights.astype(np.float32), name), gguf.GGMLQuantizationType[name.upper()])


def error(weights, name):
    return np.linalg.norm(restored(weights, name) - weights) / np.linalg.norm(weights)


@pytest.mark.parametrize("size", [1e-3, 0.02, 50])
@pytest.mark.parametrize("name", THEIR_ERRORS)
def test_normal_weights_come_back_as_near_as_llama_cpps(name, size):
    assert error(size * NORMAL, name) < 1.02 * THEIR_ERRORS[name]


@pytest.mark.parametrize(
    "weights",
    [
        np.abs(NORMAL) + 1,
        -np.abs(NORMAL) - 1,
        np.full((2, 256), 0.3),
        np.full((2, 256), -0.3),
        np.eye(256),
        -np.eye(256),
        NORMAL**3,
        NORMAL * (np.arange(512) % 64 < 32),
    ],
    ids=["positive", "negative", "constant", "negative constant", "spike", "negative spike", "tails", "empty runs"],
)
@pytest.mark.parametrize("name", THEIR_ERRORS)
def test_lopsided_weights_come_back_too(name, weights):
    assert error(weights, name) < 1.5 * THEIR_ERRORS[name]


@pytest.mark.parametrize("name", THEIR_ERRORS)
def test_zeros_stay_and_vanishing_weights_stay_small(name):
    assert not restored(np.zeros((1, 256)), name).any()
    for size in (1e-9, 1e-30, 1e-40):
        assert np.abs(restored(size * NORMAL[:4], name)).max() < 1e-7


@pytest.mark.parametrize("name", THEIR_ERRORS)
def test_a_rows_bytes_do_not_depend_on_its_company(name):
    alone = [quantize(NORMAL[row : row + 1, :256], name)[0] for row in (0, 255, 256, 299)]
    np.testing.assert_array_equal(alone, quantize(NORMAL[:, :256], name)[[0, 255, 256, 299]])
