"""What the layers of DeepSeek V4 and V4.1 share beside their attention: the experts, and the streams around them.

A carry is a named tuple with `streams` and `pending`.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.formulas import softplus, sqrt
from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import ExpertOutputs, Ops
from colibri_jax.models import arithmetic, feed_forward, transformer
from colibri_jax.models.family import Params, Routed, TokenIds
from colibri_jax.models.kin.v4_config import CommonConfig
from colibri_jax.models.mixers import compressed
from colibri_jax.models.mixers.compressed import also_named, named
from colibri_jax.models.mixture import SHARED
from colibri_jax.models.projections import project
from colibri_jax.models.streams import hyper_connections
from colibri_jax.models.streams.hyper_connections import Mixes
from colibri_jax.models.weights import Origin, Weight

OWN_PARTS = {"gate": "w1", "up": "w3", "down": "w2"}
# The tower for images, its routers' biases, and the biases that some files have for layers that route by token id.
SPARE_TENSORS = r"(vision|aligner)\..*|image_\w+|.*\.ffn\.gate\.bias(_vl)?|.*\.exp_probs_b_vl\.bias"


class Pending(NamedTuple):
    """What waits for a layer's routed experts."""

    mixes: Mixes
    shared: Activations


def after_experts(ops: Ops, config: CommonConfig, carry: Any, routed: Routed, outputs: ExpertOutputs) -> Any:
    result = ops.combine(carry.pending.shared, outputs, routed.routing.weights, 1.0)
    streams = hyper_connections.expand(ops, carry.streams, result, carry.pending.mixes)
    return carry._replace(streams=streams, pending=None)


def pick(
    ops: Ops, config: CommonConfig, params: Params, x: Activations, batch: Batch, tokens: TokenIds | None = None
) -> Routed:
    scores = ops.map(lambda logit: sqrt(softplus(logit)), *project(ops, params, x, batch, "router"))
    if tokens is not None and "token_experts" in params:
        picks = _look_up(config, params["token_experts"], tokens, batch)
    else:
        picks = arithmetic.best_experts(ops, ops.add_bias(scores, params["choice_bias"]), config.top_k, batch)
    return Routed(x, arithmetic.weighted_picks(ops, scores, picks, config.router))


def _look_up(config: CommonConfig, table: Array, tokens: TokenIds, batch: Batch) -> Int[Array, "tokens top_k"]:
    """Import checks the table. Whatever a store holds, the kernels get no expert twice and none that is not there."""
    picks = jnp.clip(table.reshape(-1, config.top_k)[tokens].astype(jnp.int32), 0, config.experts - 1)
    is_repeated = jnp.tril(picks[:, :, None] == picks[:, None], -1).any(axis=2)
    is_padding = jnp.arange(len(tokens))[:, None] >= batch.real_tokens
    return jnp.where(is_repeated | is_padding, -1, picks)


def workload(config: CommonConfig, other_floats: int = 1) -> Workload:
    """`other_floats` are those of the carry beside its streams and what is pending."""
    plain, connections = transformer.workload(config, compressed.workload(config)), config.connections
    return replace(
        plain,
        width=(connections.streams + 1) * config.width + sum(connections.mix_sizes) + other_floats,
        layer_floats=plain.layer_floats + connections.live_floats(config.width) + 2 * config.experts + other_floats,
        widest_input=max(plain.widest_input, connections.streams * config.width),
    )


def outer_weights(config: CommonConfig) -> Iterator[Weight]:
    own_names = {"embedding": "embed.weight", "output": "head.weight", "output_norm": "norm.weight"}
    for weight in transformer.outer_weights(config):
        (usual,) = weight.origins["safetensors"]
        own = own_names["embedding" if config.tied_embedding and weight.role == "output" else weight.name]
        yield weight.found_at("safetensors", usual._replace(tensor=own), usual)


def connection_weights(config: CommonConfig, layer: int) -> Iterator[Weight]:
    for weight in hyper_connections.weights(config.connections, config.width, layer, "layers"):
        yield also_named(weight, f"model.layers.{layer}.{weight.name}")


def bias_weight(config: CommonConfig, layer: int) -> Weight:
    return named("choice_bias", (config.experts,), "trunk", "ffn.gate.bias", layer, "exp_probs_b.bias")


def expert_weights(config: CommonConfig, layer: int) -> Iterator[Weight]:
    """With their norm and their router."""
    yield named("ffn_norm", (config.width,), "trunk", "ffn_norm.weight", layer)
    yield named("router", (config.experts, config.width), "trunk", "ffn.gate.weight", layer, "ffn_gate_inp.weight")
    for part, own in OWN_PARTS.items():
        shape = feed_forward.part_shape(config, config.hidden_width, part)
        yield named(f"ffn_{part}{SHARED}", shape, "dense", f"ffn.shared_experts.{own}.weight", layer)
    yield from feed_forward.expert_weights(config, layer, feed_forward.Names(experts=_expert_origins))


def _expert_origins(config: transformer.TransformerConfig, layer: int, expert: int, part: str) -> tuple[Origin, ...]:
    own = f"layers.{layer}.ffn.experts.{expert}.{OWN_PARTS[part]}.weight"
    shape = feed_forward.part_shape(config, config.hidden_width, part)
    return Origin(own, shape), Origin(f"model.{own}", shape)


def hidden(carry: Any) -> Activations:
    return hyper_connections.hidden(carry.streams)


def with_hidden(carry: Any, changed: Activations) -> Any:
    return carry._replace(streams=hyper_connections.with_hidden(carry.streams, changed))
