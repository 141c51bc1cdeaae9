"""Random encoded matrices, with their values from the `gguf` package's dequantizer where it has one."""

import gguf
import jax.numpy as jnp
import numpy as np

from colibri_jax.formats.packing import Packing, to_panels
from colibri_jax.formats.registry import ENCODINGS
from colibri_jax.kernels.operands import Rows


def _float8(data):
    return data.view(jnp.float8_e4m3fn).astype(np.float32)


def _packed_integers(groups, bits):
    """A float16, and then integers from the lowest bit of each byte on."""
    fields = np.unpackbits(groups[:, 2:], axis=1, bitorder="little").reshape(len(groups), -1, bits)
    return groups[:, :2].view("<f2").astype(np.float32), (fields @ 2 ** np.arange(bits)).astype(np.float32)


def _q1_0(groups):
    scales, signs = _packed_integers(groups, 1)
    return np.where(signs, scales, -scales)


def _q2_0(groups):
    scales, integers = _packed_integers(groups, 2)
    return scales * (integers - 1)


def _scaled_nvfp4(groups):
    """The factor multiplies the scales first. Those, and the levels, are the weights of blocks with the others at 1."""
    scales, levels = (groups[:, 4:].reshape(-1, 36).copy() for _ in range(2))
    scales[:, 4:], levels[:, :4] = 0x22, 0x38
    scales, levels = (values_of(blocks, "nvfp4").reshape(len(groups), -1) for blocks in (scales, levels))
    return groups[:, :4].view("<f4") * scales * levels


# For `[groups, bytes]` of the encodings that the `gguf` package lacks.
DEQUANTIZERS = {
    "f8_e4m3": _float8,
    "fp8": lambda groups: groups[:, :4].view("<f4") * _float8(groups[:, 4:]),
    "q1_0": _q1_0,
    "q2_0": _q2_0,
    "nvfp4_64": _scaled_nvfp4,
    "nvfp4_256": _scaled_nvfp4,
}


def values_of(data, name):
    """Encoded rows as float32, with none of the package's own code."""
    if name in DEQUANTIZERS:
        return DEQUANTIZERS[name](data.reshape(-1, ENCODINGS[name].group_bytes)).reshape(len(data), -1)
    return gguf.dequantize(data, gguf.GGMLQuantizationType[name.upper()])


def random_matrix(rng, name, rows, columns):
    """The encoded rows and their values. Groups are random bytes, so that every bit pattern turns up."""
    encoding = ENCODINGS[name]
    if encoding.group_weights == 1 and name not in DEQUANTIZERS:
        kind = gguf.GGMLQuantizationType(encoding.ggml_type)
        data = gguf.quantize(rng.normal(size=(rows, columns)).astype(np.float32) / columns**0.5, kind).view(np.uint8)
        return data, values_of(data, name)
    count, kept = rows * columns // encoding.group_weights, np.zeros((0, encoding.group_bytes), np.uint8)
    while len(kept) < count:  # Keep those whose scales happen to give a product of the usual size.
        groups = rng.integers(0, 256, (1024, encoding.group_bytes), np.uint8)
        if name == "nvfp4":  # Four random scales are hardly ever all small. nvfp4_64 takes any.
            groups[:, :4] &= 0x8F
        with np.errstate(all="ignore"):
            sizes = np.abs(values_of(groups.reshape(1, -1), name)).reshape(1024, -1).max(axis=1) * columns**0.5
        kept = np.concatenate([kept, groups[(sizes > 0.1) & (sizes < 3)]])
    data = kept[:count].reshape(rows, -1)
    return data, values_of(data, name)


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
