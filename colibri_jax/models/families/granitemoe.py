"""Granite 3: Llama's layer and four multipliers. It is dense, or has routed experts and perhaps a shared one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import ExpertOutputs, Ops
from colibri_jax.models import feed_forward, mixture, transformer
from colibri_jax.models.family import MAX_EXPERTS, Family, LayerOutput, LayerSpec, Params, Routed, StateArrays
from colibri_jax.models.feed_forward import Names, stacked
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.mixers import attention
from colibri_jax.models.mixture import MixtureConfig
from colibri_jax.models.reading.spellings import with_network_width
from colibri_jax.models.transformer import TransformerConfig
from colibri_jax.models.weights import Origin, Weight


@dataclass(frozen=True, kw_only=True)
class GraniteConfig(MixtureConfig):
    residual_scale: float = 1.0  # On all that a layer adds to the residual stream.


C = TypeVar("C", bound=GraniteConfig)


def before_experts(
    ops: Ops, config: GraniteConfig, spec: LayerSpec, params: Params, x: Activations, kv: StateArrays, batch: Batch
) -> LayerOutput:
    normed = ops.rms_norm(x, params["attn_norm"], config.norm_epsilon)
    attended, kv = attention.attend(ops, config, params, normed, kv, batch)
    x = ops.add_scaled(x, attended, config.residual_scale)
    x, routed = mixture.dense_or_routed(ops, config, spec, params, x, batch, config.residual_scale)
    return LayerOutput(x, kv, routed)


def after_experts(
    ops: Ops, config: GraniteConfig, x: Activations, routed: Routed, outputs: ExpertOutputs
) -> Activations:
    return ops.combine(x, outputs, routed.routing.weights, config.residual_scale)


def weights(config: GraniteConfig) -> Iterator[Weight]:
    yield from transformer.outer_weights(config)
    for layer in range(config.layers):
        yield attention.input_norm_weight(config, layer)
        yield from attention.weights(config, layer)
        yield from feed_forward.weights(config, layer, NAMES)
        if config.shared_width:
            yield from shared_network_weights(config, layer, config.shared_width, mixture.SHARED)


def expert_origins(config: TransformerConfig, layer: int, expert: int, part: str) -> tuple[Origin, ...]:
    prefix = f"model.layers.{layer}.block_sparse_moe"
    return (stacked(f"{prefix}.input_linear.weight", f"{prefix}.output_linear.weight", config, expert, part),)


NAMES = Names("block_sparse_moe.router.layer", expert_origins)


def shared_network_weights(config: GraniteConfig, layer: int, hidden: int, suffix: str = "") -> Iterator[Weight]:
    """Safetensors have its gate above its up, in one tensor."""
    prefix = f"model.layers.{layer}.shared_mlp"
    gate = Origin(f"{prefix}.input_linear.weight", (2 * hidden, config.width))
    down = Origin(f"{prefix}.output_linear.weight", (config.width, hidden))
    matrices = feed_forward.network_weights(replace(config, mlp_bias=False), layer, hidden, suffix=suffix)
    for weight, origin in zip(matrices, (gate, gate._replace(first_row=hidden), down), strict=True):
        yield weight.found_at("safetensors", origin)


def dense_from_hf(fields: Fields) -> GraniteConfig:
    return with_multipliers(GraniteConfig.from_hf(fields), fields)


def moe_from_hf(fields: Fields) -> GraniteConfig:
    return with_experts(dense_from_hf(fields), fields)


def shared_from_hf(fields: Fields) -> GraniteConfig:
    return replace(moe_from_hf(fields), shared_width=fields.optional_count("shared_intermediate_size"))


def with_multipliers(config: C, fields: Fields) -> C:
    return replace(
        config,
        attention_scale=fields.number("attention_multiplier", 1.0),
        embedding_scale=fields.number("embedding_multiplier", 1.0),
        residual_scale=fields.number("residual_multiplier", 1.0),
        logit_scale=1 / fields.number("logits_scaling", 1.0),
    )


def with_experts(config: C, fields: Fields) -> C:
    experts = fields.count("num_local_experts", 8, most=MAX_EXPERTS)
    return replace(config, experts=experts, top_k=fields.count("num_experts_per_tok", 2))


def from_gguf(header: GgufHeader) -> GraniteConfig:
    """Granite 4 without Mamba layers has these architectures too."""
    require(header.fields, "rope.scaling.finetuned", (True,))  # Granite's switch for rotation.
    header = with_network_width(header)
    config, fields = GraniteConfig.from_gguf(header, interleaved=True), header.fields
    if fields.get("expert_count"):
        feed_forward.require_softmax_router(fields)
        config = replace(mixture.with_gguf_experts(config, header), dense_width=0, dense_layers=())
    return replace(
        config,
        attention_scale=fields.number("attention.scale", config.attention_scale),
        embedding_scale=fields.number("embedding_scale", 1.0),
        residual_scale=fields.number("residual_scale", 1.0),
        logit_scale=1 / fields.number("logit_scale", 1.0),
    )


GRANITE_MOE = Family(
    model_type="granitemoe",
    gguf_architecture="granitemoe",
    config_class=GraniteConfig,
    config_from_hf=transformer.text_model(moe_from_hf),
    config_from_gguf=from_gguf,
    weights=weights,
    layers=lambda config: feed_forward.layer_specs(config, attention.states(config)),
    workload=lambda config: transformer.workload(config, attention.workload(config)),
    before_experts=before_experts,
    after_experts=after_experts,
    head=transformer.head,
    route=feed_forward.route,
)
GRANITE_MOE_SHARED = replace(
    GRANITE_MOE, model_type="granitemoeshared", config_from_hf=transformer.text_model(shared_from_hf)
)
GRANITE = replace(
    GRANITE_MOE, model_type="granite", gguf_architecture="granite", config_from_hf=transformer.text_model(dense_from_hf)
)
FAMILIES = (GRANITE_MOE, GRANITE_MOE_SHARED, GRANITE)
