"""The operations over weights that are ordinary arrays, through which JAX can differentiate."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from colibri_jax.kernels.operands import Biases
from colibri_jax.kernels.reference import JaxOps, product_by_head
from colibri_jax.kernels.reference_states import EXACT


@dataclass(frozen=True)
class FloatOps(JaxOps):
    """A matrix is an array of `[outputs, inputs]`."""

    def linear(
        self,
        x: Array,
        matrices: Sequence[Any],
        count: Array | None = None,
        heads: int = 1,
        biases: Biases | None = None,
    ) -> list[Array]:
        if heads > 1:
            return self._biased([product_by_head(x, matrix.astype(x.dtype), heads) for matrix in matrices], biases)
        products = [jnp.einsum("...i,oi->...o", x, matrix.astype(x.dtype), precision=EXACT) for matrix in matrices]
        return self._biased(products, biases)
