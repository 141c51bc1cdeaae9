"""Llama, Mistral and Mixtral. GGUF files all three under Llama's architecture."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models import feed_forward, transformer
from colibri_jax.models.family import (
    MAX_EXPERTS,
    Family,
    LayerOutput,
    LayerSpec,
    Params,
    StateArrays,
)
from colibri_jax.models.feed_forward import USUAL_NAMES, Names, part_shape
from colibri_jax.models.header import Fields, GgufHeader
from colibri_jax.models.mixers import attention
from colibri_jax.models.reading.spellings import layers_of_kind
from colibri_jax.models.transformer import TransformerConfig
from colibri_jax.models.weights import Origin, Weight


@dataclass(frozen=True, kw_only=True)
class LlamaConfig(TransformerConfig):
    windows: tuple[int, ...] = ()  # For each layer, if any has one.


def before_experts(
    ops: Ops, config: LlamaConfig, spec: LayerSpec, params: Params, x: Activations, kv: StateArrays, batch: Batch
) -> LayerOutput:
    normed = ops.rms_norm(x, params["attn_norm"], config.norm_epsilon)
    attended, kv = attention.attend(ops, config, params, normed, kv, batch, window=spec.state.window)
    x = ops.add_scaled(x, attended, 1.0)
    if spec.experts:
        return LayerOutput(x, kv, feed_forward.route(ops, config, params, x, batch))
    return LayerOutput(ops.add_scaled(x, feed_forward.dense(ops, config, params, x, batch), 1.0), kv)


def weights(config: LlamaConfig, names: Names = USUAL_NAMES) -> Iterator[Weight]:
    yield from transformer.outer_weights(config)
    for layer in range(config.layers):
        yield attention.input_norm_weight(config, layer)
        yield from attention.weights(config, layer)
        yield from feed_forward.weights(config, layer, names)


def mixtral_experts(config: TransformerConfig, layer: int, expert: int, part: str) -> tuple[Origin, ...]:
    name = {"gate": "w1", "down": "w2", "up": "w3"}[part]
    shape = part_shape(config, config.hidden_width, part)
    return (Origin(f"model.layers.{layer}.block_sparse_moe.experts.{expert}.{name}.weight", shape),)


def mistral_from_hf(fields: Fields) -> LlamaConfig:
    window = fields.optional_count("sliding_window") if "sliding_window" in fields.values else 4096
    config = LlamaConfig.from_hf(fields)
    if not window:
        return config
    sliding = layers_of_kind(
        fields, "layer_types", "sliding_attention", ("full_attention",), config.layers, range(config.layers)
    )
    return replace(config, windows=tuple(window if layer in sliding else 0 for layer in range(config.layers)))


def mixtral_from_hf(fields: Fields) -> LlamaConfig:
    config = replace(
        LlamaConfig.from_hf(fields.with_defaults(rope_theta=1e6, rms_norm_eps=1e-5)),
        experts=fields.count("num_local_experts", 8, MAX_EXPERTS),
        top_k=fields.count("num_experts_per_tok", 2),
    )
    return _windowed(config, fields.optional_count("sliding_window"))


def from_gguf(header: GgufHeader) -> LlamaConfig:
    config, fields = LlamaConfig.from_gguf(header, interleaved=True), header.fields
    if experts := fields.optional_count("expert_count", MAX_EXPERTS):
        feed_forward.require_plain_router(fields)
        config = replace(config, experts=experts, top_k=fields.uniform_count("expert_used_count"))
    return _windowed(config, fields.optional_count("attention.sliding_window"))


def _windowed(config: LlamaConfig, window: int) -> LlamaConfig:
    return replace(config, windows=(window,) * config.layers) if window else config


LLAMA = Family(
    model_type="llama",
    gguf_architecture="llama",
    config_class=LlamaConfig,
    config_from_hf=transformer.text_model(LlamaConfig.from_hf),
    config_from_gguf=from_gguf,
    weights=weights,
    layers=lambda config: feed_forward.layer_specs(config, attention.states(config, config.windows)),
    workload=lambda config: transformer.workload(config, attention.workload(config)),
    before_experts=before_experts,
    after_experts=transformer.add_experts,
    head=transformer.head,
    route=feed_forward.route,
)
MISTRAL = replace(LLAMA, model_type="mistral", config_from_hf=transformer.text_model(mistral_from_hf))
MIXTRAL = replace(
    LLAMA,
    model_type="mixtral",
    config_from_hf=transformer.text_model(mixtral_from_hf),
    weights=partial(weights, names=Names("block_sparse_moe.gate", mixtral_experts)),
)
FAMILIES = (LLAMA, MISTRAL, MIXTRAL)
