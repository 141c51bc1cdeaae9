"""What a model family provides."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxtyping import Array

from colibri_jax.kernels.operands import Activations, Batch, Routing
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.config import Config
from colibri_jax.models.header import Fields, GgufHeader
from colibri_jax.models.state import State
from colibri_jax.models.weights import Weight

# A layer's weights by name: an array for a vector, a `Matrix` for a matrix.
Params = Mapping[str, Any]
StateArrays = tuple[Array, ...]


class Routed(NamedTuple):
    """The work that a layer leaves to its routed experts."""

    x: Activations
    routing: Routing


class LayerOutput(NamedTuple):
    """A dense layer is complete in `x`. A routed one has added all but its routed experts, shared ones included."""

    x: Activations
    state: StateArrays
    routed: Routed | None = None


@dataclass(frozen=True)
class Family:
    model_type: str  # As in config.json.
    gguf_architecture: str
    config_from_hf: Callable[[Fields], Config]
    config_from_gguf: Callable[[GgufHeader], Config]
    weights: Callable[[Config], Iterator[Weight]]
    state: Callable[[Config, int], State]
    layer: Callable[[Ops, Config, State, Params, Activations, StateArrays, Batch], LayerOutput]
    # Uses trunk weights only, so that the engine can apply it one layer early to guess what to read.
    route: Callable[[Ops, Config, Params, Activations, Batch], Routed] | None = None
