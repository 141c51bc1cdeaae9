"""A family's config as stores and `Params` hold it.

The first release had one flat `Config` for all families. That is a stored format and a released class, so a config that
it can describe is still written as one. It takes no new fields: a family that needs one has it in its own config, which
is then written as it is.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import msgspec

from colibri_jax.kernels.operands import PLAIN_ROUTER, Clamp, Router
from colibri_jax.models.delta import Delta
from colibri_jax.models.family import ModelConfig
from colibri_jax.models.header import Fields, GgufHeader
from colibri_jax.models.latent import Indexer, Latent
from colibri_jax.models.rope import Rope
from colibri_jax.models.transformer import TransformerConfig

T = TypeVar("T")


@dataclass(frozen=True)
class Config:
    """Each field means what it does in the families' own configs."""

    vocabulary: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    hidden_width: int
    max_context: int
    norm_epsilon: float
    rope: Rope
    attention_scale: float
    tied_embedding: bool
    attention_bias: bool = False
    mlp_bias: bool = False
    experts: int = 0
    top_k: int = 0
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    qkv_bias: bool = False
    qk_norm: str | None = None
    has_attention_gate: bool = False
    windows: tuple[int, ...] = ()
    latent: Latent | None = None
    indexer: Indexer | None = None
    delta: Delta | None = None
    router: Router = PLAIN_ROUTER
    clamp: Clamp | None = None
    dense_layers: tuple[int, ...] = ()
    dense_width: int = 0
    shared_width: int = 0
    has_shared_gate: bool = False
    norms_add_one: bool = False
    spare_layers: int = 0
    is_multimodal: bool = False

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        return read_config(cls, values)


def stored_config(config: ModelConfig) -> Config | ModelConfig:
    """The flat form, if that can describe it."""
    if isinstance(config, TransformerConfig) and _names(type(config)) <= _names(Config):
        return Config(**vars(config))
    return config


def config_json(config: ModelConfig) -> dict[str, Any]:
    return dataclasses.asdict(stored_config(config))


def read_config(config_class: type[T], values: Mapping[str, Any]) -> T:
    """The reverse of `config_json`. A value that the family has no field for is a ValueError."""
    defaults = {field.name: field.default for field in dataclasses.fields(Config)}
    for name in values.keys() - _names(config_class):
        is_unused = name in defaults and defaults[name] == (() if values[name] == [] else values[name])
        if not is_unused:
            raise ValueError(f"this family's config has no {name:.80}")
    try:
        return msgspec.convert(values, config_class)
    except msgspec.ValidationError as error:
        raise ValueError(f"in its config, {error}") from error


def config_from_hf(fields: Fields) -> Config:
    """For a family that `decoder.family` makes."""
    return Config(**vars(TransformerConfig.from_hf(fields)))


def config_from_gguf(header: GgufHeader, interleaved: bool = False) -> Config:
    """For a family that `decoder.family` makes."""
    return Config(**vars(TransformerConfig.from_gguf(header, interleaved)))


def _names(config_class: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(config_class)}
