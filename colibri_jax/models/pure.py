"""A model as pure functions of its parameters, for a user's own `jit`, `vmap` and `grad`."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from colibri_jax.errors import ModelError, PromptError, SettingsError
from colibri_jax.kernels.floats import FloatOps
from colibri_jax.kernels.operands import PAGE_TOKENS, Activations, Batch, Routing
from colibri_jax.kernels.reference import one_expert
from colibri_jax.models.config import Config
from colibri_jax.models.family import Routed
from colibri_jax.models.feed_forward import EXPERT_BIASES, PARTS
from colibri_jax.models.registry import FAMILIES
from colibri_jax.models.rope import rotation

_OPS = FloatOps()


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Params:
    """A pytree. `weights` has `output`, `output_norm`, `embedding` unless it is tied, and a list of `layers`.

    A matrix is `[outputs, inputs]`. A layer's `experts` are its `gate`, `up` and `down` matrices, stacked.
    """

    weights: dict[str, Any]
    model_type: str = field(metadata={"static": True})
    config: Config = field(metadata={"static": True})

    def __repr__(self) -> str:
        count = sum(np.size(leaf) for leaf in jax.tree.leaves(self.weights))
        return f"Params({self.model_type}, {self.config.layers} layers, {count:,} weights)"


def route(params: Params, layer: int, x: Activations) -> Routing:
    """Each token's experts and their weights, from the hidden states that the layer's attention left."""
    return _routed(params, layer, x).routing


def expert(params: Params, layer: int, index: Int[ArrayLike, ""], x: Float[Array, "*tokens width"]) -> Array:
    """What one expert makes of the same states. `index` may be traced, and then gives NaN if there is no such one."""
    normed, count = _routed(params, layer, x.reshape(-1, x.shape[-1])).x, params.config.experts
    if not isinstance(index, jax.core.Tracer) and not 0 <= int(jnp.asarray(index)) < count:
        raise SettingsError(f"There is no expert {index}: the experts are 0 to {count - 1}.")
    own = [_pick(stack, index) for stack in _stacks(params.config, params.weights["layers"][layer])]
    return one_expert(normed, own[:3], own[3:], params.config.clamp).reshape(x.shape)


def forward(params: Params, tokens: Int[ArrayLike, " tokens"]) -> Float[Array, "tokens vocabulary"]:
    """The logits after each token of one sequence. An id outside the vocabulary gives NaN."""
    config, weights, family, ids = params.config, params.weights, FAMILIES[params.model_type], jnp.asarray(tokens)
    if ids.ndim != 1 or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise PromptError(f"forward takes one sequence of token ids, not {ids.dtype}{ids.shape}. vmap it over several.")
    batch, table = _batch(config, len(ids)), weights.get("embedding", weights["output"])
    x = _pick(table, ids).astype(jnp.float32) * config.embedding_scale
    for index, layer in enumerate(weights["layers"]):
        state = family.state(config, index)
        shapes = [(batch.pages.size, *paged.shape) for paged in state.paged] + [(1, *s) for s in state.recurrent]
        blank = tuple(jnp.zeros(shape, jnp.float32) for shape in shapes)
        x, _, routed = family.layer(_OPS, config, state, layer, x, blank, batch)
        if routed:
            x += config.residual_scale * _mixture(config, layer, routed)
    (logits,) = _OPS.linear(_OPS.rms_norm(x, weights["output_norm"], config.norm_epsilon), [weights["output"]])
    return logits * config.logit_scale


def _stacks(config: Config, layer: dict[str, Any]) -> list[Array]:
    """Each with a row for every expert: their three matrices, and their biases if they have any."""
    biases = [layer[name].reshape(config.experts, -1) for name in EXPERT_BIASES if name in layer]
    return [*(layer["experts"][part] for part in PARTS), *biases]


def _mixture(config: Config, layer: dict[str, Any], routed: Routed) -> Array:
    """Shapes cannot depend on the routing, so every expert takes every token."""

    def add(total: Array, one: tuple[Array, list[Array]]) -> tuple[Array, None]:
        share = jnp.where(routed.routing.experts == one[0], routed.routing.weights, 0).sum(-1, keepdims=True)
        return total + share * one_expert(routed.x, one[1][:3], one[1][3:], config.clamp), None

    return jax.lax.scan(add, jnp.zeros_like(routed.x), (jnp.arange(config.experts), _stacks(config, layer)))[0]


def _routed(params: Params, layer: int, x: Activations) -> Routed:
    router, weights = FAMILIES[params.model_type].route, params.weights["layers"][layer]
    if router is None or "experts" not in weights:
        raise ModelError(f"Layer {layer} of this {params.model_type} model is dense: it has no router and no experts.")
    return router(_OPS, params.config, weights, x, _batch(params.config, len(x)))


def _pick(rows: ArrayLike, indices: ArrayLike) -> Array:
    return jnp.asarray(rows).at[indices].get(mode="fill", wrap_negative_indices=False)


def _batch(config: Config, tokens: int) -> Batch:
    positions, pages = np.arange(tokens, dtype=np.int32), np.arange(-(-tokens // PAGE_TOKENS), dtype=np.int32)
    arrays = (
        np.int32(tokens),
        np.zeros_like(positions),
        positions,
        pages[None],
        rotation(config.rope, positions, tokens),
    )
    return Batch(*map(jnp.asarray, arrays))
