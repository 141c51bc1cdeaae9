from tests.models.published import Published, experts, layers, mlp, norms, outer, under, weights
from tests.specimens import Specimen

_ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
# The keys of the published configs, which llama.cpp's converter needs.
_AS_PUBLISHED = {
    "hybrid_layer_pattern": [0, 1, 1],
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 4,
    "swa_head_dim": 48,
    "swa_v_head_dim": 32,
    "rope_parameters": {
        "full_attention": {"rope_type": "default", "rope_theta": 300.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        "partial_rotary_factor": 0.334,
    },
    "topk_method": "noaux_tc",
}
_ROPES = {
    "full_attention": {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 1.0},
}

SPECIMENS = (
    Specimen(
        "mimo_v2_flash",
        (
            _ROUTED | {"num_hidden_layers": 3, "head_dim": 48, "v_head_dim": 32, "sliding_window": 20},
            _ROUTED
            | {
                "layer_types": ["sliding_attention", "full_attention"],
                "mlp_layer_types": ["sparse", "dense"],
                "num_attention_heads": 6,
                "num_key_value_heads": 1,
                "head_dim": 16,
                "v_head_dim": 16,
                "sliding_window_size": 7,
                "attention_bias": True,
                "attention_value_scale": None,
                "rope_parameters": _ROPES,
                "n_group": 4,
                "topk_group": 2,
                "norm_topk_prob": False,
                "routed_scaling_factor": 1.5,
            },
        ),
        for_converter=_AS_PUBLISHED,
        converter_flags=("--no-mtp",),
    ),
)

_FULL = [0, *range(5, 48, 6)]
_SLIDING = [layer for layer in range(48) if layer not in _FULL]
CONFIG = {
    "model_type": "mimo_v2",
    "dtype": "bfloat16",
    "vocab_size": 152576,
    "hidden_size": 4096,
    "intermediate_size": 16384,
    "num_hidden_layers": 48,
    "max_position_embeddings": 1048576,
    "attention_projection_layout": "fused_qkv",
    "attention_value_scale": 0.707,
    "add_full_attention_sink_bias": False,
    "add_swa_attention_sink_bias": True,
    "hybrid_layer_pattern": [int(layer in _SLIDING) for layer in range(48)],
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 192,
    "v_head_dim": 128,
    "swa_num_attention_heads": 64,
    "swa_num_key_value_heads": 8,
    "swa_head_dim": 192,
    "swa_v_head_dim": 128,
    "sliding_window": 128,
    "sliding_window_size": 128,
    "partial_rotary_factor": 0.334,
    "rope_parameters": {"partial_rotary_factor": 0.334, "rope_theta": 10000000, "rope_type": "default"},
    "swa_rope_theta": 10000,
    "moe_layer_freq": [0] + [1] * 47,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "routed_scaling_factor": None,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}


def _inputs(numbers, rows, **others):
    return layers(",".join(map(str, numbers)), under("self_attn", weights(qkv_proj=(rows, 4096)) | others))


PUBLISHED = (
    Published(
        "XiaomiMiMo/MiMo-V2.5",
        "mimo_v2_flash",
        "Its config and a dump. Listed and counted: the text model and the embeddings of speech, unquantized.",
        CONFIG,
        outer(152576, 4096)
        | layers("0-47", norms(4096) | {"self_attn.o_proj.weight": (4096, 8192)})
        | _inputs(_FULL, 13568)
        | _inputs(_SLIDING, 14848, attention_sink_bias=(64,))
        | layers("0", mlp(4096, 16384))
        | layers("1-47", experts(256, 4096, 2048) | {"mlp.gate.e_score_correction_bias": (256,)})
        | {"speech_embeddings.{0-19}.weight": (1280, 1024)},
        values=308_804_995_264,
        aside="speech_embeddings",
    ),
)
