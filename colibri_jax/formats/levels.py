"""Groups of 4-bit codes, each of which picks one of sixteen unevenly spaced levels."""

from functools import partial

import jax
import jax.numpy as jnp

from colibri_jax.formats.codebooks import levels
from colibri_jax.formats.encoding import FIRST_OWN_TYPE, Encoding, Groups, Weights, bit_planes, read_as

NVFP4_BYTES = 36  # Of 64 weights: four float8 scales, and eight bytes of codes for each.


def _values(name: str, data: Groups) -> Weights:
    return levels(name).values(bit_planes(data, 4, run=16))


def _iq4_nl(groups: Groups) -> Weights:
    return read_as(groups[..., :2], jnp.float16) * _values("iq4_nl", groups[..., 2:])


def _iq4_xs(groups: Groups) -> Weights:
    steps = bit_planes(groups[..., 4:8], 4, run=1) | bit_planes(groups[..., 2:4], 2, run=1) << 4
    scales = read_as(groups[..., :2], jnp.float16) * (steps.astype(jnp.float32) - 32)
    return jnp.repeat(scales, 32, axis=-1) * _values("iq4_nl", groups[..., 8:])


def _mxfp4(groups: Groups) -> Weights:
    """The first byte is the exponent of a float32. The levels are doubled, to be whole numbers."""
    scale = jax.lax.bitcast_convert_type(groups[..., :1].astype(jnp.uint32) << 23, jnp.float32)
    return scale * (_values("mxfp4", groups[..., 1:]) / 2)


def _nvfp4(groups: Groups, factor: Weights | float = 1.0) -> Weights:
    """As in ggml, a scale's sign is ignored, and the byte 127 is zero."""
    blocks = groups.reshape(*groups.shape[:-1], -1, NVFP4_BYTES)
    scale_bytes, codes = (part.reshape(*groups.shape[:-1], -1) for part in (blocks[..., :4], blocks[..., 4:]))
    # Read as a float16 whose exponent lacks its top bit, e4m3 is 256 times too small. The levels are doubled.
    bits = jnp.where(scale_bytes == 127, 0, scale_bytes & 127).astype(jnp.uint16) << 7
    scales = factor * (jax.lax.bitcast_convert_type(bits, jnp.float16).astype(jnp.float32) * 128)
    return jnp.repeat(scales, 16, axis=-1) * levels("mxfp4").values(bit_planes(codes, 4, run=8))


def _scaled_nvfp4(groups: Groups) -> Weights:
    return _nvfp4(groups[..., 4:], read_as(groups[..., :4], jnp.float32))


ENCODINGS = (
    Encoding("iq4_nl", 20, 32, ((1, 2), (4, 4)), _iq4_nl, partial(levels, "iq4_nl")),
    Encoding("iq4_xs", 23, 256, ((2, 2), (33, 4)), _iq4_xs, partial(levels, "iq4_nl")),
    Encoding("mxfp4", 39, 32, ((1, 1), (4, 4)), _mxfp4, partial(levels, "mxfp4")),
    Encoding("nvfp4", 40, 64, ((9, 4),), _nvfp4, partial(levels, "mxfp4")),
    Encoding("nvfp4_64", FIRST_OWN_TYPE + 1, 64, ((10, 4),), _scaled_nvfp4, partial(levels, "mxfp4")),
    Encoding("nvfp4_256", FIRST_OWN_TYPE + 2, 256, ((37, 4),), _scaled_nvfp4, partial(levels, "mxfp4")),
)
