import subprocess
import sys

import gguf
import jax
import numpy as np
import pytest

from colibri_jax.errors import MachineError
from colibri_jax.formats import codebooks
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
    np.testing.assert_array_equal(jax.jit(dequantize, static_argnums=1)(flat, packing), expected)


def test_gguf_has_no_type_with_the_number_of_one_of_ours():
    own = {name: encoding.ggml_type for name, encoding in ENCODINGS.items() if not encoding.in_gguf}
    assert list(own) == ["fp8", "nvfp4_64", "nvfp4_256"]
    assert min(own.values()) > max(gguf.GGMLQuantizationType)


def test_the_gguf_package_is_imported_only_for_a_codebook():
    code = (
        "import sys; import colibri_jax.kernels.cpu.ops as ops; assert 'gguf' not in sys.modules\n"
        "ops.packing_words([ops.Packing('q2_k', 'rows', 1, 256)]); assert 'gguf' not in sys.modules\n"
        "ops.packing_words([ops.Packing('iq2_s', 'rows', 1, 256)]); assert 'gguf' in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_gguf_package_without_the_codebook_is_named(monkeypatch):
    monkeypatch.delattr(gguf.quants, "MXFP4")
    with pytest.raises(MachineError, match="no codebook for mxfp4"):
        codebooks.levels.__wrapped__("mxfp4")


@pytest.mark.parametrize("name", [name for name in ENCODINGS if name.upper() in gguf.GGMLQuantizationType.__members__])
def test_group_sizes_are_ggufs(name):
    encoding = ENCODINGS[name]
    kind = gguf.GGMLQuantizationType(encoding.ggml_type)
    assert (kind.name.lower(), *gguf.GGML_QUANT_SIZES[kind]) == (name, encoding.group_weights, encoding.group_bytes)


@pytest.mark.parametrize(("name", "steps"), [("q8_0", 254), ("q4_0", 8)])
def test_quantized_weights_come_back_within_one_step(name, steps):
    weights = np.random.default_rng(0).normal(size=(5, 64)).astype(np.float32)
    restored = dequantize(quantize(weights, name).reshape(-1), Packing(name, "rows", 5, 64))
    assert 0 < np.abs(restored - weights).max() <= 1.1 * np.abs(weights).max() / steps
