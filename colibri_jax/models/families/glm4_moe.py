"""GLM-4.5 to 4.7: DeepSeek's experts, with grouped-query attention that turns half of each head."""

from dataclasses import replace

from colibri_jax.models import decoder
from colibri_jax.models.config import Config, config_from_gguf, config_from_hf
from colibri_jax.models.families import deepseek
from colibri_jax.models.feed_forward import Names
from colibri_jax.models.header import Fields, GgufHeader


def from_hf(fields: Fields) -> Config:
    fields = fields.with_defaults(partial_rotary_factor=0.5, rms_norm_eps=1e-5, first_k_dense_replace=1)
    config = deepseek.with_experts(config_from_hf(fields), fields)
    qk_norm = "head" if fields.get("use_qk_norm") else None
    return replace(config, qkv_bias=config.attention_bias, attention_bias=False, qk_norm=qk_norm)


def from_gguf(header: GgufHeader) -> Config:
    return deepseek.with_gguf_experts(config_from_gguf(header), header)


FAMILIES = (decoder.family("glm4_moe", "glm4moe", from_hf, from_gguf, Names(gguf_norm="post_attention_norm")),)
