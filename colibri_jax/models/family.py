"""What a model family gives the engine. Import, planning, tiering and batching need nothing else."""

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, Generic, NamedTuple, Self, TypeVar

import jax
import numpy as np
from jaxtyping import Array, Float, Int
from numpy.typing import NDArray

from colibri_jax.errors import ModelError
from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.formulas import SWIGLU, Formula
from colibri_jax.kernels.operands import Activations, Batch, Count, Matrix, Routing
from colibri_jax.kernels.ops import ExpertOutputs, Ops
from colibri_jax.models.header import Fields, GgufHeader
from colibri_jax.models.rope import LaggingRope, Rope
from colibri_jax.models.state import State
from colibri_jax.models.weights import Weight

MAX_LAYERS = 1024
MAX_EXPERTS = 4096
MAX_ALL_EXPERTS = 1 << 17  # Planning takes time and memory for each.

EXPERT_PARTS = ("gate", "up", "down")  # The names of an expert's matrices. It may lack the first.
EXPERT_BIASES = tuple(f"expert_{part}_bias" for part in EXPERT_PARTS)  # Trunk arrays of a layer, if they have biases.

PREDICTOR_SUFFIX = "_mtp"  # Of the `model_type` of a model's multi-token-prediction (MTP) layer, a family of its own.
GIVEN_HIDDEN = "given_hidden"

# A layer's weights by name: an array for a vector, a `Matrix` for a matrix.
Params = Mapping[str, Any]
StateArrays = tuple[Array, ...]
# What passes from layer to layer: any pytree whose arrays have the step's tokens as their first axis.
Carry = Any
TokenIds = Int[Array, " tokens"]  # Padding is -1.
PICTURE_ROW = -2  # In place of an id, it tells `Family.embed` that the row is a picture's vector.
# `[tokens, ngram_tokens]`: a token's id, that of the token before it, and so on. Before a sequence's start it is -1.
Ngrams = NDArray[np.int64]
# What an MTP layer takes of a last carry, given the config and the trunk arrays that belong to no layer.
LastHidden = Callable[[Ops, Any, Params, Carry], Activations]


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The part of a config that the engine reads. Each family adds its own fields in a subclass.

    A store keeps a config as JSON, so a field that is added later needs a default.
    """

    vocabulary: int
    width: int  # Of a row of the embedding.
    layers: int
    max_context: int
    experts: int = 0  # In each layer that has any.
    top_k: int = 0
    rope: Rope = Rope(())  # The engine turns each token's position into `Batch.rotation` with it.
    tied_embedding: bool = False
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    spare_layers: int = 0  # After the last, which a source has to predict further tokens.
    is_multimodal: bool = False

    @property
    def is_encoder(self) -> bool:
        """Whether it takes whole texts and gives no logits. See `encoders/`."""
        return False

    @property
    def usual_context(self) -> int:
        """The most that it is given unasked."""
        return self.max_context

    @property
    def expert_width(self) -> int:
        """Of what an expert takes and gives."""
        return self.width

    @property
    def ngram_tokens(self) -> int:
        """How many ids `Family.pick_rows` gets for each token."""
        return 1

    @property
    def other_ropes(self) -> tuple[LaggingRope, ...]:
        """What makes `Batch.other_rotations`."""
        return ()

    @property
    def needs_tokenizer(self) -> bool:
        """Whether an import must first call `with_classes`."""
        return False

    def with_classes(self, classes: tuple[int, ...]) -> Self:
        """With each token's class. Tokens that differ only in case, accents or spacing share one."""
        return self

    def __post_init__(self) -> None:
        if self.top_k > self.experts:
            raise ModelError(f"The model picks {self.top_k} experts for each token but has only {self.experts}.")
        if self.layers * self.experts > MAX_ALL_EXPERTS:
            raise ModelError(
                f"The model has {self.layers} layers of {self.experts} experts; the limit is {MAX_ALL_EXPERTS} in all."
            )


@jax.tree_util.register_static
@dataclass(frozen=True)
class ExpertSpec:
    """How a layer's routed experts are picked and computed."""

    activation: Formula = SWIGLU  # Of gate and up, or of up alone if they have no gate.
    is_scored: bool = True  # Whether `Ops.route` picks them. Only then can a user mask one out.
    # The dense matrices that `finish_layer` reads. Their blocks are leased again, so list them last among the weights.
    late_matrices: tuple[str, ...] = ()


@jax.tree_util.register_static
@dataclass(frozen=True)
class LayerSpec:
    """What kind of layer this is. Those with equal specs and weights of equal shapes share a compiled function."""

    state: State
    experts: ExpertSpec | None = None
    kind: Hashable = None  # Whatever else the family tells its layers apart by. Its `repr` keys compiled functions.
    lender: int | None = None  # An earlier layer, whose state arrays this one gets after its own, and gives back.

    def state_in(self, states: Sequence[StateArrays], layer: int) -> StateArrays:
        return states[layer] if self.lender is None else (*states[layer], *states[self.lender])

    def put_state(self, states: list[StateArrays], layer: int, arrays: StateArrays) -> None:
        own_count = len(states[layer])
        states[layer] = tuple(arrays[:own_count])
        if self.lender is not None:
            states[self.lender] = tuple(arrays[own_count:])


def ngrams_of(earlier: Sequence[int], tokens: Sequence[int], length: int) -> Ngrams:
    """For `tokens`, which follow `earlier` in one sequence."""
    before = earlier[max(len(earlier) - length + 1, 0) :]
    ids = np.array([*[-1] * (length - 1 - len(before)), *before, *tokens], np.int64)
    return ids[np.arange(len(tokens))[:, None] + np.arange(length)[::-1]]


class Routed(NamedTuple):
    """The work that a layer leaves to its routed experts."""

    x: Activations
    routing: Routing


class LayerOutput(NamedTuple):
    """Without `routed`, the layer is complete."""

    carry: Carry
    state: StateArrays
    routed: Routed | None = None


class LayerEnd(NamedTuple):
    """All that `Family.finish_layer` gets of a layer whose experts are done."""

    spec: LayerSpec
    params: Params  # Its trunk arrays, and its late matrices.
    carry: Carry
    state: StateArrays
    routed: Routed
    outputs: ExpertOutputs


def _whole_carry(carry: Carry) -> Activations:
    return carry


def _hidden_as_carry(carry: Carry, hidden: Activations) -> Carry:
    return hidden


C = TypeVar("C", bound=ModelConfig)


@dataclass(frozen=True, kw_only=True)
class Family(Generic[C]):
    """A pass is `embed`; for each layer `before_experts`, the experts and `after_experts`; and then `head`.

    Those are traced by JAX. Between `Ops`, they may only move values and compute with integers, since XLA rounds its
    own arithmetic differently from one shape to the next. `Ops.map` and `Ops.sum` take any formula.
    """

    model_type: str  # As in config.json.
    gguf_architecture: str
    other_model_types: tuple[str, ...] = ()  # Such as that of a multimodal model around it.
    other_gguf_architectures: tuple[str, ...] = ()
    config_class: type[C]
    config_from_hf: Callable[[Fields], C]
    config_from_gguf: Callable[[GgufHeader], C]

    weights: Callable[[C], Iterator[Weight]]
    spare_tensors: str | None = None  # An expression for the whole names of further tensors that no layer needs.
    layers: Callable[[C], Sequence[LayerSpec]]
    workload: Callable[[C], Workload]

    # By table, the `[tokens, picks]` rows that the tokens need. It runs on the host. `embed` finds them among its
    # params, as float32 `[tokens, picks, columns]`; `Workload.layer_floats` must be no less than a token's values.
    pick_rows: Callable[[C, Ngrams], Mapping[str, NDArray[np.int64]]] | None = None
    # Only an MTP layer has this: the width of the hidden states that `embed` finds among its params, as GIVEN_HIDDEN.
    # Such a family hands its own on, and a pass that gives no logits only fills the state of its one layer.
    given_width: Callable[[C], int] | None = None
    # From the tokens' rows of the embedding to the first carry. None if the rows are the carry, which saves a call.
    embed: Callable[[Ops, C, Params, Activations, TokenIds], Carry] | None = None
    before_experts: Callable[[Ops, C, LayerSpec, Params, Carry, StateArrays, Batch], LayerOutput]
    # A family with experts has one of these two. The second is for a layer that still needs weights or state.
    after_experts: Callable[[Ops, C, Carry, Routed, ExpertOutputs], Carry] | None = None
    finish_layer: Callable[[Ops, C, LayerEnd, Batch], tuple[Carry, StateArrays]] | None = None
    # From the last carry to the one that `head` takes. It runs once, and `head` for each block of the output matrix.
    before_head: Callable[[Ops, C, Params, Carry, Count], Carry] | None = None
    # The logits for some rows of the output matrix. These two and `embed` get the trunk arrays that belong to no layer.
    head: Callable[[Ops, C, Params, Carry, Matrix, Count], Float[Array, "tokens rows"]]
    # A layer's router alone, from trunk arrays only. The engine applies it one layer early, to know what to prefetch.
    route: Callable[[Ops, C, Params, Carry, Batch], Routed] | None = None

    # The `[tokens, width]` hidden states that users' taps see in a carry, and the carry with others in their place.
    hidden: Callable[[Carry], Activations] = _whole_carry
    with_hidden: Callable[[Carry, Activations], Carry] = _hidden_as_carry

    def finish(self, ops: Ops, config: C, end: LayerEnd, batch: Batch) -> tuple[Carry, StateArrays]:
        if self.finish_layer:
            return self.finish_layer(ops, config, end, batch)
        assert self.after_experts
        return self.after_experts(ops, config, end.carry, end.routed, end.outputs), end.state

    def source_files(self) -> list[Path]:
        """The files whose change makes its compiled functions stale: the shared parts, and those that define it."""
        files = set(Path(__file__).parent.rglob("*.py"))
        for field in fields(self):
            function = getattr(self, field.name)
            while isinstance(function, partial):
                function = function.func
            if inspect.isfunction(function):
                files.add(Path(function.__code__.co_filename))
        return sorted(files)
