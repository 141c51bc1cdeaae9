"""Groups of 256 small integers whose runs of 16 or 32 have small integer scales of their own."""

import jax.numpy as jnp

from colibri_jax.formats.encoding import Encoding, Groups, Weights, bit_planes, read_as


def _q2_k(groups: Groups) -> Weights:
    factors = read_as(groups[..., 80:], jnp.float16)
    scale = jnp.repeat(factors[..., :1] * (groups[..., :16] & 15).astype(jnp.float32), 16, axis=-1)
    minimum = jnp.repeat(factors[..., 1:] * (groups[..., :16] >> 4).astype(jnp.float32), 16, axis=-1)
    return scale * bit_planes(groups[..., 16:80], 2, run=32).astype(jnp.float32) - minimum


def _q3_k(groups: Groups) -> Weights:
    values = bit_planes(groups[..., 32:96], 2, run=32) | bit_planes(groups[..., :32], 1, run=32) << 2
    steps = bit_planes(groups[..., 96:104], 4, run=8) | bit_planes(groups[..., 104:108], 2, run=4) << 4
    scales = read_as(groups[..., 108:], jnp.float16) * (steps.astype(jnp.float32) - 32)
    return jnp.repeat(scales, 16, axis=-1) * (values.astype(jnp.float32) - 4)


def _with_minimums(groups: Groups, values: Groups) -> Weights:
    """Q4_K and Q5_K: two float16 factors, then twelve bytes that hold eight 6-bit scales and eight 6-bit minimums."""
    factors = read_as(groups[..., :4], jnp.float16)
    first, second, rest = groups[..., 4:8], groups[..., 8:12], groups[..., 12:16]
    scales = jnp.concatenate([first & 63, rest & 15 | first >> 6 << 4], axis=-1).astype(jnp.float32)
    minimums = jnp.concatenate([second & 63, rest >> 4 | second >> 6 << 4], axis=-1).astype(jnp.float32)
    scale = jnp.repeat(factors[..., :1] * scales, 32, axis=-1)
    minimum = jnp.repeat(factors[..., 1:] * minimums, 32, axis=-1)
    return scale * values.astype(jnp.float32) - minimum


def _q4_k(groups: Groups) -> Weights:
    return _with_minimums(groups, bit_planes(groups[..., 16:], 4, run=32))


def _q5_k(groups: Groups) -> Weights:
    values = bit_planes(groups[..., 48:], 4, run=32) | bit_planes(groups[..., 16:48], 1, run=32) << 4
    return _with_minimums(groups, values)


def _q6_k(groups: Groups) -> Weights:
    values = bit_planes(groups[..., :128], 4, run=64) | bit_planes(groups[..., 128:192], 2, run=32) << 4
    scales = read_as(groups[..., 208:], jnp.float16) * read_as(groups[..., 192:208], jnp.int8)
    return jnp.repeat(scales, 16, axis=-1) * (values.astype(jnp.float32) - 32)


ENCODINGS = (
    Encoding("q2_k", 10, 256, ((20, 4), (2, 2)), _q2_k),
    Encoding("q3_k", 11, 256, ((27, 4), (1, 2)), _q3_k),
    Encoding("q4_k", 12, 256, ((2, 2), (35, 4)), _q4_k),
    Encoding("q5_k", 13, 256, ((2, 2), (43, 4)), _q5_k),
    Encoding("q6_k", 14, 256, ((52, 4), (1, 2)), _q6_k),
)
