"""The operations over weights that are ordinary arrays, through which JAX can differentiate."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from colibri_jax.kernels.reference import EXACT, JaxOps


@dataclass(frozen=True)
class FloatOps(JaxOps):
    """A matrix is an array of `[outputs, inputs]`."""

    def linear(self, x: Array, matrices: Sequence[Any], count: Array | None = None) -> list[Array]:
        return [jnp.einsum("...i,oi->...o", x, matrix.astype(x.dtype), precision=EXACT) for matrix in matrices]
