"""The decoder that all families are: in each layer a mixer of tokens, then a feed-forward part.

A layer tells what it is by the weights that it has, so layers that are alike share one compiled function.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from colibri_jax.kernels.operands import Activations, Batch
from colibri_jax.kernels.ops import Ops
from colibri_jax.models import delta, feed_forward, latent, layers
from colibri_jax.models.config import Config
from colibri_jax.models.family import Family, LayerOutput, Params, StateArrays
from colibri_jax.models.feed_forward import Names
from colibri_jax.models.header import Fields, GgufHeader
from colibri_jax.models.state import State
from colibri_jax.models.weights import Weight

LayerWeights = Callable[[Config, int], Iterator[Weight]]


def mixer_weights(config: Config, index: int) -> Iterator[Weight]:
    if config.is_recurrent(index):
        return delta.weights(config, index)
    return latent.weights(config, index) if config.latent else layers.attention_weights(config, index)


def weights(mixer: LayerWeights, names: Names, config: Config) -> Iterator[Weight]:
    yield from layers.outer_weights(config)
    for index in range(config.layers):
        yield layers.norm_weight(config, "attn_norm", config.width, "input_layernorm", index)
        yield from mixer(config, index)
        yield from feed_forward.weights(config, index, names)


def state(config: Config, index: int) -> State:
    if config.is_recurrent(index):
        return delta.state(config)
    return latent.state(config) if config.latent else layers.attention_state(config, index)


def layer(
    ops: Ops, config: Config, state: State, params: Params, x: Activations, arrays: StateArrays, batch: Batch
) -> LayerOutput:
    mix = delta.mix if state.recurrent else latent.attention if config.latent else layers.attention
    mixed, arrays = mix(
        ops, config, state, params, ops.rms_norm(x, params["attn_norm"], config.norm_epsilon), arrays, batch
    )
    x, routed = feed_forward.feed_forward(ops, config, params, ops.add_scaled(x, mixed, config.residual_scale), batch)
    return LayerOutput(x, arrays, routed)


def family(
    model_type: str,
    gguf_architecture: str,
    from_hf: Callable[[Fields], Config],
    from_gguf: Callable[[GgufHeader], Config],
    names: Names | None = None,
    mixer: LayerWeights = mixer_weights,
) -> Family:
    """`mixer` gives a layer's weights, but for those of its first norm and its feed-forward part."""

    def text_config(fields: Fields) -> Config:
        if fields.get("text_config") is None:
            return from_hf(fields)
        text = fields.section("text_config")
        tied = {"tie_word_embeddings": fields.get("tie_word_embeddings") or text.get("tie_word_embeddings")}
        return replace(from_hf(Fields({**text.values, **tied}, text.where)), is_multimodal=True)

    all_weights = partial(weights, mixer, names or Names())
    return Family(model_type, gguf_architecture, text_config, from_gguf, all_weights, state, layer, feed_forward.route)
