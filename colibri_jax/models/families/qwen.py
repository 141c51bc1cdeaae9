"""Qwen2, with biases on its queries, keys and values; Qwen3, with norms on its heads; and Qwen3's mixture."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from colibri_jax.kernels.operands import Activations, Batch, Router
from colibri_jax.kernels.ops import Ops
from colibri_jax.models import feed_forward, mixture, transformer
from colibri_jax.models.family import (
    MAX_EXPERTS,
    Family,
    LayerOutput,
    LayerSpec,
    Params,
    StateArrays,
)
from colibri_jax.models.feed_forward import USUAL_NAMES, Names
from colibri_jax.models.header import Fields, GgufHeader
from colibri_jax.models.mixers import attention
from colibri_jax.models.mixture import MixtureConfig
from colibri_jax.models.reading.spellings import layers_of_kind
from colibri_jax.models.weights import Weight


@dataclass(frozen=True, kw_only=True)
class QwenConfig(MixtureConfig):
    windows: tuple[int, ...] = ()  # For each layer, if any has one.


def before_experts(
    ops: Ops, config: QwenConfig, spec: LayerSpec, params: Params, x: Activations, kv: StateArrays, batch: Batch
) -> LayerOutput:
    normed = ops.rms_norm(x, params["attn_norm"], config.norm_epsilon)
    attended, kv = attention.attend(ops, config, params, normed, kv, batch, window=spec.state.window)
    x = ops.add_scaled(x, attended, 1.0)
    x, routed = mixture.dense_or_routed(ops, config, spec, params, x, batch)
    return LayerOutput(x, kv, routed)


def weights(config: MixtureConfig, names: Names = USUAL_NAMES) -> Iterator[Weight]:
    yield from transformer.outer_weights(config)
    for layer in range(config.layers):
        yield attention.input_norm_weight(config, layer)
        yield from attention.weights(config, layer)
        yield from mixture.weights(config, layer, names)


def qwen2_from_hf(fields: Fields) -> QwenConfig:
    return replace(_windowed(fields, fields.get("max_window_layers", 28)), qkv_bias=True, attention_bias=False)


def qwen3_from_hf(fields: Fields) -> QwenConfig:
    return replace(_windowed(fields.with_defaults(head_dim=128), fields.get("max_window_layers", 28)), qk_norm="head")


def moe_from_hf(fields: Fields) -> QwenConfig:
    return with_experts(replace(_windowed(fields, 0), qk_norm="head"), fields)


def with_experts(config: mixture.C, fields: Fields) -> mixture.C:
    step, dense = fields.count("decoder_sparse_step", 1), fields.items("mlp_only_layers", int)
    return replace(
        config,
        experts=fields.count("num_experts", fields.get("num_local_experts"), MAX_EXPERTS),
        top_k=fields.count("num_experts_per_tok"),
        hidden_width=fields.count("moe_intermediate_size"),
        dense_width=config.hidden_width,
        dense_layers=tuple(layer for layer in range(config.layers) if layer in dense or (layer + 1) % step),
        router=Router(normalizes=bool(fields.get("norm_topk_prob"))),
    )


def from_gguf(header: GgufHeader) -> QwenConfig:
    feed_forward.require_plain_router(header.fields)
    config = QwenConfig.from_gguf(header)
    return mixture.with_gguf_experts(config, header) if header.fields.get("expert_count") else config


def _windowed(fields: Fields, first_windowed: object) -> QwenConfig:
    config = QwenConfig.from_hf(fields)
    window = fields.optional_count("sliding_window") if fields.get("use_sliding_window") else 0
    if not window:
        return config
    usual = range(first_windowed, config.layers) if isinstance(first_windowed, int) else ()
    sliding = layers_of_kind(fields, "layer_types", "sliding_attention", ("full_attention",), config.layers, usual)
    return replace(config, windows=tuple(window if layer in sliding else 0 for layer in range(config.layers)))


QWEN2 = Family(
    model_type="qwen2",
    gguf_architecture="qwen2",
    config_class=QwenConfig,
    config_from_hf=transformer.text_model(qwen2_from_hf),
    config_from_gguf=from_gguf,
    weights=weights,
    layers=lambda config: feed_forward.layer_specs(config, attention.states(config, config.windows)),
    workload=lambda config: transformer.workload(config, attention.workload(config)),
    before_experts=before_experts,
    after_experts=transformer.add_experts,
    head=transformer.head,
    route=feed_forward.route,
)
QWEN3 = replace(
    QWEN2, model_type="qwen3", gguf_architecture="qwen3", config_from_hf=transformer.text_model(qwen3_from_hf)
)
QWEN3_MOE = replace(
    QWEN2, model_type="qwen3_moe", gguf_architecture="qwen3moe", config_from_hf=transformer.text_model(moe_from_hf)
)
FAMILIES = (QWEN2, QWEN3, QWEN3_MOE)
