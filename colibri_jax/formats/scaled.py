"""Groups of 32 small integers behind one float16 scale."""

import jax.numpy as jnp

from colibri_jax.formats.encoding import Encoding, Groups, Weights, bit_planes, read_as


def _scaled(groups: Groups, values: Weights) -> Weights:
    return read_as(groups[..., :2], jnp.float16) * values


def _q8_0(groups: Groups) -> Weights:
    return _scaled(groups, read_as(groups[..., 2:], jnp.int8))


def _q4_0(groups: Groups) -> Weights:
    return _scaled(groups, bit_planes(groups[..., 2:], 4, run=16).astype(jnp.float32) - 8)


def _q5_0(groups: Groups) -> Weights:
    values = bit_planes(groups[..., 6:], 4, run=16) | bit_planes(groups[..., 2:6], 1, run=1) << 4
    return _scaled(groups, values.astype(jnp.float32) - 16)


ENCODINGS = (
    Encoding("q8_0", 8, 32, ((1, 2), (8, 4)), _q8_0),
    Encoding("q4_0", 2, 32, ((1, 2), (4, 4)), _q4_0),
    Encoding("q5_0", 6, 32, ((1, 2), (5, 4)), _q5_0),
)
