"""DeepSeek V3 and V3.2, and the Kimi and GLM models of their design.

They have latent attention, experts chosen by a sigmoid from the best groups, and shared experts. Some add an indexer.
"""

import math
from dataclasses import replace
from functools import partial

from colibri_jax.errors import ModelError
from colibri_jax.kernels.operands import Router
from colibri_jax.models import decoder
from colibri_jax.models.config import (
    MAX_EXPERTS,
    Config,
    Indexer,
    Latent,
    config_from_gguf,
    config_from_hf,
    layers_of_kind,
)
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.rope import rope_parameters

SIGMOID = 2  # GGUF's number for that gating function.


def with_experts(config: Config, fields: Fields) -> Config:
    require(fields, "scoring_func", ("sigmoid",))
    require(fields, "moe_layer_freq", (1,))
    hidden, leading = fields.count("moe_intermediate_size"), range(fields.optional_count("first_k_dense_replace"))
    groups = fields.count("n_group", 1), fields.count("topk_group", 1)
    return replace(
        config,
        experts=fields.count("n_routed_experts", most=MAX_EXPERTS),
        top_k=fields.count("num_experts_per_tok"),
        hidden_width=hidden,
        dense_width=config.hidden_width,
        dense_layers=layers_of_kind(fields, "mlp_layer_types", "dense", config.layers, leading),
        shared_width=hidden * fields.optional_count("n_shared_experts"),
        router=Router(
            bool(fields.get("norm_topk_prob", True)), fields.number("routed_scaling_factor", 1.0), True, *groups
        ),
    )


def with_gguf_experts(config: Config, header: GgufHeader) -> Config:
    fields = header.fields
    require(fields, "expert_gating_func", (SIGMOID,))
    groups = fields.count("expert_group_count", 1), fields.count("expert_group_used_count", 1)
    router = Router(bool(fields.get("expert_weights_norm")), fields.number("expert_weights_scale", 1.0), True, *groups)
    return replace(config.with_gguf_experts(header), router=router)


def from_hf(fields: Fields, leading_dense: int = 3) -> Config:
    turned = fields.count("qk_rope_head_dim")
    own = Fields({**fields.values, "head_dim": turned, "num_key_value_heads": 1}, fields.where)
    config = with_experts(config_from_hf(own), fields.with_defaults(first_k_dense_replace=leading_dense))
    latent = Latent(fields.optional_count("q_lora_rank"), fields.count("kv_lora_rank"), fields.count("v_head_dim"))
    scaling = rope_parameters(fields)
    strength = 0.1 * scaling.number("mscale_all_dim") if scaling.get("mscale_all_dim") else 0
    head_width = turned + fields.count("qk_nope_head_dim")
    rope = replace(config.rope, interleaved=bool(fields.get("rope_interleave", True)))
    scale = _scale(head_width, strength, scaling.number("factor", 1.0))
    return replace(config, latent=latent, head_width=head_width, rope=rope, attention_scale=scale)


def from_gguf(header: GgufHeader) -> Config:
    """Newer files give the compressed sizes as the keys' and values', and the heads' own under other names."""
    fields = header.fields
    head_width, value_width = (
        fields.count(f"attention.{kind}_length_mla", fields.get(f"attention.{kind}_length"))
        for kind in ("key", "value")
    )
    plain = {"attention.key_length": head_width, "attention.value_length": head_width, "attention.head_count_kv": 1}
    config = config_from_gguf(
        replace(header, fields=Fields({**fields.values, **plain}, fields.where)), interleaved=True
    )
    latent = Latent(fields.optional_count("attention.q_lora_rank"), fields.count("attention.kv_lora_rank"), value_width)
    config = replace(with_gguf_experts(config, header), latent=latent)
    if not fields.get(key := "rope.scaling.yarn_log_multiplier"):
        return config
    scale = _scale(head_width, fields.number(key), fields.number("rope.scaling.factor", 1.0))
    return replace(config, attention_scale=scale, rope=replace(config.rope, gain=1.0))


def sparse_from_hf(fields: Fields, interleaved: bool) -> Config:
    _refuse_shared("shared" in fields.items("indexer_types", str) or fields.get("index_topk_freq", 1) != 1, fields)
    _refuse_shared("S" in str(fields.get("index_topk_pattern")).upper(), fields)
    sizes = map(fields.count, ("index_n_heads", "index_head_dim", "index_topk"))
    return replace(from_hf(fields), indexer=Indexer(next(sizes), next(sizes), next(sizes), interleaved))


def sparse_from_gguf(header: GgufHeader, interleaved: bool) -> Config:
    config, fields = from_gguf(header), header.fields
    _refuse_shared(
        any(f"blk.{index}.indexer.proj.weight" not in header.shapes for index in range(config.layers)), fields
    )
    _refuse_shared(not all(fields.items("attention.indexer.types", bool)), fields)
    heads, width, top_k = (fields.count(f"attention.indexer.{key}") for key in ("head_count", "key_length", "top_k"))
    return replace(config, indexer=Indexer(heads, width, top_k, interleaved))


def _scale(head_width: int, strength: float, factor: float) -> float:
    """YaRN sharpens all of a head here, and not only the part that turns."""
    return head_width**-0.5 * (1 + strength * math.log(max(factor, 1))) ** 2


def _refuse_shared(is_shared: bool, fields: Fields) -> None:
    if is_shared:
        raise ModelError(f"{fields.where}: some layers reuse another's indexer, which is not supported.")


FAMILIES = (
    decoder.family("deepseek_v3", "deepseek2", from_hf, from_gguf),
    decoder.family("kimi_k2", "deepseek2", from_hf, from_gguf),
    decoder.family("glm4_moe_lite", "deepseek2", partial(from_hf, leading_dense=1), from_gguf),
    *(
        decoder.family(
            name, gguf, partial(sparse_from_hf, interleaved=pairs), partial(sparse_from_gguf, interleaved=pairs)
        )
        for name, gguf, pairs in (("deepseek_v32", "deepseek32", False), ("glm_moe_dsa", "glm-dsa", True))
    ),
)
