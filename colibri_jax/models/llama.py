"""Llama: dense layers of grouped-query attention and a gated feed-forward network."""

from collections.abc import Iterator

from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models import layers
from colibri_jax.models.config import Config, config_from_gguf, config_from_hf
from colibri_jax.models.family import Family, LayerOutput, Params, StateArrays
from colibri_jax.models.header import GgufHeader, require
from colibri_jax.models.state import State
from colibri_jax.models.weights import Weight


def from_gguf(header: GgufHeader) -> Config:
    require(header.fields, "expert_count", (0,))  # GGUF files Mixtral under this architecture too.
    return config_from_gguf(header)


def weights(config: Config) -> Iterator[Weight]:
    yield from layers.outer_weights(config)
    inward, outward = (config.hidden_width, config.width), (config.width, config.hidden_width)
    for index in range(config.layers):
        yield from layers.attention_weights(config, index)
        yield layers.ffn_norm_weight(config, index)
        for name, shape in (("gate", inward), ("up", inward), ("down", outward)):
            yield from layers.projection_weights(f"ffn_{name}", shape, f"mlp.{name}_proj", index, config.mlp_bias)


def layer(
    ops: Ops, config: Config, state: State, params: Params, x: Activations, kv: StateArrays, batch: Batch
) -> LayerOutput:
    x, kv = layers.attention(ops, config, state, params, x, kv, batch)
    normed = ops.rms_norm(x, params["ffn_norm"], config.norm_epsilon)
    gate, up = layers.project(ops, params, normed, batch, "ffn_gate", "ffn_up")
    (output,) = layers.project(ops, params, ops.swiglu(gate, up), batch, "ffn_down")
    return LayerOutput(ops.add_scaled(x, output, config.residual_scale), kv)


FAMILY = Family("llama", "llama", config_from_hf, from_gguf, weights, layers.attention_state, layer)
