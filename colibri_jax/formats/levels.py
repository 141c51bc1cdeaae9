"""Groups of 4-bit codes, each of which picks one of sixteen unevenly spaced levels."""

from functools import partial

import jax
import jax.numpy as jnp

from colibri_jax.formats.codebooks import levels
from colibri_jax.formats.encoding import Encoding, Groups, Weights, bit_planes, read_as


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


ENCODINGS = (
    Encoding("iq4_nl", 20, 32, ((1, 2), (4, 4)), _iq4_nl, partial(levels, "iq4_nl")),
    Encoding("iq4_xs", 23, 256, ((2, 2), (33, 4)), _iq4_xs, partial(levels, "iq4_nl")),
    Encoding("mxfp4", 39, 32, ((1, 1), (4, 4)), _mxfp4, partial(levels, "mxfp4")),
)
