"""Llama 4: attention in chunks or without rotation, and one expert for each token, whose input the router scales.

A GGUF gets llama.cpp's values: chunks and a temperature step of 8,192 tokens, and no QK norm with 128 experts.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import jax.numpy as jnp

from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.formulas import log1p, times_sigmoid
from colibri_jax.kernels.operands import Activations, Batch, Heads
from colibri_jax.kernels.ops import Ops
from colibri_jax.models import feed_forward, mixture, transformer
from colibri_jax.models.family import MAX_EXPERTS, Family, LayerOutput, LayerSpec, Params, Routed, StateArrays
from colibri_jax.models.feed_forward import Names, part_shape
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.mixers import attention
from colibri_jax.models.mixture import SHARED, MixtureConfig
from colibri_jax.models.projections import project
from colibri_jax.models.reading.spellings import entries_by_layer, layers_of_kind
from colibri_jax.models.transformer import TransformerConfig
from colibri_jax.models.weights import Origin, Weight

ROTATED, UNROTATED = "rotated", "unrotated"  # The kinds of layer.

# The published models' values. GGUF has no keys for them.
CHUNK_TOKENS, UNROTATED_PERIOD = 8192, 4
TEMPERATURE_TOKENS, TEMPERATURE_SLOPE = 8192, 0.1
EXPERTS_OF_MAVERICK = 128  # It alone has no norm on its queries and keys.

HF_DEFAULTS = {
    "vocab_size": 202048,
    "hidden_size": 5120,
    "intermediate_size": 8192,
    "num_hidden_layers": 48,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
}


@dataclass(frozen=True, kw_only=True)
class Llama4Config(MixtureConfig):
    chunks: tuple[int, ...] = ()  # For each layer, the tokens in a chunk; 0 for one that attends to all.
    unrotated_layers: tuple[int, ...] = ()
    norms_heads: bool = True  # Rotated queries and keys, without weights.
    # Unrotated queries grow with the logarithm of how many times `temperature_tokens` the sequence is long.
    temperature_tokens: int = TEMPERATURE_TOKENS
    temperature_slope: float = TEMPERATURE_SLOPE


def before_experts(
    ops: Ops, config: Llama4Config, spec: LayerSpec, params: Params, x: Activations, kv: StateArrays, batch: Batch
) -> LayerOutput:
    normed = ops.rms_norm(x, params["attn_norm"], config.norm_epsilon)
    attended, kv = _attend(ops, config, spec, params, normed, kv, batch)
    x = ops.add_scaled(x, attended, 1.0)
    normed = ops.rms_norm(x, params["ffn_norm"], config.norm_epsilon)
    x = ops.add_scaled(x, feed_forward.network(ops, params, normed, batch, SHARED if spec.experts else ""), 1.0)
    return LayerOutput(x, kv, _route_normed(ops, params, normed, batch) if spec.experts else None)


def route(ops: Ops, config: Llama4Config, params: Params, x: Activations, batch: Batch) -> Routed:
    return _route_normed(ops, params, ops.rms_norm(x, params["ffn_norm"], config.norm_epsilon), batch)


def _route_normed(ops: Ops, params: Params, x: Activations, batch: Batch) -> Routed:
    """The expert takes `x` times the sigmoid of its score. Its output, as that of an only pick, has the weight 1."""
    (scores,) = project(ops, params, x, batch, "router")
    routing = ops.route(scores, 1, batch.real_tokens)
    picked = jnp.take_along_axis(scores, jnp.maximum(routing.experts, 0), axis=1)
    return Routed(ops.map(times_sigmoid, x, picked), routing)


def _attend(
    ops: Ops, config: Llama4Config, spec: LayerSpec, params: Params, x: Activations, kv: StateArrays, batch: Batch
) -> tuple[Activations, StateArrays]:
    queries, keys, values = project(ops, params, x, batch, "attn_q", "attn_k", "attn_v")
    if spec.kind == ROTATED:
        heads = Heads(config.head_width, config.head_width)
        queries, keys = ops.rotate(queries, keys, batch.rotation, config.rope.interleaved, heads)
        if config.norms_heads:
            queries = ops.rms_norm(queries, None, config.norm_epsilon, config.head_width)
            keys = ops.rms_norm(keys, None, config.norm_epsilon, config.head_width)
    elif slope := config.temperature_slope:
        lengths = ((batch.positions[:, None] + 1) // config.temperature_tokens).astype(jnp.float32)
        queries = ops.map(lambda query, length: query * (log1p(length) * slope + 1), queries, lengths)
    chunk = spec.state.window
    attended, kv = ops.attend(queries, keys, values, kv, batch, config.attention_scale, chunk, is_chunked=bool(chunk))
    return project(ops, params, attended, batch, "attn_output")[0], kv


def layers(config: Llama4Config) -> list[LayerSpec]:
    specs = feed_forward.layer_specs(config, attention.states(config, config.chunks))
    return [
        replace(spec, kind=UNROTATED if layer in config.unrotated_layers else ROTATED)
        for layer, spec in enumerate(specs)
    ]


def workload(config: Llama4Config) -> Workload:
    usual = transformer.workload(config, attention.workload(replace(config, qk_norm="head")))
    return replace(usual, layer_floats=usual.layer_floats + config.width)


def weights(config: Llama4Config) -> Iterator[Weight]:
    names = Names("feed_forward.router", expert_origins, "feed_forward.shared_expert")
    yield from transformer.outer_weights(config)
    for layer in range(config.layers):
        yield attention.input_norm_weight(config, layer)
        yield from attention.weights(config, layer)
        if config.is_routed(layer):
            yield from mixture.weights(config, layer, names)
        else:
            yield feed_forward.input_norm_weight(config, layer, names)
            yield from feed_forward.network_weights(config, layer, config.dense_width, "feed_forward")


def expert_origins(config: TransformerConfig, layer: int, expert: int, part: str) -> tuple[Origin, ...]:
    """Stacked and transposed, with gate before up. Quantized checkpoints name each expert's matrices instead."""
    rows, columns = part_shape(config, config.hidden_width, part)
    prefix = f"model.layers.{layer}.feed_forward.experts"
    tensor, all_rows = ("down_proj", rows) if part == "down" else ("gate_up_proj", 2 * rows)
    first_row = expert * all_rows + (rows if part == "up" else 0)
    return (
        Origin(f"{prefix}.{tensor}", (config.experts, columns, all_rows), first_row, transposed=(columns, columns)),
        Origin(f"{prefix}.{expert}.{part}_proj.weight", (rows, columns)),
    )


def from_hf(fields: Fields) -> Llama4Config:
    config = Llama4Config.from_hf(fields.with_defaults(**HF_DEFAULTS))
    every_layer = range(config.layers)
    usual = _every(fields.count("no_rope_layer_interval", UNROTATED_PERIOD), config.layers)
    unrotated = _unrotated_layers(fields, "no_rope_layers", config.layers, usual)
    chunk = fields.optional_count("attention_chunk_size") if "attention_chunk_size" in fields.values else CHUNK_TOKENS
    chunked = layers_of_kind(
        fields, "layer_types", "chunked_attention", ("full_attention",), config.layers, {*every_layer} - {*unrotated}
    )
    has_temperature = fields.get("attn_temperature_tuning", True) and fields.get("attn_scale") != 0
    return replace(
        _with_hf_experts(config, fields),
        rope=replace(config.rope, interleaved=True),
        chunks=tuple(chunk if layer in chunked else 0 for layer in every_layer),
        unrotated_layers=unrotated,
        norms_heads=bool(fields.get("use_qk_norm", True)),
        temperature_tokens=fields.count("floor_scale", TEMPERATURE_TOKENS),
        temperature_slope=fields.number("attn_scale", TEMPERATURE_SLOPE) if has_temperature else 0.0,
    )


def _with_hf_experts(config: Llama4Config, fields: Fields) -> Llama4Config:
    dense_width = fields.count("intermediate_size_mlp", 16384)
    if fields.get("moe_layers") is None:
        routed = _every(fields.count("interleave_moe_layer_step", 1), config.layers)
    else:
        routed = tuple(fields.items("moe_layers", int))
    if not routed:
        return replace(config, hidden_width=dense_width, dense_width=dense_width)
    require(fields, "num_experts_per_tok", (1,))  # Several would each need an input of their own.
    return replace(
        config,
        experts=fields.count("num_local_experts", 16, MAX_EXPERTS),
        top_k=1,
        dense_layers=tuple(layer for layer in range(config.layers) if layer not in routed),
        dense_width=dense_width,
        shared_width=config.hidden_width,
    )


def from_gguf(header: GgufHeader) -> Llama4Config:
    config, fields = Llama4Config.from_gguf(header, interleaved=True), header.fields
    config = replace(config, dense_width=config.hidden_width)
    if fields.get("expert_count"):
        require(fields, "expert_used_count", (1,))
        config = mixture.with_gguf_experts(config, header)
    config = replace(config, norms_heads=config.experts != EXPERTS_OF_MAVERICK)
    has_chunks = fields.get("attention.sliding_window") != 0
    usual = _every(UNROTATED_PERIOD, config.layers) if has_chunks else ()
    unrotated = _unrotated_layers(fields, "attention.rope_pattern", config.layers, usual)
    chunks = tuple(0 if layer in unrotated else CHUNK_TOKENS for layer in range(config.layers)) if has_chunks else ()
    return replace(config, chunks=chunks, unrotated_layers=unrotated)


def _unrotated_layers(fields: Fields, key: str, layers: int, usual: tuple[int, ...]) -> tuple[int, ...]:
    """Whatever its name, the list has 1 for a layer that rotates."""
    rotates = entries_by_layer(fields, key, int, layers)
    return tuple(layer for layer, flag in enumerate(rotates) if not flag) if rotates else usual


def _every(period: int, layers: int) -> tuple[int, ...]:
    return tuple(range(period - 1, layers, period))


LLAMA4 = Family(
    model_type="llama4",
    gguf_architecture="llama4",
    config_class=Llama4Config,
    config_from_hf=transformer.text_model(from_hf),
    config_from_gguf=from_gguf,
    weights=weights,
    layers=layers,
    workload=workload,
    before_experts=before_experts,
    after_experts=transformer.add_experts,
    head=transformer.head,
    route=route,
)
FAMILIES = (LLAMA4,)
