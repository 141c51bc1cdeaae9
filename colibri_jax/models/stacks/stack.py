"""What a stack gives the engine and the planner, and what the engine gives it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol, TypeVar

import numpy as np
from jax import Array
from numpy.typing import NDArray

from colibri_jax.errors import ModelError
from colibri_jax.kernels.backend import Workload
from colibri_jax.models.family import Family, LayerSpec, ModelConfig, Params
from colibri_jax.models.state import State

# The most rows in one call. It bounds a call's scratch and the wait for a cancellation, whatever the picture's size.
CHUNK_ROWS = 512

Floats = NDArray[np.float32]
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class StackConfig(ModelConfig):
    vocabulary: int = 0
    max_context: int = CHUNK_ROWS

    @property
    def is_encoder(self) -> bool:
        return True


class Runner(Protocol):
    """One stack's turn. Layers are counted from its own first."""

    def call(self, function: Callable[..., T], *arguments: Any, donates: bool = False) -> T:
        """`function(ops, config, *arguments)`, jitted and waited for. It `donates` its first argument, or none."""

    def zeros(self, *shape: int) -> Array: ...

    def layer(self, index: int, compute: Callable[[Params], T]) -> T:
        """The weights are valid until `compute` returns. Meanwhile the next layers are read."""

    def trunk(self, index: int) -> Params:
        """Those of a layer's weights that are always in memory."""

    def look_up(self, tokens: NDArray[np.int32]) -> Array:
        """Their rows of the embedding. Padding is -1."""


@dataclass(frozen=True, kw_only=True)
class Work:
    """What one turn of a stack takes."""

    call_floats: int  # The most that one call allocates,
    held_floats: int  # what stays where the kernels run from one call to the next,
    host_floats: int = 0  # and what NumPy holds besides.
    widest_input: int
    heads: int
    head_width: int
    keys: int  # That a row attends to, at most.
    products: int  # Multiply-adds with the weights,
    attention_products: int  # and of attention.
    passes: int = 1  # Over its layers.

    @property
    def workload(self) -> Workload:
        return Workload(
            width=self.head_width,
            layer_floats=-(-self.call_floats // CHUNK_ROWS),
            held_floats=self.held_floats,
            widest_input=self.widest_input,
            heads=self.heads,
            key_width=self.heads * self.head_width,
            attends_within=True,
            held_keys=self.keys,
        )


C = TypeVar("C", bound=StackConfig)


def _not_by_steps(*_: object) -> NoReturn:
    raise ModelError("This model takes or makes pictures, and has no layers that take a step of tokens.")


def _stateless(config: StackConfig) -> Sequence[LayerSpec]:
    return [LayerSpec(State())] * config.layers


def _between_turns(config: StackConfig) -> Workload:
    return Workload(width=1, layer_floats=0, widest_input=1)


@dataclass(frozen=True, kw_only=True)
class StackFamily(Family[C]):
    """Of a `Family` it has what import, planning and tiering need: a config and weights."""

    layers: Callable[[C], Sequence[LayerSpec]] = _stateless
    workload: Callable[[C], Workload] = _between_turns
    before_experts: Callable[..., NoReturn] = _not_by_steps
    head: Callable[..., NoReturn] = _not_by_steps
