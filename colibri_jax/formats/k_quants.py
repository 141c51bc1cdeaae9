"""Groups of 256 small integers whose runs of 16 or 32 have small integer scales of their own."""

import jax.numpy as jnp

from colibri_jax.formats.encoding import Encoding, Groups, Weights, bit_planes, read_as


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
    Encoding("q4_k", 12, 256, ((2, 2), (35, 4)), _q4_k),
    Encoding("q5_k", 13, 256, ((2, 2), (43, 4)), _q5_k),
    Encoding("q6_k", 14, 256, ((52, 4), (1, 2)), _q6_k),
)
