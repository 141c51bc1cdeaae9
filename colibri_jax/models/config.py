"""A family's config as stores and `Params` hold it.

One flat `Config` describes the families in `FLAT_FAMILIES` completely. It is a stored format and a released class, so
their configs are written as one. It takes no new fields and no new families: any other config is written as it is.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import msgspec

from colibri_jax.errors import ModelError
from colibri_jax.kernels.operands import PLAIN_ROUTER, Clamp, Router
from colibri_jax.models import mixture
from colibri_jax.models.family import Family, ModelConfig
from colibri_jax.models.header import Fields, GgufHeader
from colibri_jax.models.mixers.delta import Delta
from colibri_jax.models.mixers.latent import Indexer, Latent
from colibri_jax.models.rope import Rope
from colibri_jax.models.transformer import TransformerConfig

T = TypeVar("T")

FLAT_FAMILIES = {
    *("granitemoe", "llama", "mistral", "mixtral", "olmoe", "gpt_oss", "glm4_moe"),
    *("qwen2", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5", "qwen3_5_moe"),
    *("deepseek_v3", "deepseek_v32", "kimi_k2", "glm4_moe_lite", "glm_moe_dsa"),
}
# Fields of their own configs that the flat one lacks. A model that sets one is written as it is.
VARIANT_FIELDS = {"layers_without_indexer"}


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

    def is_routed(self, layer: int) -> bool:
        return bool(self.experts) and layer not in self.dense_layers

    def is_recurrent(self, layer: int) -> bool:
        return self.delta is not None and layer in self.delta.layers

    @property
    def widest(self) -> int:
        """The most values of a token that go into any one product."""
        attended = self.heads * (self.latent.value_width if self.latent else self.head_width)
        channels = self.delta.channels if self.delta else 0
        return max(self.hidden_width, self.dense_width, self.shared_width, attended, channels)

    def with_gguf_experts(self: Any, header: GgufHeader) -> "Config":
        return mixture.with_gguf_experts(self, header)

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        return read_config(cls, values)


def stored_config(family: Family[Any], config: ModelConfig) -> Config | ModelConfig:
    """The flat form, if that describes the family's layer and not only its numbers."""
    values = {name: value for name, value in vars(config).items() if value or name not in VARIANT_FIELDS}
    is_from_decoder = _names(family.config_class) == _names(Config)  # As in a family that `decoder.family` makes.
    if is_from_decoder or (family.model_type in FLAT_FAMILIES and values.keys() <= _names(Config)):
        return Config(**values)
    return config


def config_json(family: Family[Any], config: ModelConfig) -> dict[str, Any]:
    return dataclasses.asdict(stored_config(family, config))


def read_config(config_class: type[T], values: Mapping[str, Any]) -> T:
    """The reverse of `config_json`. A value that the family has no field for is a ValueError."""
    defaults = {field.name: field.default for field in dataclasses.fields(Config)}
    for name in values.keys() - _names(config_class):
        is_unused = name in defaults and defaults[name] == (() if values[name] == [] else values[name])
        if not is_unused:
            raise ValueError(f"this family's config has no {name:.80}")
    try:
        return msgspec.convert(values, config_class)
    except (msgspec.ValidationError, ModelError) as error:
        raise ValueError(f"in its config, {error}") from error


def config_from_hf(fields: Fields) -> Config:
    """For a family that `decoder.family` makes."""
    return Config(**vars(TransformerConfig.from_hf(fields)))


def config_from_gguf(header: GgufHeader, interleaved: bool = False) -> Config:
    """For a family that `decoder.family` makes."""
    return Config(**vars(TransformerConfig.from_gguf(header, interleaved)))


def _names(config_class: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(config_class)}
