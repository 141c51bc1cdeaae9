"""The shape of a decoder-only transformer, as both kinds of source spell it."""

import dataclasses
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from colibri_jax.errors import ModelError
from colibri_jax.formats.packing import PANEL_ROWS
from colibri_jax.kernels.operands import PLAIN_ROUTER, Clamp, Router
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.rope import Rope, rope_from_gguf, rope_from_hf

MAX_LAYERS = 1024
MAX_EXPERTS = 4096
MAX_HEAD_WIDTH = 1024


@dataclass(frozen=True)
class Latent:
    query_rank: int  # 0 if queries are not compressed.
    rank: int
    value_width: int


@dataclass(frozen=True)
class Indexer:
    heads: int
    width: int
    top_k: int  # How many tokens each one attends to.
    interleaved: bool


@dataclass(frozen=True)
class Delta:
    layers: tuple[int, ...]
    heads: int
    key_heads: int
    key_width: int
    value_width: int
    taps: int
    is_tiled: bool = False  # The order of the heads: see `Ops.delta`.
    is_fused: bool = False  # Whether safetensors has its inputs' matrices in two tensors, key head by key head.

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_width + self.heads * self.value_width


@dataclass(frozen=True)
class Config:
    """A store keeps this as JSON, so a field added later needs a default."""

    vocabulary: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_width: int
    hidden_width: int  # Inside the feed-forward network, or inside one expert.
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
    qkv_bias: bool = False  # Without one on the attention's output, which `attention_bias` has too.
    qk_norm: str | None = None  # Over each "head", or the "whole" of a token's queries and of its keys.
    has_attention_gate: bool = False
    windows: tuple[int, ...] = ()  # For each layer, if any has one.
    latent: Latent | None = None
    indexer: Indexer | None = None
    delta: Delta | None = None
    router: Router = PLAIN_ROUTER
    clamp: Clamp | None = None
    dense_layers: tuple[int, ...] = ()  # In a model with experts, those without, and the width inside them.
    dense_width: int = 0
    shared_width: int = 0
    has_shared_gate: bool = False
    norms_add_one: bool = False  # Whether safetensors holds most norms' weights less one.
    spare_layers: int = 0  # After the last, which a source has to predict further tokens.
    is_multimodal: bool = False

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ModelError(f"The model's {self.heads} heads cannot share {self.kv_heads} key-value heads evenly.")
        if self.head_width % 2:
            raise ModelError(f"The model's heads are {self.head_width} wide; rotary embeddings need an even width.")
        if self.top_k > self.experts:
            raise ModelError(f"The model picks {self.top_k} experts for each token but has only {self.experts}.")
        group, rest = divmod(self.experts, self.router.groups)
        is_grouped = self.router.kept_groups < self.router.groups
        if is_grouped and (rest or group < 2 or group * self.router.kept_groups < self.top_k):
            raise ModelError(
                f"The model's {self.experts} experts do not make {self.router.groups} groups to pick from."
            )
        if self.latent and (self.latent.rank % PANEL_ROWS or self.latent.value_width % PANEL_ROWS):
            raise ModelError(f"The model's latent rank and value width must be multiples of {PANEL_ROWS}.")
        if self.indexer and not (self.latent and self.latent.query_rank and self.indexer.width >= self.rope.width):
            raise ModelError("The model's indexer needs compressed queries, and heads as wide as the part that turns.")
        if self.delta and (self.delta.heads % self.delta.key_heads or self.delta.taps < 2):
            raise ModelError("The model's DeltaNet needs heads that share their keys evenly, and two taps or more.")

    def is_routed(self, layer: int) -> bool:
        return bool(self.experts) and layer not in self.dense_layers

    def is_recurrent(self, layer: int) -> bool:
        return self.delta is not None and layer in self.delta.layers

    @property
    def widest(self) -> int:
        """The most values of a token that go into any one product."""
        mixed = self.heads * (self.latent.value_width if self.latent else self.head_width)
        return max(
            self.hidden_width, self.dense_width, self.shared_width, mixed, self.delta.channels if self.delta else 0
        )

    def with_gguf_experts(self, header: GgufHeader) -> Self:
        fields, shapes = header.fields, header.shapes
        shared = (shape[0] for name, shape in shapes.items() if name.endswith("ffn_up_shexp.weight") and shape)
        return replace(
            self,
            experts=fields.count("expert_count", most=MAX_EXPERTS),
            top_k=fields.count("expert_used_count"),
            hidden_width=fields.count("expert_feed_forward_length", self.hidden_width),
            dense_width=self.hidden_width,
            dense_layers=tuple(index for index in range(self.layers) if f"blk.{index}.ffn_up.weight" in shapes),
            shared_width=next(shared, 0),
        )

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        parts = {name: kind(**_frozen(values[name])) for name, kind in _PARTS.items() if values.get(name)}
        return cls(**_frozen(values) | parts)


_PARTS: dict[str, Any] = {
    "rope": Rope,
    "latent": Latent,
    "indexer": Indexer,
    "delta": Delta,
    "router": Router,
    "clamp": Clamp,
}


def _frozen(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in values.items()}


def layers_of_kind(fields: Fields, key: str, kind: str, layers: int, usual: Container[int]) -> tuple[int, ...]:
    """By a list with a kind for each layer, or without one, the `usual` layers."""
    kinds = fields.items(key, str)
    return tuple(index for index in range(layers) if (kinds[index : index + 1] == [kind] if kinds else index in usual))


def config_from_hf(fields: Fields) -> Config:
    require(fields, "hidden_act", ("silu",))
    width, heads = fields.count("hidden_size"), fields.count("num_attention_heads")
    head_width = fields.count("head_dim", width // heads, most=MAX_HEAD_WIDTH)
    max_context = fields.count("max_position_embeddings", 2048)
    return Config(
        vocabulary=fields.count("vocab_size"),
        width=width,
        layers=fields.count("num_hidden_layers", most=MAX_LAYERS),
        heads=heads,
        kv_heads=fields.count("num_key_value_heads", heads),
        head_width=head_width,
        hidden_width=fields.count("intermediate_size"),
        max_context=max_context,
        norm_epsilon=fields.number("rms_norm_eps", 1e-6),
        rope=rope_from_hf(fields, head_width, max_context),
        attention_scale=head_width**-0.5,
        tied_embedding=bool(fields.get("tie_word_embeddings")),
        attention_bias=bool(fields.get("attention_bias")),
        mlp_bias=bool(fields.get("mlp_bias")),
        spare_layers=fields.optional_count("num_nextn_predict_layers", MAX_LAYERS),
    )


def config_from_gguf(header: GgufHeader, interleaved: bool = False) -> Config:
    fields, shapes = header.fields, header.shapes
    width, heads = fields.count("embedding_length"), fields.count("attention.head_count")
    head_width = fields.count("attention.key_length", width // heads, most=MAX_HEAD_WIDTH)
    require(fields, "attention.value_length", (head_width,))
    max_context, spare_layers = (
        fields.count("context_length"),
        fields.optional_count("nextn_predict_layers", MAX_LAYERS),
    )
    has_bias = "blk.0.attn_output.bias" in shapes
    return Config(
        vocabulary=fields.count("vocab_size", shapes.get("token_embd.weight", (None,))[0]),
        width=width,
        layers=max(fields.count("block_count", most=MAX_LAYERS) - spare_layers, 1),
        heads=heads,
        kv_heads=fields.count("attention.head_count_kv", heads),
        head_width=head_width,
        hidden_width=fields.count("feed_forward_length", fields.get("expert_feed_forward_length")),
        max_context=max_context,
        norm_epsilon=fields.number("attention.layer_norm_rms_epsilon"),
        rope=replace(rope_from_gguf(header, head_width, max_context), interleaved=interleaved),
        attention_scale=head_width**-0.5,
        tied_embedding="output.weight" not in shapes,
        attention_bias=has_bias,
        qkv_bias="blk.0.attn_q.bias" in shapes and not has_bias,
        qk_norm="head" if "blk.0.attn_q_norm.weight" in shapes else None,
        spare_layers=spare_layers,
        mlp_bias="blk.0.ffn_up.bias" in shapes,
    )
