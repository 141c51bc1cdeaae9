"""Floating-point weights: groups of one, or 128 bytes of float8 behind one float32 scale."""

from functools import partial

import jax.numpy as jnp

from colibri_jax.formats.encoding import FIRST_OWN_TYPE, Encoding, Groups, Weights, read_as


def _fp8(groups: Groups) -> Weights:
    return read_as(groups[..., :4], jnp.float32) * read_as(groups[..., 4:], jnp.float8_e4m3fn)


ENCODINGS = (
    Encoding("f32", 0, 1, ((1, 4),), partial(read_as, dtype=jnp.float32)),
    Encoding("f16", 1, 1, ((1, 2),), partial(read_as, dtype=jnp.float16)),
    Encoding("bf16", 30, 1, ((1, 2),), partial(read_as, dtype=jnp.bfloat16)),
    Encoding("f8_e4m3", 43, 1, ((1, 1),), partial(read_as, dtype=jnp.float8_e4m3fn)),
    Encoding("fp8", FIRST_OWN_TYPE, 128, ((1, 4), (64, 2)), _fp8),
)
