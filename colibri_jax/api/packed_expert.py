"""One expert's packed weights in any memory space, and the pure function that applies them."""

from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from colibri_jax.errors import SettingsError
from colibri_jax.formats.packing import Packing
from colibri_jax.kernels.formulas import Formula
from colibri_jax.kernels.operands import Experts
from colibri_jax.kernels.ops import Ops
from colibri_jax.store.stored_block import StoredBlock


@dataclass(frozen=True)
class Arithmetic:
    """All that a trace depends on. It names no layer and no expert, so those packed alike share a compiled function."""

    ops: Ops
    packings: tuple[Packing, ...]  # Of gate, up and down.
    activation: Formula


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False, repr=False)
class PackedExpert:
    """A pytree, made by `Model.expert`. It needs nothing of the model, and outlives it.

    JAX takes no TensorStore as an argument, so flattening one that is on disk reads and verifies its block. A jitted
    function flattens its arguments at each call: that is when the read happens, and a failure is a `StoreError` there.
    A callback within the function would tie each compiled function to one block, and could not be exported.
    """

    _block: Array | StoredBlock
    _places: Int[Array, "1 4"]  # As in `Experts`, for a slab whose one slot is the block.
    _biases: tuple[Array, ...]
    _arithmetic: Arithmetic

    @property
    def packed(self) -> Any:
        """The block's bytes: a `jax.Array`, or a read-only `tensorstore.TensorStore`."""
        return self._block.array() if isinstance(self._block, StoredBlock) else self._block

    def __repr__(self) -> str:
        gate, *_ = packings = self._arithmetic.packings
        encodings = ", ".join(dict.fromkeys(packing.encoding for packing in packings))
        return f"PackedExpert({encodings}, width {gate.columns}, hidden {gate.rows})"

    def tree_flatten(self) -> tuple[tuple[Any, ...], Arithmetic]:
        block = self._block.read() if isinstance(self._block, StoredBlock) else self._block
        return (block, self._places, self._biases), self._arithmetic

    @classmethod
    def tree_unflatten(cls, arithmetic: Arithmetic, children: tuple[Any, ...]) -> Self:
        block, places, biases = children
        return cls(block, places, biases, arithmetic)


@jax.jit
def apply_expert(expert: PackedExpert, x: Float[Array, "*tokens width"]) -> Float[Array, "*tokens width"]:
    """What the expert makes of `x`, its input after the layer's norm, by the kernels of the model that it came from."""
    arithmetic = expert._arithmetic
    width = arithmetic.packings[0].columns
    if x.shape[-1:] != (width,) or not x.size or not jnp.issubdtype(x.dtype, jnp.floating):
        raise SettingsError(
            f"x is {x.dtype}{list(x.shape)}, and this expert takes floats of shape [..., {width}], one token or more."
        )
    # A GPU's kernels take device memory only. The move comes before any other use, even a reshape, which XLA might
    # otherwise run on the host. It costs nothing for an array that is there already.
    expert, x = jax.device_put((expert, x), jax.memory.Space.Device)
    tokens = x.reshape(-1, width).astype(np.float32)
    alone = Experts(expert.packed[None], expert._places, arithmetic.packings, expert._biases)
    chosen = jnp.zeros((len(tokens), 1), np.int32)
    outputs = jnp.zeros((len(tokens), 1, width), np.float32)
    return arithmetic.ops.experts(outputs, tokens, chosen, alone, arithmetic.activation).reshape(x.shape)
