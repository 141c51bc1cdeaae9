"""Plain floating-point weights: groups of one."""

from functools import partial

import jax.numpy as jnp

from colibri_jax.formats.encoding import Encoding, read_as

ENCODINGS = (
    Encoding("f32", 0, 1, ((1, 4),), partial(read_as, dtype=jnp.float32)),
    Encoding("f16", 1, 1, ((1, 2),), partial(read_as, dtype=jnp.float16)),
    Encoding("bf16", 30, 1, ((1, 2),), partial(read_as, dtype=jnp.bfloat16)),
)
