"""DeepSeek V3 and V3.2, and the Kimi and GLM models of their design.

They have latent attention, experts chosen by a sigmoid from the best groups, and shared experts. Some add an indexer.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial

from colibri_jax.errors import ModelError
from colibri_jax.kernels.operands import Activations, Batch, Router
from colibri_jax.kernels.ops import Ops
from colibri_jax.models import feed_forward, mixture, transformer
from colibri_jax.models.family import (
    MAX_EXPERTS,
    Family,
    LayerOutput,
    LayerSpec,
    Params,
    StateArrays,
)
from colibri_jax.models.feed_forward import SIGMOID
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.mixers import attention, latent
from colibri_jax.models.mixers.latent import Indexer, Latent, LatentConfig
from colibri_jax.models.mixture import MixtureConfig
from colibri_jax.models.reading.spellings import layers_of_kind
from colibri_jax.models.rope import rope_parameters
from colibri_jax.models.weights import Weight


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
        dense_layers=layers_of_kind(fields, "mlp_layer_types", "dense", ("sparse",), config.layers, leading),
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
    config = _with_heads_of(rope_width, fields.with_defaults(first_k_dense_replace=leading_dense))
    scaling = rope_parameters(fields)
    strength = 0.1 * scaling.number("mscale_all_dim") if scaling.get("mscale_all_dim") else 0
    head_width = rope_width + fields.count("qk_nope_head_dim")
    rope = replace(config.rope, interleaved=bool(fields.get("rope_interleave", True)))
    scale = _attention_scale(head_width, strength, scaling.number("factor", 1.0))
    return replace(config, head_width=head_width, rope=rope, attention_scale=scale)


def from_gguf(header: GgufHeader) -> DeepSeekConfig:
    """Newer files give the compressed sizes as the keys' and values', and the heads' own under other names."""
    fields = header.fields
    _refuse_softmax_router(header)
    head_width = fields.count("attention.key_length_mla", fields.get("attention.key_length"))
    value_width = fields.count("attention.value_length_mla", fields.get("attention.value_length"))
    ranks = Latent(fields.optional_count("attention.q_lora_rank"), fields.count("attention.kv_lora_rank"), value_width)
    heads = {"attention.key_length": head_width, "attention.value_length": head_width, "attention.head_count_kv": 1}
    config = with_gguf_experts(
        DeepSeekConfig.from_gguf(header.overridden(heads), interleaved=True, latent=ranks), header
    )
    if not fields.get(key := "rope.scaling.yarn_log_multiplier"):
        return config
    scale = _attention_scale(head_width, fields.number(key), fields.number("rope.scaling.factor", 1.0))
    return replace(config, attention_scale=scale, rope=replace(config.rope, gain=1.0))


def lite_from_gguf(header: GgufHeader) -> DeepSeekConfig:
    """Ollama's files have the two pairs of sizes the other way round."""
    own_sizes = {key: value for key, value in header.fields.values.items() if not key.endswith("_length_mla")}
    return from_gguf(replace(header, fields=Fields(own_sizes, header.fields.where)))


def unrotated_from_hf(fields: Fields) -> DeepSeekConfig:
    """For a model whose attention knows no positions."""
    require(fields, "mla_use_nope", (True,))
    shared_width = fields.optional_count("qk_rope_head_dim")
    config = _with_heads_of(shared_width + fields.count("qk_nope_head_dim"), fields)
    return replace(config, rope=latent.no_rotation(shared_width))


def unrotated_from_gguf(header: GgufHeader) -> DeepSeekConfig:
    fields = header.fields
    without_rope = {key: value for key, value in fields.values.items() if not key.startswith("rope.")}
    config = from_gguf(replace(header, fields=Fields(without_rope, fields.where)))
    return replace(config, rope=latent.no_rotation(fields.optional_count("rope.dimension_count", config.head_width)))


def sharing_layers_from_hf(fields: Fields, layers: int) -> tuple[int, ...]:
    """Those that have no indexer, and take the choice of the last layer that has one."""
    pattern = fields.get("index_topk_pattern")
    if fields.get("indexer_types") is not None:
        kinds = fields.items("indexer_types", str)
    elif isinstance(pattern, str):
        kinds = [{"F": "full", "S": "shared"}.get(letter, letter) for letter in pattern[:layers]]
    elif pattern is not None:
        kinds = fields.items("index_topk_pattern", str)
    else:
        offset = fields.with_defaults(index_skip_topk_offset=2).optional_count("index_skip_topk_offset")
        return scheduled_sharing(layers, fields.optional_count("index_topk_freq") or 1, offset)
    if len(kinds) < layers or not {*kinds} <= {"full", "shared"}:
        raise ModelError(
            f"{fields.where}: indexer_types or index_topk_pattern must call each of {layers} layers full or shared."
        )
    return tuple(layer for layer in range(layers) if kinds[layer] == "shared")


def scheduled_sharing(layers: int, period: int, offset: int) -> tuple[int, ...]:
    """The first `offset` layers have an indexer, and from then on one in every `period`."""
    return tuple(layer for layer in range(layers) if max(layer - offset + 1, 0) % period)


def sharing_layers_from_gguf(header: GgufHeader, layers: int) -> tuple[int, ...]:
    """Some files keep unused copies of an indexer in these layers, so a list of them comes first."""
    if has_indexer := header.fields.items("attention.indexer.types", bool):
        return tuple(layer for layer, has in enumerate(has_indexer[:layers]) if not has)
    return tuple(layer for layer in range(layers) if f"blk.{layer}.indexer.proj.weight" not in header.shapes)


def refuse_sharing(fields: Fields, sharing_layers: Collection[int]) -> None:
    if sharing_layers:
        raise ModelError(f"{fields.where}: some layers reuse another's indexer, which only glm_moe_dsa models may.")


def sparse_from_hf(fields: Fields) -> DeepSeekConfig:
    config = from_hf(fields)
    refuse_sharing(fields, sharing_layers_from_hf(fields, config.layers))
    return replace(config, indexer=Indexer.from_hf(fields))


def sparse_from_gguf(header: GgufHeader) -> DeepSeekConfig:
    config = from_gguf(header)
    refuse_sharing(header.fields, sharing_layers_from_gguf(header, config.layers))
    return replace(config, indexer=Indexer.from_gguf(header.fields))


def _refuse_softmax_router(header: GgufHeader) -> None:
    """Early files name no gating function. Those whose routers have no biases use softmax."""
    has_routers, has_biases = (any(part in name for name in header.shapes) for part in ("ffn_gate_inp", "exp_probs_b"))
    if has_routers and not has_biases and header.fields.get("expert_gating_func") is None:
        raise ModelError(
            f"{header.fields.where} picks its experts by softmax, as DeepSeek V2 and V2.5 do, which is not supported. "
            "Use DeepSeek V3 or a later model."
        )


def _with_heads_of(head_width: int, fields: Fields) -> DeepSeekConfig:
    ranks = Latent(fields.optional_count("q_lora_rank"), fields.count("kv_lora_rank"), fields.count("v_head_dim"))
    with_heads = fields.overridden({"head_dim": head_width, "num_key_value_heads": 1})
    return with_experts(DeepSeekConfig.from_hf(with_heads, latent=ranks), fields)


def _attention_scale(head_width: int, strength: float, factor: float) -> float:
    """YaRN sharpens all of a head here, and not only the part that turns."""
    return head_width**-0.5 * (1 + strength * math.log(max(factor, 1))) ** 2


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
FAMILIES = (
    DEEPSEEK_V3,
    replace(DEEPSEEK_V3, model_type="kimi_k2", other_model_types=("kimi_k25",)),
    replace(
        DEEPSEEK_V3,
        model_type="glm4_moe_lite",
        config_from_hf=transformer.text_model(partial(from_hf, leading_dense=1)),
        other_gguf_architectures=("glm4moelite",),  # Ollama's. One from llama.cpp opens as DeepSeek V3.
        config_from_gguf=lite_from_gguf,
    ),
    replace(
        DEEPSEEK_V3,
        model_type="deepseek_v32",
        gguf_architecture="deepseek32",
        config_from_hf=transformer.text_model(sparse_from_hf),
        config_from_gguf=sparse_from_gguf,
    ),
)
