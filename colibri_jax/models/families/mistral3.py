"""Mistral Small 3, Ministral 3 and Devstral 2: Mistral's layer, with queries that grow with their position."""

import math
from dataclasses import dataclass, replace

import jax.numpy as jnp

from colibri_jax.kernels.backend import Workload
from colibri_jax.kernels.formulas import log1p
from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models import feed_forward, transformer
from colibri_jax.models.families import llama
from colibri_jax.models.family import Family, LayerOutput, LayerSpec, Params, StateArrays
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.mixers import attention
from colibri_jax.models.rope import rope_parameters

USUAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


@dataclass(frozen=True, kw_only=True)
class Mistral3Config(llama.LlamaConfig):
    # After n whole periods, a query is 1 + growth * log(1 + n) times as large.
    query_growth: float = 0.0
    growth_period: int = 1


def before_experts(
    ops: Ops, config: Mistral3Config, spec: LayerSpec, params: Params, x: Activations, kv: StateArrays, batch: Batch
) -> LayerOutput:
    def grown(queries: Activations) -> Activations:
        periods = (jnp.maximum(batch.positions, 0) // config.growth_period).astype(jnp.float32)
        scales = ops.map(lambda count: log1p(count) * config.query_growth + 1, periods[:, None])
        return ops.map(lambda query, scale: query * scale, queries, scales)

    normed = ops.rms_norm(x, params["attn_norm"], config.norm_epsilon)
    scaling = grown if config.query_growth else None
    attended, kv = attention.attend(
        ops, config, params, normed, kv, batch, window=spec.state.window, scale_queries=scaling
    )
    x = ops.add_scaled(x, attended, 1.0)
    return LayerOutput(ops.add_scaled(x, feed_forward.dense(ops, config, params, x, batch), 1.0), kv)


def workload(config: Mistral3Config) -> Workload:
    mixer = attention.workload(config)
    grown_queries = config.heads * config.head_width
    return transformer.workload(config, replace(mixer, layer_floats=mixer.layer_floats + grown_queries))


def from_hf(fields: Fields) -> Mistral3Config:
    require(fields, "model_type", ("ministral3", "mistral"))
    if fields.get("model_type", "mistral") == "mistral":
        return Mistral3Config(**vars(llama.mistral_from_hf(fields)))
    fields = fields.with_defaults(
        head_dim=128, rms_norm_eps=1e-5, max_position_embeddings=262144, sliding_window=0, rope_parameters=USUAL_ROPE
    )
    config = Mistral3Config(**vars(llama.mistral_from_hf(fields)))
    return _growing(config, rope_parameters(fields), "llama_4_scaling_beta", "original_max_position_embeddings")


def from_gguf(header: GgufHeader) -> Mistral3Config:
    fields = header.fields
    require(fields, "expert_count", (0,))
    config = Mistral3Config(**vars(llama.from_gguf(header)))
    if fields.get(key := "rope.scaling.yarn_log_multiplier") and fields.get("rope.scaling.type") == "yarn":
        damping = 1 + 0.1 * fields.number(key) * math.log(max(fields.number("rope.scaling.factor", 1.0), 1))
        config = replace(config, rope=replace(config.rope, gain=config.rope.gain / damping))
    return _growing(config, fields, "attention.temperature_scale", "rope.scaling.original_context_length")


def _growing(config: Mistral3Config, fields: Fields, growth_key: str, period_key: str) -> Mistral3Config:
    if not fields.get(growth_key):
        return config
    period = fields.count(period_key, config.max_context)
    return replace(config, query_growth=fields.number(growth_key), growth_period=period)


MINISTRAL3 = Family(
    model_type="ministral3",
    gguf_architecture="mistral3",
    other_model_types=("mistral3",),
    config_class=Mistral3Config,
    config_from_hf=transformer.text_model(from_hf),
    config_from_gguf=from_gguf,
    weights=llama.weights,
    layers=llama.LLAMA.layers,
    workload=workload,
    before_experts=before_experts,
    head=transformer.head,
)
FAMILIES = (MINISTRAL3,)
