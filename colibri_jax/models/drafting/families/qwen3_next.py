"""The MTP layer of Qwen3-Next and Qwen3.5, which attends."""

from dataclasses import replace
from typing import Any

from colibri_jax.models.drafting.predictor import Predictor, normed, routed_layer
from colibri_jax.models.families.qwen3_next import FAMILIES, Qwen3NextConfig
from colibri_jax.models.reading.spellings import with_one_added
from colibri_jax.models.weights import Weight


def attending_layer(config: Qwen3NextConfig, **changes: Any) -> Qwen3NextConfig:
    return routed_layer(config, delta=replace(config.delta, layers=()), **changes)


def as_stored(config: Qwen3NextConfig, weight: Weight) -> Weight:
    return with_one_added(weight) if config.norms_add_one else weight


PREDICTORS = tuple(
    Predictor(base=family, one_layer=attending_layer, last_hidden=normed, as_stored=as_stored) for family in FAMILIES
)
