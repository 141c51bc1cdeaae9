"""Qwen3.8-Flash-Next's MTP layer, which goes on from all residual streams."""

from functools import partial

import jax.numpy as jnp

from colibri_jax.models.drafting.families.qwen3_next import as_stored, attending_layer
from colibri_jax.models.drafting.predictor import Predictor, all_streams
from colibri_jax.models.families.qwen4_exp import QWEN4_EXP, Carry
from colibri_jax.models.streams.hyper_connections import Streams


def _gated_carry(streams: Streams) -> Carry:
    return Carry(streams, (), jnp.zeros_like(streams[:, 0]), jnp.zeros_like(streams[..., 0]))


PREDICTORS = (
    Predictor(
        base=QWEN4_EXP,
        one_layer=partial(attending_layer, hashing=None),
        last_hidden=all_streams,
        stream_count=lambda config: config.streams.count,
        first_carry=_gated_carry,
        as_stored=as_stored,
    ),
)
