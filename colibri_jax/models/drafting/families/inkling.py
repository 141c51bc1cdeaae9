"""Inkling's MTP layer, which has a dense network, and a last norm only if the config says so.

It takes the embedding after the model's norm of it, as in vLLM. transformers gives it the rows as they are.
"""

from collections.abc import Iterator
from dataclasses import replace

import jax.numpy as jnp
from jaxtyping import Array

from colibri_jax.kernels.operands import Activations, Count, Matrix
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.drafting.predictor import Predictor, dense_layer, normed
from colibri_jax.models.families.inkling import INKLING, InklingConfig, Stream
from colibri_jax.models.family import Params
from colibri_jax.models.streams.hyper_connections import Streams
from colibri_jax.models.weights import Weight

_FIRST = r"model\.mtp\.layers\.0\."


def _one_layer(config: InklingConfig) -> InklingConfig:
    return dense_layer(config, sliding_layers=(0,) if config.predictor.is_sliding else ())


def _weights(config: InklingConfig) -> Iterator[Weight]:
    return (each for each in INKLING.weights(config) if config.predictor.has_last_norm or each.name != "output_norm")


def _embedded(ops: Ops, config: InklingConfig, params: Params, rows: Activations) -> Activations:
    return ops.rms_norm(rows, params["token_embd_norm"], config.norm_epsilon)


def _first_carry(streams: Streams) -> Stream:
    return Stream(streams[:, 0], jnp.zeros_like(streams[:, 0]))


def _last_hidden(ops: Ops, config: InklingConfig, params: Params, stream: Stream) -> Activations:
    return normed(ops, config, params, stream.hidden) if "output_norm" in params else stream.hidden


def _head(ops: Ops, config: InklingConfig, params: Params, stream: Stream, rows: Matrix, count: Count) -> Array:
    return ops.linear(_last_hidden(ops, config, params, stream), [rows], count)[0]


PREDICTORS = (
    Predictor(
        base=INKLING,
        variant=replace(INKLING, weights=_weights, head=_head),
        one_layer=_one_layer,
        last_hidden=_last_hidden,
        embedded=_embedded,
        is_hidden_first=lambda config: config.predictor.is_hidden_first,
        first_carry=_first_carry,
        renamings={
            "safetensors": (
                (r"model\.llm\.(?=embed|unembed)", "model.llm."),
                (r"model\.mtp\.chain_norm\.", "model.llm.norm."),
                (rf"{_FIRST}transformer_block\.", "model.llm.layers.0."),
                (rf"{_FIRST}embed_norm\.", "model.layers.0.enorm."),
                (rf"{_FIRST}hidden_norm\.", "model.layers.0.hnorm."),
                (rf"{_FIRST}input_proj\.", "model.layers.0.eh_proj."),
            )
        },
    ),
)
