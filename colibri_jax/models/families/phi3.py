"""Phi-3, Phi-3.5 and Phi-4: Llama's layer, with queries, keys and values in one tensor, and gate and up in another."""

from collections.abc import Iterator
from dataclasses import replace

from colibri_jax.models import transformer
from colibri_jax.models.families import llama
from colibri_jax.models.families.llama import LlamaConfig
from colibri_jax.models.header import Fields, GgufHeader
from colibri_jax.models.mixers import attention
from colibri_jax.models.projections import fused_origins
from colibri_jax.models.rope import rope_parameters
from colibri_jax.models.weights import Origin, Weight

EARLY_NAMES_OF_LONGROPE = ("su", "yarn")


def weights(config: LlamaConfig) -> Iterator[Weight]:
    for weight in llama.weights(config):
        fused = None if weight.layer is None else _fused(config, weight.layer).get(weight.name)
        yield weight.found_at("safetensors", fused) if fused else weight


def from_hf(fields: Fields) -> LlamaConfig:
    fields = fields.with_defaults(
        rms_norm_eps=1e-5, max_position_embeddings=4096, original_max_position_embeddings=4096
    )
    scaling = rope_parameters(fields)
    if scaling.get("rope_type", scaling.get("type")) in EARLY_NAMES_OF_LONGROPE:
        fields = fields.overridden({"rope_scaling": {**scaling.values, "rope_type": "longrope"}})
    return _windowed(LlamaConfig.from_hf(fields), fields.optional_count("sliding_window"))


def from_gguf(header: GgufHeader) -> LlamaConfig:
    return _windowed(LlamaConfig.from_gguf(header), header.fields.optional_count("attention.sliding_window"))


def _fused(config: LlamaConfig, layer: int) -> dict[str, Origin]:
    prefix, hidden = f"model.layers.{layer}", config.hidden_width
    qkv = fused_origins(f"{prefix}.self_attn.qkv_proj", attention.input_rows(config), config.width)
    return qkv | fused_origins(f"{prefix}.mlp.gate_up_proj", {"ffn_gate": hidden, "ffn_up": hidden}, config.width)


def _windowed(config: LlamaConfig, window: int) -> LlamaConfig:
    """The models with a long context state a window that is longer still."""
    return replace(config, windows=(window,) * config.layers) if 0 < window < config.max_context else config


PHI3 = replace(
    llama.LLAMA,
    model_type="phi3",
    gguf_architecture="phi3",
    config_from_hf=transformer.text_model(from_hf),
    config_from_gguf=from_gguf,
    weights=weights,
)
FAMILIES = (PHI3,)
