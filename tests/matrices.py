"""Random encoded matrices, with their values from the `gguf` package's dequantizer."""

import gguf
import jax.numpy as jnp
import numpy as np

from colibri_jax.formats.packing import Packing, to_panels
from colibri_jax.formats.registry import ENCODINGS
from colibri_jax.kernels.operands import Rows


def random_matrix(rng, name, rows, columns):
    """The encoded rows and their values. Integer groups are random bytes, so that every bit pattern turns up."""
    encoding = ENCODINGS[name]
    kind = gguf.GGMLQuantizationType(encoding.ggml_type)
    if encoding.group_weights == 1:
        data = gguf.quantize(rng.normal(size=(rows, columns)).astype(np.float32) / columns**0.5, kind).view(np.uint8)
        return data, gguf.dequantize(data, kind)
    groups = rng.integers(0, 256, (rows, columns // encoding.group_weights, encoding.group_bytes), np.uint8)
    size = {"q8_0": 70, "q4_0": 5, "q5_0": 9, "q4_k": 300, "q5_k": 600, "q6_k": 1400}[name] * columns**0.5
    start = 0
    for count, unit in encoding.fields:
        if unit == 2:
            factors = (rng.normal(size=(*groups.shape[:2], count)) / size).astype(np.float16)
            groups[..., start : start + 2 * count] = factors.view(np.uint8)
        start += count * unit
    data = groups.reshape(rows, -1)
    return data, gguf.dequantize(data, kind)


def laid_out(data, name, layout):
    return to_panels(data, ENCODINGS[name]) if layout == "panels" else data.reshape(-1)


def as_rows(data, name, columns, layout="panels", offset=6):
    """The matrix at an odd offset of the second slot of a slab that is otherwise full of NaN patterns."""
    flat = laid_out(data, name, layout)
    slab = np.full((2, offset + len(flat)), 255, np.uint8)
    slab[1, offset:] = flat
    return Rows(jnp.asarray(slab), jnp.array([1, offset], jnp.int32), Packing(name, layout, len(data), columns))


def exact_activations(rng, tokens, columns):
    """Values that 8-bit quantization in runs of 32 keeps exactly, so that products can be compared tightly."""
    runs = -(-columns // 32)
    values = rng.integers(-127, 128, (tokens, runs, 32))
    values[..., 0] = rng.choice([-127, 127], (tokens, runs))
    scaled = values * 2.0 ** rng.integers(-8, -5, (tokens, runs, 1))
    return scaled.reshape(tokens, -1)[:, :columns].astype(np.float32)
