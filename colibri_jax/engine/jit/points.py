"""The points within a layer that a user can tap, found in any family by the names of its matrices.

A layer's heads are what its mixer's output matrix takes, the attention's output is what that gives, and the router's
logits are what the matrix `router` gives. Recurrent mixers count as attention, in a layer that has no other.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from colibri_jax.kernels.operands import Biases, Matrix, vector_width
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.family import Params
from colibri_jax.store.outline import Outline

# In the order in which a layer reaches them.
Point = Literal[
    "heads", "attention_output", "router_logits", "before_experts", "expert_weights", "expert_outputs", "hidden"
]
MIXER_POINTS: tuple[Point, ...] = "heads", "attention_output"
TRACED_POINTS: tuple[Point, ...] = (*MIXER_POINTS, "router_logits")  # Those within `Family.before_experts`.
PICK_POINTS: tuple[Point, ...] = "expert_weights", "expert_outputs"  # Their second axis is a token's picks.

ROUTER = "router"


class MixerEnd(NamedTuple):
    """The names of the matrix that takes a mixer's heads, and of the one that gives its output."""

    first: str
    last: str


MIXER_ENDS = (
    MixerEnd("attn_output", "attn_output"),
    MixerEnd("attn_output_a", "attn_output_b"),
    MixerEnd("ssm_out", "ssm_out"),
)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Pauses:
    points: tuple[Point, ...]


def why_absent(outline: Outline, layer: int, point: Point) -> str | None:
    """None if the layer has this point."""
    if point in MIXER_POINTS:
        names = {part.name for block in outline.stages.dense[layer] for part in outline.blocks[block].parts}
        return None if _mixer_end(names) else "it has no attention, and no recurrent mixer"
    return None if point == "hidden" or outline.layers[layer].experts else "it has no routed experts"


class PausingOps:
    """`Ops` for one trace of one layer, which mark the chosen points as the ends of stages."""

    def __init__(self, ops: Ops, params: Params, pauses: Pauses, heads: int) -> None:
        """`heads` holds unless the mixer's own operation shows another number."""
        self._ops, self._params, self._points, self._heads = ops, params, pauses.points, heads
        end = _mixer_end(params)
        self._takes_heads = params[end.first] if end else None
        self._makers: dict[Point, str] = {"router_logits": ROUTER}
        if end:
            self._makers["attention_output"] = end.last

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def attend(
        self, queries: Array, keys: Any, values: Any, cache: tuple[Array, ...], *more: Any, **options: Any
    ) -> Any:
        self._heads = queries.shape[1] // vector_width(cache[0], axis=2)
        return self._ops.attend(queries, keys, values, cache, *more, **options)

    def recur(self, *operands: Any, **options: Any) -> tuple[Array, Array]:
        return self._with_heads_noted(*self._ops.recur(*operands, **options))

    def delta(self, *operands: Any, **options: Any) -> tuple[Array, Array]:
        return self._with_heads_noted(*self._ops.delta(*operands, **options))

    def linear(
        self, x: Array, matrices: Sequence[Matrix], count: Array, heads: int = 1, biases: Biases | None = None
    ) -> list[Array]:
        if "heads" in self._points and matrices[0] is self._takes_heads:
            x = checkpoint_name(x.reshape(len(x), self._heads, -1), "heads").reshape(x.shape)
        products = self._ops.linear(x, matrices, count, heads, biases)
        lasts = zip(matrices, biases or [None] * len(matrices), products, strict=True)
        return [self._made_by(matrix if bias is None else bias, product) for matrix, bias, product in lasts]

    def add_bias(self, x: Array, bias: Array) -> Array:
        return self._made_by(bias, self._ops.add_bias(x, bias))

    def _with_heads_noted(self, read: Array, state: Array) -> tuple[Array, Array]:
        self._heads = state.shape[1]
        return read, state

    def _made_by(self, weight: Matrix | Array, value: Array) -> Array:
        """A projection is complete after its bias, if it has one."""
        for point, name in self._makers.items():
            if point in self._points and weight is self._params.get(f"{name}_bias", self._params.get(name)):
                return checkpoint_name(value, point)
        return value


def _mixer_end(names: Collection[str]) -> MixerEnd | None:
    return next((end for end in MIXER_ENDS if end.first in names), None)
