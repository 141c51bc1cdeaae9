"""Groups of 32 small integers behind one float16 scale, and in some a float16 minimum."""

import jax.numpy as jnp

from colibri_jax.formats.encoding import Encoding, Groups, Weights, bit_planes, read_as


def _scaled(groups: Groups, values: Weights) -> Weights:
    return read_as(groups[..., :2], jnp.float16) * values


def _q8_0(groups: Groups) -> Weights:
    return _scaled(groups, read_as(groups[..., 2:], jnp.int8))


def _q4_0(groups: Groups) -> Weights:
    return _scaled(groups, bit_planes(groups[..., 2:], 4, run=16).astype(jnp.float32) - 8)


def _five_bits(data: Groups) -> Weights:
    return (bit_planes(data[..., 4:], 4, run=16) | bit_planes(data[..., :4], 1, run=1) << 4).astype(jnp.float32)


def _q5_0(groups: Groups) -> Weights:
    return _scaled(groups, _five_bits(groups[..., 2:]) - 16)


def _with_minimum(groups: Groups, values: Weights) -> Weights:
    return _scaled(groups, values) + read_as(groups[..., 2:4], jnp.float16)


def _q4_1(groups: Groups) -> Weights:
    return _with_minimum(groups, bit_planes(groups[..., 4:], 4, run=16).astype(jnp.float32))


def _q5_1(groups: Groups) -> Weights:
    return _with_minimum(groups, _five_bits(groups[..., 4:]))


ENCODINGS = (
    Encoding("q8_0", 8, 32, ((1, 2), (8, 4)), _q8_0),
    Encoding("q4_0", 2, 32, ((1, 2), (4, 4)), _q4_0),
    Encoding("q5_0", 6, 32, ((1, 2), (5, 4)), _q5_0),
    Encoding("q4_1", 3, 32, ((2, 2), (4, 4)), _q4_1),
    Encoding("q5_1", 7, 32, ((2, 2), (5, 4)), _q5_1),
)
