"""Kimi K3 and K3.1: Kimi Linear's layers, with narrow experts and attention over depth. K3.1 adds an indexer.

Layers come in blocks, and each block's outputs are summed apart from the others'. A half of a layer takes a weighted
mean of the embedding, of the finished blocks' sums, and of its own block's so far.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from colibri_jax.errors import ModelError
from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.formulas import Formula
from colibri_jax.kernels.operands import Activations, Batch, Count
from colibri_jax.kernels.ops import Ops
from colibri_jax.models import arithmetic, feed_forward, mixture, transformer
from colibri_jax.models.families import deepseek, kimi_linear
from colibri_jax.models.families.kimi_linear import MIXTURE, NAMES, KimiLinearConfig
from colibri_jax.models.family import (
    MAX_LAYERS,
    ExpertSpec,
    Family,
    LayerEnd,
    LayerOutput,
    LayerSpec,
    Params,
    Routed,
    StateArrays,
    TokenIds,
)
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.mixers.latent import Indexer
from colibri_jax.models.projections import norm_weight, project, projection_weights
from colibri_jax.models.weights import Origin, Weight

STARTS_BLOCK = "starts a block"
NO_SCORE = -1e30


@dataclass(frozen=True, kw_only=True)
class KimiK3Config(KimiLinearConfig):
    block_layers: int
    routed_width: int  # Of what a routed expert takes and gives.
    has_routed_norm: bool
    has_attention_gate: bool
    gate_cap: float
    up_cap: float

    @property
    def expert_width(self) -> int:
        return self.routed_width

    @property
    def blocks(self) -> int:
        return -(-self.layers // self.block_layers)

    @property
    def activation(self) -> Formula:
        return arithmetic.situ(self.gate_cap, self.up_cap)


class Sums(NamedTuple):
    """It has room for all blocks from the start, so that layers of one kind share a compiled function."""

    running: Activations
    finished: Float[Array, "tokens blocks width"]  # The first is the embedding.
    finished_count: Int[Array, "tokens 1"]


def embed(ops: Ops, config: KimiK3Config, params: Params, rows: Activations, tokens: TokenIds) -> Sums:
    finished = jnp.zeros((len(rows), config.blocks, config.width), rows.dtype)
    return Sums(rows, finished, jnp.zeros((len(rows), 1), jnp.int32))


def before_experts(
    ops: Ops, config: KimiK3Config, spec: LayerSpec, params: Params, sums: Sums, state: StateArrays, batch: Batch
) -> LayerOutput:
    x = _attend_over_depth(ops, config, params, "attn", sums)
    mixed, state = kimi_linear.mix_tokens(ops, config, spec, params, x, state, batch)
    sums = _start_block(sums, mixed) if spec.kind == STARTS_BLOCK else _add(ops, sums, mixed)
    if not spec.experts:
        normed = ops.rms_norm(
            _attend_over_depth(ops, config, params, "ffn", sums), params["ffn_norm"], config.norm_epsilon
        )
        return LayerOutput(
            _add(ops, sums, feed_forward.network(ops, params, normed, batch, "", config.activation)), state
        )
    normed, routing = route(ops, config, params, sums, batch)
    if config.shared_width:
        sums = _add(ops, sums, feed_forward.network(ops, params, normed, batch, mixture.SHARED, config.activation))
    (narrowed,) = project(ops, params, normed, batch, "ffn_routed_down")
    return LayerOutput(sums, state, Routed(narrowed, routing))


def route(ops: Ops, config: KimiK3Config, params: Params, sums: Sums, batch: Batch) -> Routed:
    return feed_forward.route(ops, config, params, _attend_over_depth(ops, config, params, "ffn", sums), batch)


def finish_layer(ops: Ops, config: KimiK3Config, end: LayerEnd, batch: Batch) -> tuple[Sums, StateArrays]:
    narrow = ops.combine(jnp.zeros_like(end.routed.x), end.outputs, end.routed.routing.weights, 1.0)
    if config.has_routed_norm:
        narrow = ops.rms_norm(narrow, end.params["ffn_routed_norm"], config.norm_epsilon)
    return _add(ops, end.carry, *project(ops, end.params, narrow, batch, "ffn_routed_up")), end.state


def before_head(ops: Ops, config: KimiK3Config, params: Params, sums: Sums, count: Count) -> Activations:
    return _attend_over_depth(ops, config, params, "output", sums)


def _attend_over_depth(ops: Ops, config: KimiK3Config, params: Params, place: str, sums: Sums) -> Activations:
    """Each sum is scored after a norm, and joins the mean as it is."""
    vectors = jnp.concatenate([sums.running[:, None], sums.finished], axis=1)
    keys = ops.rms_norm(vectors.reshape(len(vectors), -1), params[f"{place}_res_norm"], config.norm_epsilon)
    scores = ops.sum(lambda key, query: key * query, keys.reshape(vectors.shape), params[f"{place}_res_query"], axis=2)
    scores = jnp.where(jnp.arange(config.blocks + 1)[None] <= sums.finished_count, scores, NO_SCORE)
    return arithmetic.weighted_sum(ops, vectors, arithmetic.softmax(ops, scores, axis=1))


def _start_block(sums: Sums, first: Activations) -> Sums:
    is_next = jnp.arange(sums.finished.shape[1])[None] == sums.finished_count
    return Sums(first, jnp.where(is_next[..., None], sums.running[:, None], sums.finished), sums.finished_count + 1)


def _add(ops: Ops, sums: Sums, output: Activations) -> Sums:
    return sums._replace(running=ops.add_scaled(sums.running, output, 1.0))


def weights(config: KimiK3Config) -> Iterator[Weight]:
    yield from transformer.outer_weights(config)
    yield from _depth_weights(config, "output", "output_attn")
    for layer in range(config.layers):
        yield from _depth_weights(config, "attn", "self_attention", layer)
        yield from kimi_linear.mixer_weights(config, layer)
        if config.has_attention_gate and layer not in config.kda.layers:
            shape = config.heads * config.latent.value_width, config.width
            yield from projection_weights("attn_gate", shape, "self_attn.g_proj", layer)
        yield from _depth_weights(config, "ffn", "mlp", layer)
        yield from _routed_weights(config, layer) if config.is_routed(layer) else mixture.weights(config, layer)


def _depth_weights(config: KimiK3Config, place: str, hf: str, layer: int | None = None) -> Iterator[Weight]:
    """A GGUF has only the product of the two."""
    shape = (config.width,)
    hf_prefix, gguf_prefix = ("model.", "") if layer is None else (f"model.layers.{layer}.", f"blk.{layer}.")
    product = Origin(f"{gguf_prefix}{place}_res_score.weight", shape)
    for name, in_hf, in_gguf in (
        ("norm", Origin(f"{hf_prefix}{hf}_res_norm.weight", shape), product._replace(change=np.ones_like)),
        ("query", Origin(f"{hf_prefix}{hf}_res_proj.weight", (1, *shape)), product),
    ):
        yield Weight(f"{place}_res_{name}", shape, "trunk", {"safetensors": (in_hf,), "gguf": (in_gguf,)}, layer)


def _routed_weights(config: KimiK3Config, layer: int) -> Iterator[Weight]:
    width, narrow, hf = config.width, config.routed_width, f"{MIXTURE}.routed_expert"
    yield feed_forward.input_norm_weight(config, layer, NAMES)
    yield from feed_forward.router_weights(config, layer, NAMES)
    if config.shared_width:
        yield from feed_forward.network_weights(config, layer, config.shared_width, NAMES.shared, mixture.SHARED)
    if config.has_routed_norm:
        yield norm_weight("ffn_routed_norm", narrow, f"{hf}_norm", layer)
    yield from projection_weights("ffn_routed_down", (narrow, width), f"{hf}_down_proj", layer)
    yield from projection_weights("ffn_routed_up", (width, narrow), f"{hf}_up_proj", layer)
    yield from feed_forward.expert_weights(replace(config, width=narrow), layer, NAMES)


def layers(config: KimiK3Config) -> list[LayerSpec]:
    experts = ExpertSpec(config.activation, late_matrices=("ffn_routed_up",))
    return [
        LayerSpec(
            state,
            experts if config.is_routed(layer) else None,
            kind=None if layer % config.block_layers else STARTS_BLOCK,
        )
        for layer, state in enumerate(kimi_linear.states(config))
    ]


def workload(config: KimiK3Config) -> Workload:
    """Besides the carry, a layer holds its successor, all its sums side by side, and those again after the norm."""
    usual, carried = kimi_linear.workload(config), (config.blocks + 1) * config.width + 1
    gates = 2 * config.heads * config.latent.value_width
    return replace(
        usual,
        width=carried,
        layer_floats=usual.layer_floats + 3 * carried + gates + 3 * config.routed_width,
        widest_input=max(usual.widest_input, config.routed_width),
    )


def from_hf(fields: Fields) -> KimiK3Config:
    require(fields, "hidden_act", ("situ",))
    config = kimi_linear.from_hf(fields.overridden({"hidden_act": None}))
    if fields.get("dsa_config"):
        config = replace(config, indexer=_indexer_from_hf(fields.section("dsa_config"), config))
    return KimiK3Config(
        **vars(config),
        block_layers=fields.count("attn_res_block_size", most=MAX_LAYERS),
        routed_width=fields.count("routed_expert_hidden_size"),
        has_routed_norm=bool(fields.get("latent_moe_use_norm")),
        has_attention_gate=bool(fields.get("mla_use_output_gate")),
        gate_cap=fields.number("activation_situ_beta"),
        up_cap=fields.number("activation_situ_linear_beta"),
    )


def _indexer_from_hf(fields: Fields, config: KimiLinearConfig) -> Indexer:
    supported: dict[str, Any] = {"index_rope_dim": 0, "index_k_norm_type": "layernorm", "index_topk_freq": 1}
    for key, value in supported.items():
        require(fields, key, (value,))
    if {number - 1 for number in fields.items("dsa_layers", int)} != {*range(config.layers)} - {*config.kda.layers}:
        raise ModelError(f"{fields.where}: dsa_layers must be all the layers that attend, and no others.")
    return Indexer.from_hf(fields.with_defaults(index_n_heads=fields.get("index_num_heads")))


def from_gguf(header: GgufHeader) -> KimiK3Config:
    config, fields = kimi_linear.from_gguf(header), header.fields
    if fields.get("attention.indexer.top_k"):
        deepseek.refuse_sharing(
            fields, {*deepseek.sharing_layers_from_gguf(header, config.layers)} - {*config.kda.layers}
        )
        config = replace(config, indexer=Indexer.from_gguf(fields))
    return KimiK3Config(
        **vars(config),
        block_layers=fields.count("attn_res.block_size", most=MAX_LAYERS),
        routed_width=fields.count("expert_latent_length"),
        has_routed_norm=any(name.endswith(".ffn_routed_norm.weight") for name in header.shapes),
        has_attention_gate=any(name.endswith(".attn_gate.weight") for name in header.shapes),
        gate_cap=fields.number("activation.situ_beta"),
        up_cap=fields.number("activation.situ_linear_beta"),
    )


KIMI_K3 = Family(
    model_type="kimi_k3",
    gguf_architecture="kimi-k3",
    other_model_types=("kimi_k31",),
    other_gguf_architectures=("kimi-k31",),
    config_class=KimiK3Config,
    config_from_hf=transformer.text_model(from_hf),
    config_from_gguf=from_gguf,
    weights=weights,
    layers=layers,
    workload=workload,
    embed=embed,
    before_experts=before_experts,
    finish_layer=finish_layer,
    before_head=before_head,
    head=transformer.head,
    route=route,
    hidden=lambda sums: sums.running,
    with_hidden=lambda sums, hidden: sums._replace(running=hidden),
)
FAMILIES = (KIMI_K3,)
