"""Granite MoE: Llama's attention, routed experts in every layer, and four multipliers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import ExpertOutputs, Ops
from colibri_jax.models import attention, feed_forward, transformer
from colibri_jax.models.family import (
    MAX_EXPERTS,
    Family,
    LayerOutput,
    LayerSpec,
    Params,
    Routed,
    StateArrays,
)
from colibri_jax.models.feed_forward import Names, stacked
from colibri_jax.models.header import Fields, GgufHeader
from colibri_jax.models.transformer import TransformerConfig
from colibri_jax.models.weights import Origin, Weight


@dataclass(frozen=True, kw_only=True)
class GraniteConfig(TransformerConfig):
    residual_scale: float = 1.0  # On all that a layer adds to the residual stream.


def before_experts(
    ops: Ops, config: GraniteConfig, spec: LayerSpec, params: Params, x: Activations, kv: StateArrays, batch: Batch
) -> LayerOutput:
    normed = ops.rms_norm(x, params["attn_norm"], config.norm_epsilon)
    attended, kv = attention.attend(ops, config, params, normed, kv, batch)
    x = ops.add_scaled(x, attended, config.residual_scale)
    return LayerOutput(x, kv, feed_forward.route(ops, config, params, x, batch))


def after_experts(
    ops: Ops, config: GraniteConfig, x: Activations, routed: Routed, outputs: ExpertOutputs
) -> Activations:
    return ops.combine(x, outputs, routed.routing.weights, config.residual_scale)


def weights(config: GraniteConfig) -> Iterator[Weight]:
    names = Names("block_sparse_moe.router.layer", expert_origins)
    yield from transformer.outer_weights(config)
    for layer in range(config.layers):
        yield attention.input_norm_weight(config, layer)
        yield from attention.weights(config, layer)
        yield from feed_forward.weights(config, layer, names)


def expert_origins(config: TransformerConfig, layer: int, expert: int, part: str) -> tuple[Origin, ...]:
    prefix = f"model.layers.{layer}.block_sparse_moe"
    return (stacked(f"{prefix}.input_linear.weight", f"{prefix}.output_linear.weight", config, expert, part),)


def from_hf(fields: Fields) -> GraniteConfig:
    return replace(
        GraniteConfig.from_hf(fields),
        experts=fields.count("num_local_experts", 8, most=MAX_EXPERTS),
        top_k=fields.count("num_experts_per_tok", 2),
        attention_scale=fields.number("attention_multiplier", 1.0),
        embedding_scale=fields.number("embedding_multiplier", 1.0),
        residual_scale=fields.number("residual_multiplier", 1.0),
        logit_scale=1 / fields.number("logits_scaling", 1.0),
    )


def from_gguf(header: GgufHeader) -> GraniteConfig:
    config, fields = GraniteConfig.from_gguf(header, interleaved=True), header.fields
    return replace(
        config,
        experts=fields.count("expert_count", most=MAX_EXPERTS),
        top_k=fields.count("expert_used_count"),
        attention_scale=fields.number("attention.scale", config.attention_scale),
        embedding_scale=fields.number("embedding_scale", 1.0),
        residual_scale=fields.number("residual_scale", 1.0),
        logit_scale=1 / fields.number("logit_scale", 1.0),
    )


GRANITE_MOE = Family(
    model_type="granitemoe",
    gguf_architecture="granitemoe",
    config_class=GraniteConfig,
    config_from_hf=transformer.text_model(from_hf),
    config_from_gguf=from_gguf,
    weights=weights,
    layers=lambda config: feed_forward.layer_specs(config, attention.states(config)),
    workload=lambda config: transformer.workload(config, attention.workload(config)),
    before_experts=before_experts,
    after_experts=after_experts,
    head=transformer.head,
    route=feed_forward.route,
)
FAMILIES = (GRANITE_MOE,)
