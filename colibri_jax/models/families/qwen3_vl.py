"""The text side of Qwen3-VL, which is Qwen3. The engine gives it the positions and the vectors of any pictures."""

from dataclasses import replace
from functools import partial

from colibri_jax.models import feed_forward, transformer
from colibri_jax.models.families import qwen
from colibri_jax.models.families.qwen import QwenConfig
from colibri_jax.models.feed_forward import Names
from colibri_jax.models.header import Fields
from colibri_jax.models.transformer import TransformerConfig
from colibri_jax.models.weights import Origin

DEFAULTS = {"rope_theta": 500_000.0, "max_position_embeddings": 128_000}


def expert_origins(config: TransformerConfig, layer: int, expert: int, part: str) -> tuple[Origin, ...]:
    """The published stacks have each matrix transposed. Only the shape tells, so a square one counts as upright."""
    single, stack = feed_forward.usual_experts(config, layer, expert, part)
    experts, rows, columns = stack.shape
    if rows == columns:
        return stack, single
    return stack._replace(shape=(experts, columns, rows), transposed=(columns, columns)), stack, single


def dense_from_hf(fields: Fields) -> QwenConfig:
    return replace(QwenConfig.from_hf(fields.with_defaults(head_dim=128, **DEFAULTS)), qk_norm="head")


def moe_from_hf(fields: Fields) -> QwenConfig:
    """A saved text config may call the embedding tied where the model around it, which has the head, does not."""
    config = transformer.text_model(_moe_text)(fields)
    return replace(config, tied_embedding=bool(fields.get("tie_word_embeddings")))


def _moe_text(fields: Fields) -> QwenConfig:
    config = qwen.moe_from_hf(fields.with_defaults(**DEFAULTS))
    return replace(config, router=replace(config.router, normalizes=True))


QWEN3_VL = replace(
    qwen.QWEN3, model_type="qwen3_vl", gguf_architecture="qwen3vl", config_from_hf=transformer.text_model(dense_from_hf)
)
QWEN3_VL_MOE = replace(
    qwen.QWEN3_MOE,
    model_type="qwen3_vl_moe",
    gguf_architecture="qwen3vlmoe",
    config_from_hf=moe_from_hf,
    weights=partial(qwen.weights, names=Names(experts=expert_origins)),
)
FAMILIES = (QWEN3_VL, QWEN3_VL_MOE)
