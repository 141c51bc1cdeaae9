"""Nemotron 3's MTP layer: attention, and then experts. Safetensors have those as two layers, and a GGUF as one.

Its last norm is an RMS norm like the model's others, as in vLLM and SGLang. llama.cpp subtracts the mean there.
"""

from dataclasses import replace

from colibri_jax.errors import ModelError
from colibri_jax.models.drafting.predictor import Predictor, normed, routed_layer
from colibri_jax.models.families.nemotron_h import NEMOTRON_H, NemotronConfig


def _attention_and_experts(config: NemotronConfig) -> NemotronConfig:
    if not config.experts:
        raise ModelError("Only a Nemotron model with experts has an MTP layer that can draft. Leave out --draft.")
    return routed_layer(config, sublayers=(("attention", "experts"),), mamba=replace(config.mamba, layers=()))


PREDICTORS = (
    Predictor(
        base=NEMOTRON_H,
        one_layer=_attention_and_experts,
        last_hidden=normed,
        number_in_source=lambda config: sum(map(len, config.sublayers)),
        renamings={
            "safetensors": (
                (r"(language_model\.)?(backbone|model)\.embeddings\.", "model.embeddings."),
                (r"(language_model\.)?mtp\.layers\.1\.final_layernorm\.", "model.norm_f."),
                (r"(language_model\.)?mtp\.layers\.1\.", "model.layers.1."),
            ),
            "gguf": (
                (r"blk\.LAYER\.post_attention_norm\.", "blk.1.attn_norm."),
                (r"blk\.LAYER\.(?=ffn_|exp_probs_b\.)", "blk.1."),
            ),
        },
    ),
)
