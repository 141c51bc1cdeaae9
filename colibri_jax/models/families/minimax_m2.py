"""MiniMax-M2: attention with one norm over all heads, half of each turned, and experts picked by a biased sigmoid."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from colibri_jax.kernels.operands import Activations, Batch, Router
from colibri_jax.kernels.ops import Ops
from colibri_jax.models import feed_forward, transformer
from colibri_jax.models.families.llama import mixtral_experts
from colibri_jax.models.family import MAX_EXPERTS, MAX_LAYERS, Family, LayerOutput, LayerSpec, Params, StateArrays
from colibri_jax.models.feed_forward import SIGMOID, Names
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.mixers import attention
from colibri_jax.models.reading.spellings import renamed
from colibri_jax.models.transformer import TransformerConfig
from colibri_jax.models.weights import Weight

NAMES = Names("block_sparse_moe.gate", mixtral_experts, shared="block_sparse_moe.shared_experts")
ROUTER = Router(is_sigmoid=True)


@dataclass(frozen=True, kw_only=True)
class M2Config(TransformerConfig):
    """It needs no field of its own."""


def before_experts(
    ops: Ops, config: M2Config, spec: LayerSpec, params: Params, x: Activations, kv: StateArrays, batch: Batch
) -> LayerOutput:
    normed = ops.rms_norm(x, params["attn_norm"], config.norm_epsilon)
    attended, kv = attention.attend(ops, config, params, normed, kv, batch)
    x = ops.add_scaled(x, attended, 1.0)
    return LayerOutput(x, kv, feed_forward.route(ops, config, params, x, batch))


def weights(config: M2Config) -> Iterator[Weight]:
    yield from transformer.outer_weights(config)
    for layer in range(config.layers):
        yield attention.input_norm_weight(config, layer)
        yield from attention.weights(config, layer)
        yield from map(with_bias_beside_router, feed_forward.weights(config, layer, NAMES))


def with_bias_beside_router(weight: Weight) -> Weight:
    return renamed(weight, "gate.e_score", "e_score") if weight.name == "choice_bias" else weight


def with_rotary_share(fields: Fields) -> Fields:
    """MiniMax's configs give the width of the part that turns."""
    head_width = fields.count("head_dim", fields.count("hidden_size") // fields.count("num_attention_heads"))
    return fields.with_defaults(partial_rotary_factor=fields.count("rotary_dim", head_width) / head_width)


def require_biased_sigmoid(fields: Fields) -> None:
    require(fields, "scoring_func", ("sigmoid",))
    require(fields, "use_routing_bias", (True,))


def from_hf(fields: Fields) -> M2Config:
    require_biased_sigmoid(fields)
    require(fields, "use_qk_norm", (True,))
    require(fields, "qk_norm_type", ("per_layer",))
    require(fields, "sliding_window", (None,))
    fields = fields.with_defaults(head_dim=128, num_key_value_heads=8, rope_theta=5e6, max_position_embeddings=196608)
    return replace(
        M2Config.from_hf(with_rotary_share(fields), qk_norm="whole", router=ROUTER),
        experts=fields.count("num_local_experts", 256, MAX_EXPERTS),
        top_k=fields.count("num_experts_per_tok", 8),
        spare_layers=fields.optional_count("num_mtp_modules", MAX_LAYERS),
    )


def from_gguf(header: GgufHeader) -> M2Config:
    fields = header.fields
    require(fields, "expert_gating_func", (SIGMOID,))
    require(fields, "expert_weights_norm", (True,))
    experts, top_k = fields.count("expert_count", most=MAX_EXPERTS), fields.count("expert_used_count")
    return replace(M2Config.from_gguf(header, experts=experts, top_k=top_k, router=ROUTER), qk_norm="whole")


MINIMAX_M2 = Family(
    model_type="minimax_m2",
    gguf_architecture="minimax-m2",
    config_class=M2Config,
    config_from_hf=transformer.text_model(from_hf),
    config_from_gguf=from_gguf,
    weights=weights,
    layers=lambda config: feed_forward.layer_specs(config, attention.states(config)),
    workload=lambda config: transformer.workload(config, attention.workload(config)),
    before_experts=before_experts,
    after_experts=transformer.add_experts,
    head=transformer.head,
    route=feed_forward.route,
)
FAMILIES = (MINIMAX_M2,)
