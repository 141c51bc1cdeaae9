"""Qwen3.8-Flash-Next."""

import functools
import json

from tests import tiny
from tests.models.published import Published, layers, mlp, qwen_vision, shaped, under, weights
from tests.specimens import Specimen


def save(folder, shape):
    """transformers renames the layers that attend, and llama.cpp's converter then writes no block size for them.

    So they get their published name back. With a model type that transformers does not know, the converter reads it.
    """
    model = tiny.save_random(folder, "qwen4_exp_text", tiny.SHAPE | shape)
    if "full_attention" in shape["layer_types"]:
        config = json.loads((path := folder / "config.json").read_text()) | {"layer_types": shape["layer_types"]}
        path.write_text(json.dumps(config | {"model_type": shape.get("saved_type", config["model_type"])}))
    return functools.partial(tiny.logits_of, model)


# fmt: off
SPECIMENS = (
    Specimen(
        "qwen4_exp",
        (
            {
                "num_hidden_layers": 3, "layer_types": ["linear_attention", "linear_attention", "full_attention"],
                "head_dim": 32, "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25},
                "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16,
                "linear_value_head_dim": 16, "output_gate_type": "sigmoid",
                "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
                "shared_expert_intermediate_size": 48, "hc_lowrank": 32,
                "indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 16,
                "indexer_compress_ratio": 4,
                "ple_layer_ids": [2], "heads_per_ngram": 2, "ple_embed_dim": 128, "ngram_vocab_size_base": 200,
                "split_ngram_parts": 4, "eos_token_id": 80,  # It is among the tests' tokens.
            },
            {
                "num_hidden_layers": 3, "layer_types": ["linear_attention", "indexed_attention", "linear_attention"],
                "head_dim": 16, "num_key_value_heads": 1, "attention_bias": True, "tie_word_embeddings": True,
                "linear_num_key_heads": 1, "linear_num_value_heads": 3, "linear_key_head_dim": 32,
                "linear_value_head_dim": 16, "linear_conv_kernel_dim": 3,
                "num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 16, "norm_topk_prob": False,
                "shared_expert_intermediate_size": 16, "hc_count": 3, "hc_lowrank": 20,
                "indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 9,
                "indexer_compress_ratio": 3,
                "ple_layer_ids": [1, 3], "ngram_size": 4, "heads_per_ngram": 1, "ple_embed_dim": 48, "seed": 7,
                "ple_conv_kernel_size": 2, "ngram_vocab_size_base": 90, "make_ngram_vocab_size_divisible_by": 10,
                "split_ngram_parts": 2, "eos_token_id": [153, 80],
            },
        ),
        save=save,
        is_design=True,
        for_converter={"saved_type": "unknown"},
        converter_flags=("--no-mtp",),
    ),
)

MIXER = weights(hc_norm=(10240,), input_mix_weight_down=(320, 10240), input_mix_weight_up=(10240, 320))
SITE = MIXER | weights(block_inject_weight=(4, 10240))
EVERY_LAYER = (
    under("attn_hyper_connection", SITE) | under("mlp_hyper_connection", SITE) | mlp(2560, 640, "mlp.shared_expert")
    | under("mlp", weights(gate=(512, 2560), shared_expert_gate=(1, 2560)))
    | {"mlp.experts.gate_up_proj": (512, 1280, 2560), "mlp.experts.down_proj": (512, 2560, 640)}
)
RECURRENT = EVERY_LAYER | under("linear_attn", {"A_log": (48,), "dt_bias": (48,)} | weights(
    in_proj_qkv=(10240, 2560), in_proj_z=(6144, 2560), in_proj_a=(48, 2560), in_proj_b=(48, 2560),
    conv1d=(10240, 1, 4), norm=(128,), out_proj=(2560, 6144),
))
ATTENDING = EVERY_LAYER | under("self_attn", weights(
    q_proj=(12288, 2560), k_proj=(512, 2560), v_proj=(512, 2560), o_proj=(2560, 6144), q_norm=(256,), k_norm=(256,),
) | under("indexer", weights(index_qk_proj=(640, 2560), q_layernorm=(128,), k_layernorm=(128,))))
NGRAMS = weights(
    key_proj=(10240, 2560), value_proj=(2560, 2560), norm_key=(10240,), norm_query=(10240,), norm_conv=(10240,),
    conv1d=(10240, 1, 4),
) | under("ple_embedding", {
    "layer_multipliers": (3,), "ngram_heads_offsets": (16,), "ngram_heads_vocab_sizes": (16,),
    "ngram_embedding.shard_{0-127}.weight": (2_500_012, 160),
})
NEXT_TOKEN = under("hyper_connection_mixer", MIXER) | under("layers.0", ATTENDING) | weights(
    fc_embedding=(2560, 2560), fc_hidden=(2560, 2560), pre_fc_norm_embedding=(2560,), pre_fc_norm_hidden=(10240,),
)
TEXT = "model.language_model"

PUBLISHED = (
    Published(
        "Qwen/Qwen3.8-Flash-Next", "qwen4_exp",
        "Its config, and its counts of values and tensors. The names are those that transformers and llama.cpp read.",
        {
            "model_type": "qwen4_exp", "tie_word_embeddings": False,
            "vision_config": {"depth": 27, "hidden_size": 1152},
            "text_config": shaped(
                "qwen4_exp_text", 248320, 2560, None, 48, 24, 2, 262144, dtype="bfloat16", eos_token_id=248044,
                head_dim=256, rms_norm_eps=1e-6, layer_types=(["linear_attention"] * 3 + ["full_attention"]) * 12,
                rope_parameters={
                    "mrope_interleaved": True, "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25,
                    "rope_theta": 10000000, "rope_type": "default",
                },
                linear_conv_kernel_dim=4, linear_key_head_dim=128, linear_num_key_heads=16, linear_num_value_heads=48,
                linear_value_head_dim=128, output_gate_type="sigmoid", hc_count=4, hc_lowrank=320,
                indexer_budget=2048, indexer_compress_ratio=4, indexer_head_dim=128, indexer_kv_heads=1,
                indexer_n_heads=4, moe_intermediate_size=640, num_experts=512, num_experts_per_tok=10,
                shared_expert_intermediate_size=640, heads_per_ngram=8, make_ngram_vocab_size_divisible_by=128,
                ngram_size=3, ngram_vocab_size_base=20000000, ple_conv_kernel_size=4, ple_embed_dim=2560,
                ple_layer_ids=[2], split_ngram_parts=128, mtp_num_hidden_layers=1,
            ),
        },
        weights(lm_head=(248320, 2560)) | under(TEXT, weights(embed_tokens=(248320, 2560)))
        | under(f"{TEXT}.hyper_connection_mixer", MIXER) | under(f"{TEXT}.layers.1.ple", NGRAMS)
        | layers(",".join(f"{first}-{first + 2}" for first in range(0, 48, 4)), RECURRENT, TEXT)
        | layers(",".join(map(str, range(3, 48, 4))), ATTENDING, TEXT)
        | under("mtp", NEXT_TOKEN) | qwen_vision(27, 1152, 4304, 2560),
        179_999_981_459, 1658, r"^(mtp|model\.visual)\.|layer_multipliers|ngram_heads_",
        {"layer_multipliers|ngram_heads_": "I64"},
    ),
)
# fmt: on
