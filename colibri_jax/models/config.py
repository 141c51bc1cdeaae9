"""The shape of a decoder-only transformer, as both kinds of source spell it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from colibri_jax.errors import ModelError
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.rope import Rope, rope_from_gguf, rope_from_hf

MAX_LAYERS = 1024
MAX_EXPERTS = 4096
MAX_HEAD_WIDTH = 1024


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

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ModelError(f"The model's {self.heads} heads cannot share {self.kv_heads} key-value heads evenly.")
        if self.head_width % 2:
            raise ModelError(f"The model's heads are {self.head_width} wide; rotary embeddings need an even width.")
        if self.top_k > self.experts:
            raise ModelError(f"The model picks {self.top_k} experts for each token but has only {self.experts}.")

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        rope: Any = {key: tuple(value) if isinstance(value, list) else value for key, value in values["rope"].items()}
        return cls(**{**values, "rope": Rope(**rope)})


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
    )


def config_from_gguf(header: GgufHeader) -> Config:
    fields, shapes = header.fields, header.shapes
    width, heads = fields.count("embedding_length"), fields.count("attention.head_count")
    head_width = fields.count("attention.key_length", width // heads, most=MAX_HEAD_WIDTH)
    require(fields, "attention.value_length", (head_width,))
    max_context = fields.count("context_length")
    return Config(
        vocabulary=fields.count("vocab_size", shapes.get("token_embd.weight", (None,))[0]),
        width=width,
        layers=fields.count("block_count", most=MAX_LAYERS),
        heads=heads,
        kv_heads=fields.count("attention.head_count_kv", heads),
        head_width=head_width,
        hidden_width=fields.count("feed_forward_length"),
        max_context=max_context,
        norm_epsilon=fields.number("attention.layer_norm_rms_epsilon"),
        rope=rope_from_gguf(header, head_width, max_context),
        attention_scale=head_width**-0.5,
        tied_embedding="output.weight" not in shapes,
        attention_bias="blk.0.attn_q.bias" in shapes,
        mlp_bias="blk.0.ffn_up.bias" in shapes,
    )
