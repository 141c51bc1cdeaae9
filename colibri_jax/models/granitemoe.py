"""Granite MoE: Llama's attention, routed experts in every layer, and four multipliers."""

from collections.abc import Iterator
from dataclasses import replace

from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models import layers
from colibri_jax.models.config import MAX_EXPERTS, Config, config_from_gguf, config_from_hf
from colibri_jax.models.family import Family, LayerOutput, Params, Routed, StateArrays
from colibri_jax.models.header import Fields, GgufHeader
from colibri_jax.models.state import State
from colibri_jax.models.weights import Origin, Weight, whole


def from_hf(fields: Fields) -> Config:
    return replace(
        config_from_hf(fields),
        experts=fields.count("num_local_experts", 8, most=MAX_EXPERTS),
        top_k=fields.count("num_experts_per_tok", 2),
        attention_scale=fields.number("attention_multiplier", 1.0),
        embedding_scale=fields.number("embedding_multiplier", 1.0),
        residual_scale=fields.number("residual_multiplier", 1.0),
        logit_scale=1 / fields.number("logits_scaling", 1.0),
    )


def from_gguf(header: GgufHeader) -> Config:
    config, fields = config_from_gguf(header), header.fields
    return replace(
        config,
        experts=fields.count("expert_count", most=MAX_EXPERTS),
        top_k=fields.count("expert_used_count"),
        attention_scale=fields.number("attention.scale", config.attention_scale),
        embedding_scale=fields.number("embedding_scale", 1.0),
        residual_scale=fields.number("residual_scale", 1.0),
        logit_scale=1 / fields.number("logit_scale", 1.0),
    )


def weights(config: Config) -> Iterator[Weight]:
    yield from layers.outer_weights(config)
    router = ("block_sparse_moe.router.layer.weight", "ffn_gate_inp.weight")
    for index in range(config.layers):
        yield from layers.attention_weights(config, index)
        yield layers.ffn_norm_weight(config, index)
        yield whole("router", (config.experts, config.width), "trunk", *router, index)
        for expert in range(config.experts):
            yield from expert_weights(config, index, expert)


def expert_weights(config: Config, index: int, expert: int) -> Iterator[Weight]:
    """Safetensors stacks the experts, each one's gate above its up. GGUF stacks them or names each."""
    experts, hidden, width = config.experts, config.hidden_width, config.width
    prefix = f"model.layers.{index}.block_sparse_moe"
    inward = Origin(f"{prefix}.input_linear.weight", (experts, 2 * hidden, width), expert * 2 * hidden)
    for name, shape, hf in (
        ("gate", (hidden, width), inward),
        ("up", (hidden, width), Origin(inward.tensor, inward.shape, inward.first_row + hidden)),
        ("down", (width, hidden), Origin(f"{prefix}.output_linear.weight", (experts, width, hidden), expert * width)),
    ):
        stacked = Origin(f"blk.{index}.ffn_{name}_exps.weight", (experts, *shape), expert * shape[0])
        single = Origin(f"blk.{index}.ffn_{name}.{expert}.weight", shape)
        yield Weight(name, shape, "expert", {"safetensors": (hf,), "gguf": (stacked, single)}, index, expert)


def route(ops: Ops, config: Config, params: Params, x: Activations, batch: Batch) -> Routed:
    normed = ops.rms_norm(x, params["ffn_norm"], config.norm_epsilon)
    (scores,) = ops.linear(normed, [params["router"]], batch.real_tokens)
    return Routed(normed, ops.route(scores, config.top_k, batch.real_tokens))


def layer(
    ops: Ops, config: Config, state: State, params: Params, x: Activations, kv: StateArrays, batch: Batch
) -> LayerOutput:
    x, kv = layers.attention(ops, config, state, params, x, kv, batch)
    return LayerOutput(x, kv, route(ops, config, params, x, batch))


FAMILY = Family("granitemoe", "granitemoe", from_hf, from_gguf, weights, layers.attention_state, layer, route)
