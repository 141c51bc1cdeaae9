"""Change a router's picks: without the experts that a user has masked, or towards those that are in memory."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from colibri_jax.kernels.operands import PLAIN_ROUTER, Router, Routing
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.family import Params

# Among a layer's params.
MASK = "expert_mask"  # The experts that a user has taken out.
PREFERENCE = "cache_preference"

MOST_PREFERRING_TOKENS = 16  # A longer step uses nearly every expert, whatever its routers prefer.


class Preference(NamedTuple):
    is_at_hand: Any  # For each expert.
    handicap: Any  # Of the others: the `prefer_cached` setting.


def steered(ops: Ops, params: Params) -> Any:
    """The `Ops` for a layer with these params."""
    return _Steering(ops, params.get(MASK), params.get(PREFERENCE)) if MASK in params or PREFERENCE in params else ops


@dataclass(frozen=True)
class _Steering:
    ops: Ops
    mask: Array | None
    preference: Preference | None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.ops, name)

    def route(
        self, scores: Array, top_k: int, count: Array, router: Router = PLAIN_ROUTER, bias: Array | None = None
    ) -> Routing:
        lowest, handicaps = jnp.finfo(scores.dtype).min, None
        if self.mask is not None and bias is not None:
            bias = jnp.where(self.mask, lowest / 4, bias)  # A group's two best are added, and must not overflow.
        elif self.mask is not None:
            scores = jnp.where(self.mask[None], lowest, scores)
        if self.preference and len(scores) <= MOST_PREFERRING_TOKENS:
            handicaps = jnp.where(self.preference.is_at_hand, 0, self.preference.handicap)
        return self.ops.route(scores, top_k, count, router, bias, handicaps)
