"""DeepSeek V3 and V3.2, and the Kimi and GLM models of their design.

They have latent attention, experts chosen by a sigmoid from the best groups, and shared experts. Some add an indexer.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from colibri_jax.errors import ModelError
from colibri_jax.kernels.operands import Activations, Batch, Router
from colibri_jax.kernels.ops import Ops
from colibri_jax.models import attention, feed_forward, latent, mixture, transformer
from colibri_jax.models.family import (
    MAX_EXPERTS,
    Family,
    LayerOutput,
    LayerSpec,
    Params,
    StateArrays,
)
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.latent import Indexer, Latent, LatentConfig
from colibri_jax.models.mixture import MixtureConfig
from colibri_jax.models.rope import rope_parameters
from colibri_jax.models.transformer import layers_of_kind
from colibri_jax.models.weights import Weight

SIGMOID = 2  # GGUF's number for that gating function.


@dataclass(frozen=True, kw_only=True)
class DeepSeekConfig(LatentConfig, MixtureConfig):
    """It needs no field but theirs."""


def before_experts(
    ops: Ops, config: DeepSeekConfig, spec: LayerSpec, params: Params, x: Activations, caches: StateArrays, batch: Batch
) -> LayerOutput:
    normed = ops.rms_norm(x, params["attn_norm"], config.norm_epsilon)
    attended, caches = latent.attend(ops, config, params, normed, caches, batch)
    x = ops.add_scaled(x, attended, 1.0)
    x, routed = mixture.dense_or_routed(ops, config, spec, params, x, batch)
    return LayerOutput(x, caches, routed)


def weights(config: DeepSeekConfig) -> Iterator[Weight]:
    yield from transformer.outer_weights(config)
    for layer in range(config.layers):
        yield attention.input_norm_weight(config, layer)
        yield from latent.weights(config, layer)
        yield from mixture.weights(config, layer)


def with_experts(config: mixture.C, fields: Fields) -> mixture.C:
    require(fields, "scoring_func", ("sigmoid",))
    require(fields, "moe_layer_freq", (1,))
    hidden, leading = fields.count("moe_intermediate_size"), range(fields.optional_count("first_k_dense_replace"))
    return replace(
        config,
        experts=fields.count("n_routed_experts", most=MAX_EXPERTS),
        top_k=fields.count("num_experts_per_tok"),
        hidden_width=hidden,
        dense_width=config.hidden_width,
        dense_layers=layers_of_kind(fields, "mlp_layer_types", "dense", config.layers, leading),
        shared_width=hidden * fields.optional_count("n_shared_experts"),
        router=Router(
            normalizes=bool(fields.get("norm_topk_prob", True)),
            scale=fields.number("routed_scaling_factor", 1.0),
            is_sigmoid=True,
            groups=fields.count("n_group", 1),
            kept_groups=fields.count("topk_group", 1),
        ),
    )


def with_gguf_experts(config: mixture.C, header: GgufHeader) -> mixture.C:
    fields = header.fields
    require(fields, "expert_gating_func", (SIGMOID,))
    router = Router(
        normalizes=bool(fields.get("expert_weights_norm")),
        scale=fields.number("expert_weights_scale", 1.0),
        is_sigmoid=True,
        groups=fields.count("expert_group_count", 1),
        kept_groups=fields.count("expert_group_used_count", 1),
    )
    return replace(mixture.with_gguf_experts(config, header), router=router)


def from_hf(fields: Fields, leading_dense: int = 3) -> DeepSeekConfig:
    rope_width = fields.count("qk_rope_head_dim")
    ranks = Latent(fields.optional_count("q_lora_rank"), fields.count("kv_lora_rank"), fields.count("v_head_dim"))
    rope_heads = Fields({**fields.values, "head_dim": rope_width, "num_key_value_heads": 1}, fields.where)
    config = DeepSeekConfig.from_hf(rope_heads, latent=ranks)
    config = with_experts(config, fields.with_defaults(first_k_dense_replace=leading_dense))
    scaling = rope_parameters(fields)
    strength = 0.1 * scaling.number("mscale_all_dim") if scaling.get("mscale_all_dim") else 0
    head_width = rope_width + fields.count("qk_nope_head_dim")
    rope = replace(config.rope, interleaved=bool(fields.get("rope_interleave", True)))
    scale = _attention_scale(head_width, strength, scaling.number("factor", 1.0))
    return replace(config, head_width=head_width, rope=rope, attention_scale=scale)


def from_gguf(header: GgufHeader) -> DeepSeekConfig:
    """Newer files give the compressed sizes as the keys' and values', and the heads' own under other names."""
    fields = header.fields
    head_width = fields.count("attention.key_length_mla", fields.get("attention.key_length"))
    value_width = fields.count("attention.value_length_mla", fields.get("attention.value_length"))
    ranks = Latent(fields.optional_count("attention.q_lora_rank"), fields.count("attention.kv_lora_rank"), value_width)
    heads = {"attention.key_length": head_width, "attention.value_length": head_width, "attention.head_count_kv": 1}
    with_heads = replace(header, fields=Fields({**fields.values, **heads}, fields.where))
    config = with_gguf_experts(DeepSeekConfig.from_gguf(with_heads, interleaved=True, latent=ranks), header)
    if not fields.get(key := "rope.scaling.yarn_log_multiplier"):
        return config
    scale = _attention_scale(head_width, fields.number(key), fields.number("rope.scaling.factor", 1.0))
    return replace(config, attention_scale=scale, rope=replace(config.rope, gain=1.0))


def sparse_from_hf(fields: Fields, interleaved: bool) -> DeepSeekConfig:
    if (
        "shared" in fields.items("indexer_types", str)
        or fields.get("index_topk_freq", 1) != 1
        or "S" in str(fields.get("index_topk_pattern")).upper()
    ):
        raise _shared_indexer_error(fields)
    config = from_hf(fields)
    heads, width, top_k = (fields.count(f"index_{key}") for key in ("n_heads", "head_dim", "topk"))
    return replace(config, indexer=Indexer(heads, width, top_k, interleaved))


def sparse_from_gguf(header: GgufHeader, interleaved: bool) -> DeepSeekConfig:
    config, fields = from_gguf(header), header.fields
    has_weights = all(f"blk.{layer}.indexer.proj.weight" in header.shapes for layer in range(config.layers))
    if not (has_weights and all(fields.items("attention.indexer.types", bool))):
        raise _shared_indexer_error(fields)
    heads, width, top_k = (fields.count(f"attention.indexer.{key}") for key in ("head_count", "key_length", "top_k"))
    return replace(config, indexer=Indexer(heads, width, top_k, interleaved))


def _attention_scale(head_width: int, strength: float, factor: float) -> float:
    """YaRN sharpens all of a head here, and not only the part that turns."""
    return head_width**-0.5 * (1 + strength * math.log(max(factor, 1))) ** 2


def _shared_indexer_error(fields: Fields) -> ModelError:
    return ModelError(f"{fields.where}: some layers reuse another's indexer, which is not supported.")


DEEPSEEK_V3 = Family(
    model_type="deepseek_v3",
    gguf_architecture="deepseek2",
    config_class=DeepSeekConfig,
    config_from_hf=transformer.text_model(from_hf),
    config_from_gguf=from_gguf,
    weights=weights,
    layers=lambda config: feed_forward.layer_specs(config, [latent.state(config)] * config.layers),
    workload=lambda config: transformer.workload(config, latent.workload(config)),
    before_experts=before_experts,
    after_experts=transformer.add_experts,
    head=transformer.head,
    route=feed_forward.route,
)


def _with_indexer(model_type: str, gguf_architecture: str, interleaved: bool) -> Family[DeepSeekConfig]:
    return replace(
        DEEPSEEK_V3,
        model_type=model_type,
        gguf_architecture=gguf_architecture,
        config_from_hf=transformer.text_model(partial(sparse_from_hf, interleaved=interleaved)),
        config_from_gguf=partial(sparse_from_gguf, interleaved=interleaved),
    )


FAMILIES = (
    DEEPSEEK_V3,
    replace(DEEPSEEK_V3, model_type="kimi_k2", other_model_types=("kimi_k25",)),
    replace(
        DEEPSEEK_V3,
        model_type="glm4_moe_lite",
        config_from_hf=transformer.text_model(partial(from_hf, leading_dense=1)),
    ),
    _with_indexer("deepseek_v32", "deepseek32", interleaved=False),
    _with_indexer("glm_moe_dsa", "glm-dsa", interleaved=True),
)
