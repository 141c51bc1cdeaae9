"""DeepSeek-V4's MTP layer, which goes on from all residual streams and attends to a window alone."""

from dataclasses import replace

import jax.numpy as jnp

from colibri_jax.models.drafting.predictor import Predictor, all_streams
from colibri_jax.models.families.deepseek_v4 import DEEPSEEK_V4, Carry, V4Config
from colibri_jax.models.streams.hyper_connections import Streams


def _windowed_layer(config: V4Config) -> V4Config:
    return replace(
        config, layers=1, spare_layers=0, is_multimodal=False, ratios=(0,), indexed_layers=(), hashed_layers=()
    )


def _carry_without_tokens(streams: Streams) -> Carry:
    """Only layers that route by token id read them."""
    return Carry(streams, jnp.zeros(len(streams), jnp.int32))


PREDICTORS = (
    Predictor(
        base=DEEPSEEK_V4,
        one_layer=_windowed_layer,
        last_hidden=all_streams,
        stream_count=lambda config: config.connections.streams,
        has_norm_for_each_stream=False,
        first_carry=_carry_without_tokens,
    ),
)
