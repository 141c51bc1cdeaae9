"""OLMoE: one norm over all of a token's queries and one over its keys, and experts whose weights are not rescaled."""

from dataclasses import replace

from colibri_jax.kernels.operands import Router
from colibri_jax.models import decoder
from colibri_jax.models.config import MAX_EXPERTS, Config, config_from_gguf, config_from_hf
from colibri_jax.models.header import Fields, GgufHeader, require


def from_hf(fields: Fields) -> Config:
    require(fields, "clip_qkv", (None,))
    return replace(
        config_from_hf(fields.with_defaults(rms_norm_eps=1e-5)),
        qk_norm="whole",
        experts=fields.count("num_experts", 64, MAX_EXPERTS),
        top_k=fields.count("num_experts_per_tok", 8),
        router=Router(normalizes=bool(fields.get("norm_topk_prob"))),
    )


def from_gguf(header: GgufHeader) -> Config:
    require(header.fields, "attention.clamp_kqv", (0,))
    return replace(config_from_gguf(header).with_gguf_experts(header), qk_norm="whole", router=Router(normalizes=False))


FAMILIES = (decoder.family("olmoe", "olmoe", from_hf, from_gguf),)
