"""A model as pure functions of its parameters, for a user's own `jit`, `vmap` and `grad`."""

from dataclasses import dataclass, field, replace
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
from colibri_jax.models.decoder import DECODER, DecoderConfig
from colibri_jax.models.family import (
    EXPERT_BIASES,
    EXPERT_PARTS,
    Carry,
    ExpertSpec,
    Family,
    LayerEnd,
    ModelConfig,
    Routed,
    StateArrays,
    ngrams_of,
)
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
    config: Config | ModelConfig = field(metadata={"static": True})

    def __repr__(self) -> str:
        count = sum(np.size(leaf) for leaf in jax.tree.leaves(self.weights))
        return f"Params({self.model_type}, {self.config.layers} layers, {count:,} weights)"


def route(params: Params, layer: int, x: Activations) -> Routing:
    """Each token's experts and their weights, from the hidden states that the layer's attention left."""
    return _routed(params, layer, x).routing


def expert(params: Params, layer: int, index: Int[ArrayLike, ""], x: Float[Array, "*tokens width"]) -> Array:
    """What one expert makes of the same states. `index` may be traced, and then gives NaN if there is no such one."""
    family, config = _model(params)
    normed = _routed(params, layer, x.reshape(-1, x.shape[-1])).x
    if config.expert_width != config.width:
        raise ModelError(f"A {params.model_type} model's experts take a projection, and not a layer's hidden states.")
    if not isinstance(index, jax.core.Tracer) and not 0 <= int(jnp.asarray(index)) < config.experts:
        raise SettingsError(f"There is no expert {index}: the experts are 0 to {config.experts - 1}.")
    matrices, biases = jax.tree.map(lambda stack: _pick(stack, index), _stacks(config, params.weights["layers"][layer]))
    spec = family.layers(config)[layer].experts
    assert spec
    return one_expert(normed, matrices, biases, spec.activation).reshape(x.shape)


def forward(params: Params, tokens: Int[ArrayLike, " tokens"]) -> Float[Array, "tokens vocabulary"]:
    """The logits after each token of one sequence. An id outside the vocabulary gives NaN."""
    family, config = _model(params)
    weights, ids = params.weights, jnp.asarray(tokens)
    if ids.ndim != 1 or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise PromptError(f"forward takes one sequence of token ids, not {ids.dtype}{ids.shape}. vmap it over several.")
    batch, table = _batch(config, len(ids)), weights.get("embedding", weights["output"])
    carry = _pick(table, ids).astype(jnp.float32) * config.embedding_scale
    if family.embed:
        carry = family.embed(_OPS, config, weights | _table_rows(family, config, weights, ids), carry, ids)
    states: list[StateArrays] = []
    for index, (spec, layer) in enumerate(zip(family.layers(config), weights["layers"], strict=True)):
        shapes = [(batch.pages.size, *paged.shape) for paged in spec.state.paged]
        shapes += [(1, *shape) for shape in spec.state.recurrent]
        states.append(tuple(jnp.zeros(shape, jnp.float32) for shape in shapes))
        state = spec.state_in(states, index)
        carry, state, routed = family.before_experts(_OPS, config, spec, layer, carry, state, batch)
        if routed and spec.experts and family is DECODER:  # It needs only the weighted sum, which takes less memory.
            carry = _add_experts(config, spec.experts, layer, carry, routed)
        elif routed and spec.experts:
            outputs = _expert_outputs(config, spec.experts, layer, routed)
            carry, state = family.finish(_OPS, config, LayerEnd(spec, layer, carry, state, routed, outputs), batch)
        spec.put_state(states, index, state)
    if family.before_head:
        carry = family.before_head(_OPS, config, weights, carry, batch.real_tokens)
    return family.head(_OPS, config, weights, carry, weights["output"], batch.real_tokens) * config.logit_scale


def _model(params: Params) -> tuple[Family[Any], ModelConfig]:
    if not isinstance(params.config, Config):
        if params.config.is_encoder:
            raise ModelError(f"These are the weights of a {params.model_type} encoder, which has no logits or experts.")
        return FAMILIES[params.model_type], params.config
    layers = params.weights["layers"]  # A user may have dropped or repeated some.
    return DECODER, replace(
        DecoderConfig.of(params.config),
        layers=len(layers),
        dense_layers=tuple(index for index, layer in enumerate(layers) if "router" not in layer),
        windows=params.config.windows[: len(layers)],
    )


def _table_rows(family: Family[Any], config: ModelConfig, weights: dict[str, Any], ids: Array) -> dict[str, Array]:
    """The host picks them, since a hash takes 64-bit integers."""
    if (pick_rows := family.pick_rows) is None:
        return {}

    def pick(tokens: ArrayLike) -> dict[str, Any]:
        known = np.clip(np.asarray(tokens), 0, config.vocabulary - 1).tolist()
        picks = pick_rows(config, ngrams_of((), known, config.ngram_tokens))
        return {name: rows.astype(np.int32) for name, rows in picks.items()}

    picks = jax.pure_callback(pick, pick(np.zeros(len(ids), np.int32)), ids, vmap_method="sequential")
    return {name: _pick(weights[name], rows).astype(jnp.float32) for name, rows in picks.items()}


def _stacks(config: ModelConfig, layer: dict[str, Any]) -> tuple[list[Array], list[Array]]:
    """The experts' three matrices, and their biases if they have any. Each has a row for every expert."""
    matrices = [layer["experts"].get(part, layer["experts"]["up"]) for part in EXPERT_PARTS]
    return matrices, [layer[name].reshape(config.experts, -1) for name in EXPERT_BIASES if name in layer]


def _add_experts(config: Any, spec: ExpertSpec, layer: dict[str, Any], carry: Carry, routed: Routed) -> Carry:
    """Shapes cannot depend on the routing, so every expert takes every token."""
    picks, weights = routed.routing

    def add_to_sum(total: Array, expert: tuple[Array, Any]) -> tuple[Array, None]:
        index, (matrices, biases) = expert
        weight = jnp.where(picks == index, weights, 0).sum(-1, keepdims=True)
        return total + weight * one_expert(routed.x, matrices, biases, spec.activation), None

    experts = jnp.arange(config.experts), _stacks(config, layer)
    return carry + config.residual_scale * jax.lax.scan(add_to_sum, jnp.zeros_like(routed.x), experts)[0]


def _expert_outputs(config: ModelConfig, spec: ExpertSpec, layer: dict[str, Any], routed: Routed) -> Array:
    picks = routed.routing.experts

    def put_in_place(outputs: Array, expert: tuple[Array, Any]) -> tuple[Array, None]:
        index, (matrices, biases) = expert
        output = one_expert(routed.x, matrices, biases, spec.activation)
        return jnp.where((picks == index)[..., None], output[:, None], outputs), None

    experts = jnp.arange(config.experts), _stacks(config, layer)
    return jax.lax.scan(put_in_place, jnp.zeros((*picks.shape, config.expert_width), routed.x.dtype), experts)[0]


def _routed(params: Params, layer: int, x: Activations) -> Routed:
    family, config = _model(params)
    weights = params.weights["layers"][layer]
    if "experts" not in weights:
        raise ModelError(f"Layer {layer} of this {params.model_type} model is dense: it has no router and no experts.")
    if family.route is None or family.embed:
        raise ModelError(f"A {params.model_type} model's router needs more than a layer's hidden states.")
    return family.route(_OPS, config, weights, x, _batch(config, len(x)))


def _pick(rows: ArrayLike, indices: ArrayLike) -> Array:
    return jnp.asarray(rows).at[indices].get(mode="fill", wrap_negative_indices=False)


def _batch(config: ModelConfig, tokens: int) -> Batch:
    positions, pages = np.arange(tokens, dtype=np.int32), np.arange(-(-tokens // PAGE_TOKENS), dtype=np.int32)
    arrays: Any = (
        np.int32(tokens),
        np.zeros_like(positions),
        positions,
        pages[None],
        rotation(config.rope, positions, tokens),
    )
    others: Any = tuple(rope.rotation(positions, tokens) for rope in config.other_ropes)
    return jax.tree.map(jnp.asarray, Batch(*arrays)._replace(other_rotations=others))
