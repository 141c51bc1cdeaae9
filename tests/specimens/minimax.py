"""MiniMax-Text-01 and M1, M2, and M3."""

import json

from colibri_jax.store.sources.folder_layouts import SINGLE
from colibri_jax.store.sources.from_safetensors import INDEX, read_safetensors
from tests import tiny
from tests.models.published import Published, attention, fp8, layers, mlp, norms, outer, under, weights
from tests.models.respelling import saved_with, without
from tests.specimens import Specimen

EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 32}
BLENDS = {"full_attention": "full_attn", "linear_attention": "linear_attn", "mlp": "mlp"}


def blends(*factors):
    keys = (f"{part}_{factor}_factor" for part in BLENDS.values() for factor in ("alpha", "beta"))
    return dict(zip(keys, factors, strict=True))


def m1_model(config):
    """transformers turns all of a head, whatever `rotary_dim` says. M2's attention turns a part, as M1's makers do."""
    import torch
    from transformers import MiniMaxForCausalLM
    from transformers.models.minimax_m2 import modeling_minimax_m2 as m2

    model = MiniMaxForCausalLM(config)
    if not hasattr(config, "rotary_dim"):
        return model
    config.rope_parameters["partial_rotary_factor"] = config.rotary_dim / config.head_dim
    model.model.rotary_emb = m2.MiniMaxM2RotaryEmbedding(config)
    for index, layer in enumerate(model.model.layers):
        if config.layer_types[index] == "full_attention":
            layer.self_attn = m2.MiniMaxM2Attention(config, index)
            layer.self_attn.q_norm = layer.self_attn.k_norm = torch.nn.Identity()
        else:  # Its makers' files lack these.
            layer.self_attn._non_persistent_buffers_set.update(dict(layer.self_attn.named_buffers()))
    return model


def with_rotary_dim(config, shape):
    if "rotary_dim" not in shape:
        return config
    theta = config["rope_parameters"]["rope_theta"]
    return without(config, "rope_parameters", "partial_rotary_factor") | {"rope_theta": theta, **shape}


def as_m1(config, shape):
    if "rotary_dim" not in shape:
        return config
    config = with_rotary_dim(config, shape)
    for own, usual in BLENDS.items():
        for factor in "alpha", "beta":
            config[f"layernorm_{own}_{factor}"] = config.pop(f"{usual}_{factor}_factor")
    kinds = [int(kind == "full_attention") for kind in config.pop("layer_types")]
    return config | {"model_type": "minimax_m1", "architectures": ["MiniMaxM1ForCausalLM"], "attn_type_list": kinds}


def save_m1(folder, shape):
    """llama.cpp's converter looks its embedding up in an index."""
    oracle = saved_with("minimax", as_m1, build=m1_model)(folder, shape)
    shards = {tensor.name: SINGLE for tensor in read_safetensors(folder / SINGLE)}
    (folder / INDEX).write_text(json.dumps({"weight_map": shards}))
    return oracle


def save_m3(folder, shape):
    import transformers

    def as_published(config, _):
        if "sparse_attention_config" not in shape:
            return config
        text = {key: value for key, value in config["text_config"].items() if not key.startswith("index_")}
        text = without(text, "layer_types", "mlp_layer_types") | shape | {"hidden_act": "swigluoai"}
        return config | {"text_config": text, "architectures": ["MiniMaxM3SparseForConditionalGeneration"]}

    vision = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    both = {"text_config": tiny.SHAPE | shape, "vision_config": vision, "projector_hidden_size": 16}
    build = transformers.AutoModelForImageTextToText.from_config
    return saved_with("minimax_m3_vl", as_published, build=build)(folder, both)


def sparse(layers, heads, width, block, top_k, local):
    keys = "attention_freq", "num_index_heads", "index_dim", "block_size", "topk_blocks", "local_block"
    return {
        f"sparse_{key}": value for key, value in zip(keys, (layers, heads, width, block, top_k, local), strict=True)
    }


SPECIMENS = (
    Specimen(
        "minimax",
        (
            EXPERTS | blends(1.5, 0.7, 1.2, 0.9, 2.0, 0.6) | {
                "num_hidden_layers": 3, "layer_types": ["linear_attention", "linear_attention", "full_attention"],
                "head_dim": 32, "rotary_dim": 16, "block_size": 16,
            },
            EXPERTS | blends(0.8, 1.1, 1.3, 0.5, 0.9, 1.4) | {"num_attention_heads": 8, "block_size": 16},
        ),
        save=save_m1,
        for_converter=blends(1.5, 1.0, 1.5, 1.0, 1.5, 1.0),
    ),
    Specimen(
        "minimax_m2",
        (
            EXPERTS | {"head_dim": 32, "rotary_dim": 16},
            EXPERTS | {"head_dim": 8, "num_key_value_heads": 1, "num_experts_per_tok": 3, "tie_word_embeddings": True},
        ),
        save=saved_with("minimax_m2", with_rotary_dim),
    ),
    Specimen(
        "minimax_m3_vl",
        (
            EXPERTS | {
                "head_dim": 32, "rotary_dim": 16, "partial_rotary_factor": 0.5, "moe_layer_freq": [0, 1],
                "dense_intermediate_size": 96, "shared_intermediate_size": 32, "n_shared_experts": 1,
                "swiglu_alpha": 1.3, "swiglu_limit": 1.5, "sparse_attention_config": sparse([0, 1], 2, 24, 8, 4, 1),
            },
            EXPERTS | {
                "head_dim": 16, "rotary_dim": 16, "num_key_value_heads": 1, "shared_intermediate_size": 48,
                "routed_scaling_factor": 1.5, "layer_types": ["indexed_attention"] * 2, "index_n_heads": 1,
                "index_head_dim": 16, "index_block_size": 6, "index_topk_blocks": 5, "index_local_blocks": 2,
            },
        ),
        save=save_m3,
        is_design=True,
        for_converter={"swiglu_alpha": 1.702, "swiglu_limit": 7.0},
    ),
)  # fmt: skip


def _experts(count, width, hidden, stored=dict):
    matrices = weights(w1=(hidden, width), w2=(width, hidden), w3=(hidden, width))
    return under(
        "block_sparse_moe", stored(under(f"experts.{{0-{count - 1}}}", matrices)) | weights(gate=(count, width))
    )


_LIGHTNING = weights(qkv_proj=(24576, 6144), output_gate=(8192, 6144), out_proj=(6144, 8192), norm=(8192,))
_M2_ATTENTION = fp8(weights(q_proj=(6144, 3072), k_proj=(1024, 3072), v_proj=(1024, 3072), o_proj=(3072, 6144)))
_M3_INDEXER = weights(index_q_proj=(512, 6144), index_k_proj=(128, 6144), index_q_norm=(128,), index_k_norm=(128,))
_M3 = attention(6144, 8192, 512, qk_norm=128)
_BIAS = "block_sparse_moe.e_score_correction_bias"

PUBLISHED = (
    Published(
        "MiniMaxAI/MiniMax-M1-40k", "minimax",
        "A public copy of M1's config, and the names that transformers and llama.cpp's converter expect.",
        {
            "model_type": "minimax_m1", "vocab_size": 200064, "hidden_size": 6144, "intermediate_size": 9216,
            "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128,
            "max_position_embeddings": 10240000, "attn_type_list": [0, 0, 0, 0, 0, 0, 0, 1] * 10,
            "num_experts_per_tok": 2, "num_local_experts": 32, "postnorm": True, "rms_norm_eps": 1e-5,
            "rope_theta": 10000000, "rotary_dim": 64, "shared_intermediate_size": 0, "sliding_window": None,
            **{f"layernorm_{part}_alpha": 3.5565588200778455 for part in BLENDS},
            **{f"layernorm_{part}_beta": 1.0 for part in BLENDS},
            "torch_dtype": "bfloat16",  # Its config names no type.
        },
        outer(200064, 6144) | layers("0-79", norms(6144) | _experts(32, 6144, 9216))
        | layers(",".join(f"{first}-{first + 6}" for first in range(0, 80, 8)), under("self_attn", _LIGHTNING))
        | layers(",".join(map(str, range(7, 80, 8))), attention(6144, 8192, 1024)),
        456_089_655_296, surplus=70 * 64,
    ),
    Published(
        "MiniMaxAI/MiniMax-M2", "minimax_m2",
        "Public excerpts of its config, and the names that transformers saves, with its layers' matrices in FP8.",
        {
            "model_type": "minimax_m2", "vocab_size": 200064, "hidden_size": 3072, "intermediate_size": 1536,
            "num_hidden_layers": 62, "num_attention_heads": 48, "num_key_value_heads": 8, "head_dim": 128,
            "max_position_embeddings": 196608, "num_local_experts": 256, "num_experts_per_tok": 8,
            "scoring_func": "sigmoid", "use_routing_bias": True, "num_mtp_modules": 3, "use_qk_norm": True,
            "rotary_dim": 64, "rope_theta": 5000000,
            "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
        },
        outer(200064, 3072) | layers("0-61", norms(3072) | _experts(256, 3072, 1536, fp8) | {_BIAS: (256,)}
                                     | under("self_attn", _M2_ATTENTION | weights(q_norm=(6144,), k_norm=(1024,)))),
        228_703_644_928,
    ),
    Published(
        "MiniMaxAI/MiniMax-M3", "minimax_m3_vl",
        "transformers' default config with three dense layers first, and the names that it saves. No vision tower.",
        {
            "model_type": "minimax_m3_vl", "dtype": "bfloat16",
            "text_config": {
                "vocab_size": 200064, "hidden_size": 6144, "intermediate_size": 3072, "num_hidden_layers": 60,
                "num_attention_heads": 64, "rotary_dim": 64, "hidden_act": "swigluoai",
                "moe_layer_freq": [0] * 3 + [1] * 57,
                "sparse_attention_config": sparse([0] * 3 + [1] * 57, 4, 128, 128, 16, 1),
            },
        },
        under("language_model", outer(200064, 6144) | layers("0-2", _M3 | mlp(6144, 12288)) | layers(
            "3-59", _M3 | under("self_attn", _M3_INDEXER) | _experts(128, 6144, 3072) | {_BIAS: (128,)}
            | mlp(6144, 3072, "block_sparse_moe.shared_experts"),
        )),
        426_174_572_928,
    ),
)  # fmt: skip
