"""Granite MoE: Llama's attention, routed experts in every layer, and four multipliers."""

from dataclasses import replace

from colibri_jax.models import decoder
from colibri_jax.models.config import MAX_EXPERTS, Config, config_from_gguf, config_from_hf
from colibri_jax.models.feed_forward import Names, stacked
from colibri_jax.models.header import Fields, GgufHeader
from colibri_jax.models.weights import Origin


def from_hf(fields: Fields) -> Config:
    return replace(
        config_from_hf(fields),
        experts=fields.count("num_local_experts", 8, most=MAX_EXPERTS),
        top_k=fields.count("num_experts_per_tok", 2),
        attention_scale=fields.number("attention_multiplier", 1.0),
        embedding_scale=fields.number("embedding_multiplier", 1.0),
        residual_scale=fields.number("residual_multiplier", 1.0),
        logit_scale=1 / fields.number("logits_scaling", 1.0),
    )


def from_gguf(header: GgufHeader) -> Config:
    config, fields = config_from_gguf(header, interleaved=True), header.fields
    return replace(
        config,
        experts=fields.count("expert_count", most=MAX_EXPERTS),
        top_k=fields.count("expert_used_count"),
        attention_scale=fields.number("attention.scale", config.attention_scale),
        embedding_scale=fields.number("embedding_scale", 1.0),
        residual_scale=fields.number("residual_scale", 1.0),
        logit_scale=1 / fields.number("logit_scale", 1.0),
    )


def expert_origins(config: Config, layer: int, expert: int, part: str) -> tuple[Origin, ...]:
    prefix = f"model.layers.{layer}.block_sparse_moe"
    return (stacked(f"{prefix}.input_linear.weight", f"{prefix}.output_linear.weight", config, expert, part),)


_NAMES = Names("block_sparse_moe.router.layer", expert_origins)

FAMILIES = (decoder.family("granitemoe", "granitemoe", from_hf, from_gguf, _NAMES),)
