"""Groups of signs, base-3 digits or 2-bit integers with one float16 scale, for models that were trained that way."""

import jax.numpy as jnp

from colibri_jax.formats.encoding import Encoding, Groups, Weights, bit_planes, read_as


def _around_zero(scale: Groups, integers: Groups) -> Weights:
    return read_as(scale, jnp.float16) * (integers.astype(jnp.float32) - 1)


def _q1_0(groups: Groups) -> Weights:
    return _around_zero(groups[..., :2], 2 * bit_planes(groups[..., 2:], 1, run=1))


def _q2_0(groups: Groups) -> Weights:
    return _around_zero(groups[..., :2], bit_planes(groups[..., 2:], 2, run=1))


def _ternary_digits(fractions: Groups, places: int) -> Groups:
    """Each byte is a fraction of 256. This gives the first base-3 digit of them all, then the second, and so on."""
    shifted = jnp.concatenate([fractions * jnp.uint8(3**place) for place in range(places)], axis=-1)
    return shifted.astype(jnp.uint16) * 3 >> 8


def _tq1_0(groups: Groups) -> Weights:
    stretches = (groups[..., :32], 5), (groups[..., 32:48], 5), (groups[..., 48:52], 4)
    digits = [_ternary_digits(fractions, places) for fractions, places in stretches]
    return _around_zero(groups[..., 52:], jnp.concatenate(digits, axis=-1))


def _tq2_0(groups: Groups) -> Weights:
    return _around_zero(groups[..., 64:], bit_planes(groups[..., :64], 2, run=32))


ENCODINGS = (
    Encoding("q2_0", 42, 64, ((1, 2), (4, 4)), _q2_0),
    Encoding("q1_0", 41, 128, ((1, 2), (4, 4)), _q1_0),
    Encoding("tq2_0", 35, 256, ((16, 4), (1, 2)), _tq2_0),
    Encoding("tq1_0", 34, 256, ((13, 4), (1, 2)), _tq1_0),
)
