"""The config that DeepSeek V4 and V4.1 have in common, from both kinds of source."""

from dataclasses import dataclass, replace
from typing import Any, TypeVar

from colibri_jax.errors import ModelError
from colibri_jax.kernels.formulas import Formula
from colibri_jax.kernels.operands import Router
from colibri_jax.models.arithmetic import clamped_swiglu
from colibri_jax.models.family import MAX_EXPERTS
from colibri_jax.models.feed_forward import SQRT_SOFTPLUS
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.mixers.compressed import CompressedConfig
from colibri_jax.models.mixers.latent import Indexer
from colibri_jax.models.reading.spellings import gguf_swiglu_limit
from colibri_jax.models.rope import Rope, rope_from_gguf, rope_from_hf, rope_parameters
from colibri_jax.models.streams.hyper_connections import HyperConnections
from colibri_jax.models.transformer import MAX_HEAD_WIDTH, gguf_layer_count


@dataclass(frozen=True, kw_only=True)
class CommonConfig(CompressedConfig):
    connections: HyperConnections
    limit: float  # Of gate and up, in every expert.

    @property
    def network_width(self) -> int:
        return self.hidden_width

    @property
    def activation(self) -> Formula:
        return clamped_swiglu(self.limit)


C = TypeVar("C", bound=CommonConfig)


def from_hf(config_class: type[C], fields: Fields, ratios: tuple[int, ...], **own_fields: Any) -> C:
    require(fields, "scoring_func", ("sqrtsoftplus",))
    for key in "num_key_value_heads", "n_shared_experts":
        require(fields, key, (1,))
    plain_rope, compressed_rope = _ropes_from_hf(fields)
    plain = {"intermediate_size": fields.count("moe_intermediate_size"), "rope_scaling": None, "rope_parameters": None}
    config = config_class.from_hf(
        fields.overridden({**plain, "num_key_value_heads": 1}),
        experts=fields.count("n_routed_experts", most=MAX_EXPERTS),
        top_k=fields.count("num_experts_per_tok"),
        router=Router(bool(fields.get("norm_topk_prob", True)), fields.number("routed_scaling_factor")),
        query_rank=fields.count("q_lora_rank"),
        output_groups=fields.count("o_groups"),
        output_rank=fields.count("o_lora_rank"),
        window=fields.count("sliding_window"),
        ratios=ratios,
        compressed_rope=compressed_rope,
        indexer=Indexer.from_hf(fields, interleaved=True),
        connections=HyperConnections.from_hf(fields, fields.number("rms_norm_eps", 1e-6)),
        limit=fields.number("swiglu_limit"),
        **own_fields,
    )
    return replace(config, rope=plain_rope)


def _ropes_from_hf(fields: Fields) -> tuple[Rope, Rope]:
    """Any scaling is for the layers with entries alone, and has no gain. transformers writes a section for each."""
    head_width, scaling = fields.count("head_dim", most=MAX_HEAD_WIDTH), rope_parameters(fields)
    turning = fields.count("qk_rope_head_dim", most=head_width) if fields.get("qk_rope_head_dim") else 0
    width = turning or int(head_width * min(fields.number("partial_rotary_factor", 1 / 8), 1))
    if width % 2:
        raise ModelError(f"{fields.where}: {width} values of each head turn; rotary embeddings need an even number.")
    if scaling.get("main") and scaling.get("compress"):
        sections = [scaling.section(key).values for key in ("main", "compress")]
    else:
        theta = fields.number("compress_rope_theta", 160000.0)
        sections = [
            {"rope_theta": fields.number("rope_theta", 10000.0)},
            {"attention_factor": 1.0, **scaling.values, "rope_theta": theta},
        ]
    context = fields.count("max_position_embeddings", 2048)
    plain, scaled = (
        rope_from_hf(Fields({"rope_parameters": {**each, "partial_rotary_factor": 1}}, fields.where), width, context)
        for each in sections
    )
    return replace(plain, interleaved=True), replace(scaled, interleaved=True)


def from_gguf(config_class: type[C], header: GgufHeader, ratios: tuple[int, ...], **own_fields: Any) -> C:
    fields = header.fields
    require(fields, "expert_gating_func", (SQRT_SOFTPLUS,))
    for key in "attention.head_count_kv", "expert_shared_count":
        require(fields, key, (1,))

    scaled = header.overridden({"rope.freq_base": fields.number("attention.compress_rope_freq_base")})
    rope = rope_from_gguf(
        scaled, fields.count("attention.key_length", most=MAX_HEAD_WIDTH), fields.count("context_length")
    )
    return config_class.from_gguf(
        header.overridden({"rope.scaling.type": "none", "feed_forward_length": None, "attention.head_count_kv": 1}),
        interleaved=True,
        experts=fields.count("expert_count", most=MAX_EXPERTS),
        top_k=fields.count("expert_used_count"),
        router=Router(bool(fields.get("expert_weights_norm")), fields.number("expert_weights_scale")),
        query_rank=fields.count("attention.q_lora_rank"),
        output_groups=fields.count("attention.output_group_count"),
        output_rank=fields.count("attention.output_lora_rank"),
        window=fields.count("attention.sliding_window"),
        ratios=ratios,
        compressed_rope=replace(rope, gain=1.0, interleaved=True),
        indexer=Indexer.from_gguf(fields, interleaved=True),
        connections=HyperConnections.from_gguf(fields, fields.number("attention.layer_norm_rms_epsilon")),
        limit=gguf_swiglu_limit(fields),
        **own_fields,
    )


def gguf_ratios(fields: Fields) -> tuple[int, ...]:
    """The list goes on over the layers that predict further tokens."""
    return tuple(fields.items("attention.compress_ratios", int)[: gguf_layer_count(fields)])
