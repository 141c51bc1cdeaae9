"""Qwen2, with biases on its queries, keys and values; Qwen3, with norms on its heads; and Qwen3's mixture."""

from dataclasses import replace

from colibri_jax.kernels.operands import Router
from colibri_jax.models import decoder
from colibri_jax.models.config import MAX_EXPERTS, Config, config_from_gguf, config_from_hf, layers_of_kind
from colibri_jax.models.header import Fields, GgufHeader


def qwen2_from_hf(fields: Fields) -> Config:
    return replace(_windowed(fields, fields.get("max_window_layers", 28)), qkv_bias=True, attention_bias=False)


def qwen3_from_hf(fields: Fields) -> Config:
    return replace(_windowed(fields.with_defaults(head_dim=128), fields.get("max_window_layers", 28)), qk_norm="head")


def moe_from_hf(fields: Fields) -> Config:
    return with_experts(replace(_windowed(fields, 0), qk_norm="head"), fields)


def with_experts(config: Config, fields: Fields) -> Config:
    step, dense = fields.count("decoder_sparse_step", 1), fields.items("mlp_only_layers", int)
    return replace(
        config,
        experts=fields.count("num_experts", fields.get("num_local_experts"), MAX_EXPERTS),
        top_k=fields.count("num_experts_per_tok"),
        hidden_width=fields.count("moe_intermediate_size"),
        dense_width=config.hidden_width,
        dense_layers=tuple(index for index in range(config.layers) if index in dense or (index + 1) % step),
        router=Router(normalizes=bool(fields.get("norm_topk_prob"))),
    )


def from_gguf(header: GgufHeader) -> Config:
    config = config_from_gguf(header)
    return config.with_gguf_experts(header) if header.fields.get("expert_count") else config


def _windowed(fields: Fields, first: object) -> Config:
    config = config_from_hf(fields)
    if not (fields.get("use_sliding_window") and (window := fields.optional_count("sliding_window"))):
        return config
    usual = range(first, config.layers) if isinstance(first, int) else ()
    sliding = layers_of_kind(fields, "layer_types", "sliding_attention", config.layers, usual)
    return replace(config, windows=tuple(window * (index in sliding) for index in range(config.layers)))


FAMILIES = (
    decoder.family("qwen2", "qwen2", qwen2_from_hf, from_gguf),
    decoder.family("qwen3", "qwen3", qwen3_from_hf, from_gguf),
    decoder.family("qwen3_moe", "qwen3moe", moe_from_hf, from_gguf),
)
