"""The operations that a user's own mixer may call, by their released names."""

import jax.numpy as jnp
import numpy as np
import pytest

from colibri_jax.kernels.cpu.ops import CpuOps
from colibri_jax.kernels.operands import Batch
from colibri_jax.kernels.reference import JaxOps


@pytest.mark.parametrize("ops", [CpuOps("portable", 1), JaxOps()], ids=["cpu", "jax"])
def test_select_picks_the_positions_that_attend_latent_sees(ops):
    batch = Batch(jnp.int32(4), jnp.zeros(4, jnp.int32), jnp.arange(4), jnp.zeros((1, 1), jnp.int32), None)
    ones, empty = np.ones((4, 1), np.float32), jnp.zeros((1, 64, 1), np.float32)
    vectors = np.float32([[3], [1], [4], [2]])
    chosen, _ = ops.select(ones, vectors, ones, empty, batch, 2)
    assert chosen.tolist() == [[0, -1], [0, 1], [0, 2], [0, 2]]
    means, cache = ops.attend_latent(0 * ones, vectors, empty, batch, 1.0, 1, chosen)
    np.testing.assert_allclose(means.ravel(), [3, 2, 3.5, 3.5], rtol=1e-6)
    np.testing.assert_array_equal(cache[0, :4], vectors)
