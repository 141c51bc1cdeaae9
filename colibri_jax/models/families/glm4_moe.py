"""GLM-4.5 to 4.7: DeepSeek's experts, with grouped-query attention that turns half of each head."""

from dataclasses import dataclass, replace
from functools import partial

from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models import feed_forward, mixture, transformer
from colibri_jax.models.families import deepseek, qwen
from colibri_jax.models.family import (
    Family,
    LayerOutput,
    LayerSpec,
    Params,
    StateArrays,
)
from colibri_jax.models.feed_forward import Names
from colibri_jax.models.header import Fields, GgufHeader
from colibri_jax.models.mixers import attention
from colibri_jax.models.mixture import MixtureConfig


@dataclass(frozen=True, kw_only=True)
class GlmConfig(MixtureConfig):
    """It needs no field of its own."""


def before_experts(
    ops: Ops, config: GlmConfig, spec: LayerSpec, params: Params, x: Activations, kv: StateArrays, batch: Batch
) -> LayerOutput:
    normed = ops.rms_norm(x, params["attn_norm"], config.norm_epsilon)
    attended, kv = attention.attend(ops, config, params, normed, kv, batch)
    x = ops.add_scaled(x, attended, 1.0)
    x, routed = mixture.dense_or_routed(ops, config, spec, params, x, batch)
    return LayerOutput(x, kv, routed)


def from_hf(fields: Fields) -> GlmConfig:
    fields = fields.with_defaults(partial_rotary_factor=0.5, rms_norm_eps=1e-5, first_k_dense_replace=1)
    config = deepseek.with_experts(GlmConfig.from_hf(fields), fields)
    qk_norm = "head" if fields.get("use_qk_norm") else None
    return replace(config, qkv_bias=config.attention_bias, attention_bias=False, qk_norm=qk_norm)


def from_gguf(header: GgufHeader) -> GlmConfig:
    return deepseek.with_gguf_experts(GlmConfig.from_gguf(header), header)


GLM4_MOE = Family(
    model_type="glm4_moe",
    gguf_architecture="glm4moe",
    config_class=GlmConfig,
    config_from_hf=transformer.text_model(from_hf),
    config_from_gguf=from_gguf,
    weights=partial(qwen.weights, names=Names(gguf_norm="post_attention_norm")),
    layers=lambda config: feed_forward.layer_specs(config, attention.states(config)),
    workload=lambda config: transformer.workload(config, attention.workload(config)),
    before_experts=before_experts,
    after_experts=transformer.add_experts,
    head=transformer.head,
    route=feed_forward.route,
)
FAMILIES = (GLM4_MOE,)
