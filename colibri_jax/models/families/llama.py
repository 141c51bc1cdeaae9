"""Llama, Mistral and Mixtral. GGUF files all three under Llama's architecture."""

from dataclasses import replace

from colibri_jax.models import decoder
from colibri_jax.models.config import MAX_EXPERTS, Config, config_from_gguf, config_from_hf
from colibri_jax.models.feed_forward import Names, part_shape
from colibri_jax.models.header import Fields, GgufHeader
from colibri_jax.models.weights import Origin


def from_gguf(header: GgufHeader) -> Config:
    config, fields = config_from_gguf(header, interleaved=True), header.fields
    if experts := fields.optional_count("expert_count", MAX_EXPERTS):
        config = replace(config, experts=experts, top_k=fields.count("expert_used_count"))
    return _windowed(config, fields.optional_count("attention.sliding_window"))


def mistral_from_hf(fields: Fields) -> Config:
    return _windowed(
        config_from_hf(fields), fields.optional_count("sliding_window") if "sliding_window" in fields.values else 4096
    )


def mixtral_from_hf(fields: Fields) -> Config:
    config = config_from_hf(fields.with_defaults(rope_theta=1e6, rms_norm_eps=1e-5))
    config = replace(
        config, experts=fields.count("num_local_experts", 8, MAX_EXPERTS), top_k=fields.count("num_experts_per_tok", 2)
    )
    return _windowed(config, fields.optional_count("sliding_window"))


def mixtral_experts(config: Config, layer: int, expert: int, part: str) -> tuple[Origin, ...]:
    name = {"gate": "w1", "down": "w2", "up": "w3"}[part]
    shape = part_shape(config, config.hidden_width, part)
    return (Origin(f"model.layers.{layer}.block_sparse_moe.experts.{expert}.{name}.weight", shape),)


def _windowed(config: Config, window: int) -> Config:
    return replace(config, windows=(window,) * config.layers) if window else config


FAMILIES = (
    decoder.family("llama", "llama", config_from_hf, from_gguf),
    decoder.family("mistral", "llama", mistral_from_hf, from_gguf),
    decoder.family("mixtral", "llama", mixtral_from_hf, from_gguf, Names("block_sparse_moe.gate", mixtral_experts)),
)
