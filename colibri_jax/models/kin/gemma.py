"""What Gemma 3 and 4 share: sliding layers with a rotation of their own, a norm on each side of a half, and GELU."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from jaxtyping import Array

from colibri_jax.kernels.formulas import Formula, gelu_tanh, softcap
from colibri_jax.kernels.operands import Activations, Batch, Count, Matrix
from colibri_jax.kernels.ops import Ops
from colibri_jax.models import feed_forward, transformer
from colibri_jax.models.family import Params
from colibri_jax.models.header import Fields, require
from colibri_jax.models.mixers import attention
from colibri_jax.models.projections import norm_weight
from colibri_jax.models.reading.spellings import entries_by_layer
from colibri_jax.models.rope import LaggingRope, Rope
from colibri_jax.models.transformer import TransformerConfig
from colibri_jax.models.weights import Weight

GEGLU = Formula.of(lambda gate, up: gelu_tanh(gate) * up)
SLIDING, FULL = "sliding_attention", "full_attention"  # The kinds of layer, as config.json has them.
FULL_PERIOD = 6  # Usually the last of so many layers is a full one.
SLIDING_THETA, FULL_THETA = 1e4, 1e6

# Small published configs list only what differs from these.
HF_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
}


@dataclass(frozen=True, kw_only=True)
class GemmaConfig(TransformerConfig):
    """`rope` is that of the full layers."""

    sliding_layers: tuple[int, ...] = ()
    window: int = 0
    sliding_rope: Rope = Rope(())
    logit_cap: float = 0.0  # 0 for none.

    @property
    def other_ropes(self) -> tuple[LaggingRope, ...]:
        return (LaggingRope(self.sliding_rope),)

    def kind_of(self, layer: int) -> str:
        return SLIDING if layer in self.sliding_layers else FULL

    def window_of(self, kind: object) -> int:
        return self.window if kind == SLIDING else 0


C = TypeVar("C", bound=GemmaConfig)


def rotated_for(kind: object, batch: Batch) -> Batch:
    return batch._replace(rotation=batch.other_rotations[0]) if kind == SLIDING else batch


def add_normed(ops: Ops, config: GemmaConfig, x: Activations, y: Activations, norm: Array) -> Activations:
    return ops.add_scaled(x, ops.rms_norm(y, norm, config.norm_epsilon), 1.0)


def network(ops: Ops, config: GemmaConfig, params: Params, x: Activations, batch: Batch) -> Activations:
    normed = ops.rms_norm(x, params["ffn_norm"], config.norm_epsilon)
    return feed_forward.network(ops, params, normed, batch, activation=GEGLU)


def head(ops: Ops, config: GemmaConfig, params: Params, x: Activations, rows: Matrix, count: Count) -> Array:
    logits = transformer.head(ops, config, params, x, rows, count)
    return ops.map(lambda logit: softcap(logit, config.logit_cap), logits) if config.logit_cap else logits


def norm_weights(config: GemmaConfig, layer: int) -> Iterator[Weight]:
    yield attention.input_norm_weight(config, layer)
    yield norm_weight("post_attention_norm", config.width, "post_attention_layernorm", layer)
    yield norm_weight("ffn_norm", config.width, "pre_feedforward_layernorm", layer)
    yield norm_weight("post_ffw_norm", config.width, "post_feedforward_layernorm", layer)


def all_but_every(period: int, layers: int) -> tuple[int, ...]:
    return tuple(layer for layer in range(layers) if (layer + 1) % period)


def sliding_layers_from_gguf(fields: Fields, layers: int) -> tuple[int, ...]:
    key = "attention.sliding_window_pattern"
    if isinstance(fields.get(key), list):
        return tuple(layer for layer, slides in enumerate(entries_by_layer(fields, key, int, layers)) if slides)
    return all_but_every(fields.count(key, FULL_PERIOD), layers)


def completed(config: C, fields: Fields) -> C:
    """With what every source of either family has alike."""
    cap = fields.number("final_logit_softcapping") if fields.get("final_logit_softcapping") else 0.0
    return replace(config, embedding_scale=config.width**0.5, qk_norm="head", logit_cap=cap)


def text_model(from_hf: Callable[[Fields], C]) -> Callable[[Fields], C]:
    """As `transformer.text_model`, but the embedding is tied unless a config says otherwise."""

    def text_config(fields: Fields) -> C:
        text = fields.section("text_config") if fields.get("text_config") else fields
        require(text, "hidden_activation", ("gelu_pytorch_tanh",))
        require(text, "attn_logit_softcapping", (None,))
        require(text, "use_bidirectional_attention", (False, "vision"))
        is_tied = fields.get("tie_word_embeddings", text.get("tie_word_embeddings", True))
        return replace(transformer.text_model(from_hf)(fields), tied_embedding=bool(is_tied))

    return text_config


def usual_hf_fields(fields: Fields) -> Fields:
    """For `TransformerConfig.from_hf`, which knows one rotation and SiLU. Gemma does not read `hidden_act`."""
    unread = dict.fromkeys(("hidden_act", "rope_scaling", "rope_parameters"))
    return fields.overridden(unread).with_defaults(**HF_DEFAULTS)
