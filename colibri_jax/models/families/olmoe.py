"""OLMoE has Qwen's layer, with one norm over all of a token's queries and one over its keys.

Its experts' weights are not rescaled.
"""

from dataclasses import replace

from colibri_jax.kernels.operands import Router
from colibri_jax.models import feed_forward, mixture, transformer
from colibri_jax.models.families import qwen
from colibri_jax.models.family import MAX_EXPERTS
from colibri_jax.models.header import Fields, GgufHeader, require


def from_hf(fields: Fields) -> qwen.QwenConfig:
    require(fields, "clip_qkv", (None,))
    return replace(
        qwen.QwenConfig.from_hf(fields.with_defaults(rms_norm_eps=1e-5)),
        qk_norm="whole",
        experts=fields.count("num_experts", 64, MAX_EXPERTS),
        top_k=fields.count("num_experts_per_tok", 8),
        router=Router(normalizes=bool(fields.get("norm_topk_prob"))),
    )


def from_gguf(header: GgufHeader) -> qwen.QwenConfig:
    feed_forward.require_softmax_router(header.fields)
    require(header.fields, "attention.clamp_kqv", (0,))
    config = mixture.with_gguf_experts(qwen.QwenConfig.from_gguf(header), header)
    return replace(config, qk_norm="whole", router=Router(normalizes=False))


OLMOE = replace(
    qwen.QWEN3_MOE,
    model_type="olmoe",
    gguf_architecture="olmoe",
    config_from_hf=transformer.text_model(from_hf),
    config_from_gguf=from_gguf,
)
FAMILIES = (OLMOE,)
