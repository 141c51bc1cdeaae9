"""GLM-5.3-Flash: several residual streams, KDA in most layers, and sparse latent attention in the others.

Its indexer pools the keys of each few tokens into one, and chooses whole pools. A token always sees its own pool.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp

from colibri_jax.errors import ModelError
from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.formulas import Formula
from colibri_jax.kernels.operands import PAGE_TOKENS, Activations, Batch, Count, Entries
from colibri_jax.kernels.ops import ExpertOutputs, Ops
from colibri_jax.models import feed_forward, mixture, transformer
from colibri_jax.models.arithmetic import clamped_swiglu
from colibri_jax.models.families import deepseek, kimi_linear
from colibri_jax.models.families.kimi_linear import KimiLinearConfig
from colibri_jax.models.family import Family, LayerOutput, LayerSpec, Params, Routed, StateArrays, TokenIds
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.mixers import kda, latent
from colibri_jax.models.mixers.latent import Indexer
from colibri_jax.models.mixers.pooled_attention import with_latest_block
from colibri_jax.models.projections import project
from colibri_jax.models.reading.spellings import gguf_swiglu_limit, layers_of_kind
from colibri_jax.models.state import entry_state, latent_state, pooling_state
from colibri_jax.models.streams import hyper_connections
from colibri_jax.models.streams.hyper_connections import HyperConnections, Mixes, Streams
from colibri_jax.models.weights import Weight, whole

DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "routed_scaling_factor": 2.5,
    "index_kpool": 16,
    "swiglu_limit": 10.0,
    "linear_num_heads": 64,
}
LOWER_BOUND = -5.0


@dataclass(frozen=True, kw_only=True)
class Glm5NextConfig(KimiLinearConfig):
    indexer: Indexer
    pool_tokens: int
    connections: HyperConnections
    swiglu_limit: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.indexer.top_k % self.pool_tokens:
            raise ModelError(
                f"The model's indexer cannot choose {self.indexer.top_k} tokens in pools of {self.pool_tokens}."
            )

    @property
    def activation(self) -> Formula:
        return clamped_swiglu(self.swiglu_limit)


class Unfinished(NamedTuple):
    """The carry while a layer's routed experts are computed."""

    streams: Streams
    mixes: Mixes
    shared: Activations  # What the shared expert gave.


Carry = Streams | Unfinished


def embed(ops: Ops, config: Glm5NextConfig, params: Params, rows: Activations, tokens: TokenIds) -> Streams:
    return hyper_connections.spread(config.connections, rows)


def before_experts(
    ops: Ops,
    config: Glm5NextConfig,
    spec: LayerSpec,
    params: Params,
    streams: Streams,
    state: StateArrays,
    batch: Batch,
) -> LayerOutput:
    x, mixes = _enter(ops, config, params, "attn", streams, batch)
    normed = ops.rms_norm(x, params["attn_norm"], config.norm_epsilon)
    mixed, state = (attend if spec.state.paged else kda.mix)(ops, config, params, normed, state, batch)
    streams = hyper_connections.expand(ops, streams, mixed, mixes)

    x, mixes = _enter(ops, config, params, "ffn", streams, batch)
    if not spec.experts:
        normed = ops.rms_norm(x, params["ffn_norm"], config.norm_epsilon)
        output = feed_forward.network(ops, params, normed, batch, activation=config.activation)
        return LayerOutput(hyper_connections.expand(ops, streams, output, mixes), state)
    routed, shared = feed_forward.route(ops, config, params, x, batch), jnp.zeros_like(x)
    if config.shared_width:
        shared = feed_forward.network(ops, params, routed.x, batch, mixture.SHARED, config.activation)
    return LayerOutput(Unfinished(streams, mixes, shared), state, routed)


def after_experts(
    ops: Ops, config: Glm5NextConfig, carry: Unfinished, routed: Routed, outputs: ExpertOutputs
) -> Streams:
    output = transformer.add_experts(ops, config, carry.shared, routed, outputs)
    return hyper_connections.expand(ops, carry.streams, output, carry.mixes)


def route(ops: Ops, config: Glm5NextConfig, params: Params, carry: Carry, batch: Batch) -> Routed:
    x, _ = _enter(ops, config, params, "ffn", _streams(carry), batch)
    return feed_forward.route(ops, config, params, x, batch)


def before_head(ops: Ops, config: Glm5NextConfig, params: Params, streams: Streams, count: Count) -> Activations:
    return hyper_connections.mean(ops, streams)


def _streams(carry: Carry) -> Streams:
    return carry.streams if isinstance(carry, Unfinished) else carry


def _enter(
    ops: Ops, config: Glm5NextConfig, params: Params, site: str, streams: Streams, batch: Batch
) -> tuple[Activations, Mixes]:
    mixes = hyper_connections.mixes_at(ops, config.connections, params, site, streams, batch.real_tokens)
    return hyper_connections.collapse(ops, streams, mixes.pre), mixes


def attend(
    ops: Ops, config: Glm5NextConfig, params: Params, x: Activations, state: StateArrays, batch: Batch
) -> tuple[Activations, StateArrays]:
    (cache, pools, open_pool), size = state, config.pool_tokens
    inputs = latent.prepare(ops, config, params, x, batch, config.norm_epsilon)
    assert inputs.compressed_queries is not None
    (queries,) = project(ops, params, inputs.compressed_queries, batch, "index_q")
    keys, head_weights, scores = project(ops, params, x, batch, "index_k", "index_weights", "index_pool_scores")
    by_place = jnp.reshape(params["index_pool_places"], (size, -1))
    scores = ops.add_scaled(scores, by_place[batch.positions % size], 1.0)
    pooled, open_pool = ops.pool(latent.normed_index_keys(ops, params, keys), scores, open_pool, batch, size)
    pools = ops.remember(pools, pooled, batch, size)
    most = min(config.indexer.top_k, batch.pages.shape[1] * PAGE_TOKENS) // size
    complete = ops.choose(queries, head_weights, Entries(pools, ratio=size), batch, most)
    chosen = with_latest_block(complete, batch, size)
    attended, cache = latent.attend_to(ops, config, params, inputs, cache, batch, chosen, run=size)
    return attended, (cache, pools, open_pool)


def weights(config: Glm5NextConfig) -> Iterator[Weight]:
    yield from transformer.outer_weights(config)
    for layer in range(config.layers):
        yield from hyper_connections.weights(config.connections, config.width, layer)
        yield from layer_weights(config, layer)


def layer_weights(config: Glm5NextConfig, layer: int) -> Iterator[Weight]:
    """Without those that mix the streams."""
    width, hf, gguf = config.indexer.width, "self_attn.indexer.index_kpool_compress", "indexer_compressor"
    yield from kimi_linear.mixer_weights(config, layer)
    if layer not in config.kda.layers:
        yield whole("index_pool_scores", (width, config.width), "dense", f"{hf}_gate", f"{gguf}_gate.weight", layer)
        shape = config.pool_tokens, width
        by_place = whole("index_pool_places", shape, "trunk", f"{hf}_ape", f"{gguf}_ape.weight", layer)
        yield by_place._replace(shape=(config.pool_tokens * width,))  # Only a vector reaches a layer as an array.
    yield from mixture.weights(config, layer)


def layers(config: Glm5NextConfig) -> list[LayerSpec]:
    width = config.indexer.width
    latents = latent_state(config.latent.rank).sparse(config.indexer.top_k)
    sparse = latents + entry_state(width, ratio=config.pool_tokens) + pooling_state(width)
    states = [kda.state(config) if layer in config.kda.layers else sparse for layer in range(config.layers)]
    return feed_forward.layer_specs(config, states, config.activation)


def workload(config: Glm5NextConfig) -> Workload:
    usual, connections = kimi_linear.workload(config), config.connections
    return replace(
        usual,
        width=(connections.streams + 1) * config.width + sum(connections.mix_sizes),
        layer_floats=usual.layer_floats + connections.live_floats(config.width) + 6 * config.indexer.width,
        index_products=usual.index_products // config.pool_tokens,
    )


def from_hf(fields: Fields) -> Glm5NextConfig:
    for key in (
        "mhc",
        "index_kpool_compress",
        "index_kpool_always_select_tail",
        "index_dsa_use_layernorm",
        "hres_vwnstyle",
    ):
        require(fields, key, (True,))
    require(fields, "mhc_no_norm_weight", (False,))
    require(fields, "qk_rope_head_dim", (0,))
    require(fields.section("linear_attn_config"), "safe_gate", (True,))
    lower_bound = fields.values.get("linear_lower_bound", LOWER_BOUND)  # Here a null means that there is none.
    if lower_bound is None and fields.get("linear_attn_config") is not None:
        lower_bound = LOWER_BOUND
    fields = fields.with_defaults(**DEFAULTS)
    config = deepseek.unrotated_from_hf(fields)
    usual = {layer for layer in range(config.layers) if layer % 4 != 3}
    recurrent = layers_of_kind(
        fields, "layer_types", "linear_attention", ("full_attention", "indexed_attention"), config.layers, usual
    )
    deepseek.refuse_sharing(fields, {*deepseek.sharing_layers_from_hf(fields, config.layers)} - {*recurrent})
    return Glm5NextConfig(
        **vars(replace(config, indexer=Indexer.from_hf(fields))),
        kda=kda.from_hf(fields, recurrent, lower_bound),
        pool_tokens=fields.count("index_kpool", most=PAGE_TOKENS),
        connections=HyperConnections.from_hf(fields, config.norm_epsilon),
        swiglu_limit=fields.number("swiglu_limit"),
    )


def from_gguf(header: GgufHeader) -> Glm5NextConfig:
    config, fields = kimi_linear.from_gguf(header), header.fields
    require(fields, "attention.indexer.kpool_select_tail", (True,))
    require(fields, "rope.dimension_count", (0,))
    deepseek.refuse_sharing(fields, {*deepseek.sharing_layers_from_gguf(header, config.layers)} - {*config.kda.layers})
    return Glm5NextConfig(
        **vars(replace(config, indexer=Indexer.from_gguf(fields))),
        pool_tokens=fields.count("attention.indexer.kpool", most=PAGE_TOKENS),
        connections=HyperConnections.from_gguf(fields, config.norm_epsilon),
        swiglu_limit=gguf_swiglu_limit(fields),
    )


GLM5_NEXT = Family(
    model_type="glm5_next",
    gguf_architecture="glm5-next",
    config_class=Glm5NextConfig,
    config_from_hf=transformer.text_model(from_hf),
    config_from_gguf=from_gguf,
    weights=weights,
    layers=layers,
    workload=workload,
    embed=embed,
    before_experts=before_experts,
    after_experts=after_experts,
    before_head=before_head,
    head=transformer.head,
    route=route,
    hidden=lambda carry: hyper_connections.hidden(_streams(carry)),
    with_hidden=hyper_connections.with_hidden,
)
FAMILIES = (GLM5_NEXT,)
