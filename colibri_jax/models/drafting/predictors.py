"""The families whose multi-token-prediction layer can draft, and how each one's is made."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp

from colibri_jax.errors import ModelError
from colibri_jax.kernels.operands import Activations
from colibri_jax.kernels.ops import Ops
from colibri_jax.models import mixture
from colibri_jax.models.drafting.predictor import SUFFIX, Predictor
from colibri_jax.models.families import deepseek, deepseek_v4, glm4_moe, glm_moe_dsa, qwen3_next, qwen4_exp
from colibri_jax.models.families.glm_moe_dsa import GlmDsaConfig
from colibri_jax.models.families.qwen3_next import Qwen3NextConfig
from colibri_jax.models.family import Carry, Family, Params
from colibri_jax.models.reading.spellings import with_one_added
from colibri_jax.models.streams.hyper_connections import Streams
from colibri_jax.models.transformer import TransformerConfig
from colibri_jax.models.weights import Weight


def _routed_layer(config: mixture.C, **changes: Any) -> mixture.C:
    return replace(config, layers=1, dense_layers=(), spare_layers=0, is_multimodal=False, **changes)


def _attending_layer(config: Qwen3NextConfig, **changes: Any) -> Qwen3NextConfig:
    return _routed_layer(config, delta=replace(config.delta, layers=()), **changes)


def _windowed_layer(config: deepseek_v4.V4Config) -> deepseek_v4.V4Config:
    return replace(
        config, layers=1, spare_layers=0, is_multimodal=False, ratios=(0,), indexed_layers=(), hashed_layers=()
    )


def _normed(ops: Ops, config: TransformerConfig, params: Params, x: Activations) -> Activations:
    return ops.rms_norm(x, params["output_norm"], config.norm_epsilon)


def _normed_without_choice(ops: Ops, config: GlmDsaConfig, params: Params, carry: Carry) -> Activations:
    return _normed(ops, config, params, glm_moe_dsa.hidden(carry))


def _all_streams(ops: Ops, config: TransformerConfig, params: Params, carry: Carry) -> Activations:
    return carry.streams.reshape(len(carry.streams), -1)


def _gated_carry(streams: Streams) -> qwen4_exp.Carry:
    return qwen4_exp.Carry(streams, (), jnp.zeros_like(streams[:, 0]), jnp.zeros_like(streams[..., 0]))


def _carry_without_tokens(streams: Streams) -> deepseek_v4.Carry:
    """Only layers that route by token id read them."""
    return deepseek_v4.Carry(streams, jnp.zeros(len(streams), jnp.int32))


def _as_qwen_stores_it(config: Qwen3NextConfig, weight: Weight) -> Weight:
    return with_one_added(weight) if config.norms_add_one else weight


_ALL = (
    *(
        Predictor(base=family, one_layer=_routed_layer, last_hidden=_normed)
        for family in (*deepseek.FAMILIES, glm4_moe.GLM4_MOE)
    ),
    Predictor(
        base=glm_moe_dsa.GLM_MOE_DSA,
        one_layer=partial(_routed_layer, layers_without_indexer=()),
        last_hidden=_normed_without_choice,
    ),
    *(
        Predictor(base=family, one_layer=_attending_layer, last_hidden=_normed, as_stored=_as_qwen_stores_it)
        for family in qwen3_next.FAMILIES
    ),
    Predictor(
        base=qwen4_exp.QWEN4_EXP,
        one_layer=partial(_attending_layer, hashing=None),
        last_hidden=_all_streams,
        stream_count=lambda config: config.streams.count,
        first_carry=_gated_carry,
        as_stored=_as_qwen_stores_it,
    ),
    Predictor(
        base=deepseek_v4.DEEPSEEK_V4,
        one_layer=_windowed_layer,
        last_hidden=_all_streams,
        stream_count=lambda config: config.connections.streams,
        has_norm_for_each_stream=False,
        first_carry=_carry_without_tokens,
    ),
)
PREDICTORS = {predictor.base.model_type: predictor for predictor in _ALL}
PREDICTOR_FAMILIES = {family.model_type: family for family in (predictor.family for predictor in _ALL)}


def is_predictor(family: Family[Any]) -> bool:
    return family.model_type in PREDICTOR_FAMILIES


def predictor_of(family: Family[Any]) -> Predictor:
    """For a model's family, or for its predictor's own."""
    if predictor := PREDICTORS.get(family.model_type.removesuffix(SUFFIX)):
        return predictor
    raise ModelError(
        f"Drafting from MTP layers is not supported for {family.model_type} models. It is for these: "
        f"{', '.join(sorted(PREDICTORS))}. Leave out --draft, or pass a small model with the same tokenizer."
    )
