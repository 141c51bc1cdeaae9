"""Nemotron-H and Nemotron 3."""

import math

from tests.models.published import Published, layers, under, weights
from tests.models.respelling import saved_with, with_long_memory, without
from tests.specimens import Specimen

COMMON = {
    "head_dim": 24, "layer_norm_epsilon": 1e-3, "n_routed_experts": 8, "moe_shared_expert_intermediate_size": 48,
    "use_cache": False,  # transformers' cache fails if the first layer has no state.
}  # fmt: skip


def with_given_pattern(config, shape):
    """The first spelling has a letter for each layer, and JSON's extension for infinity."""
    if not (pattern := shape.get("hybrid_override_pattern")):
        return config
    own = {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern), "time_step_limit": [0.0, math.inf]}
    return without(config, "layers_block_type") | own


SPECIMENS = (
    Specimen(
        "nemotron_h",
        (
            COMMON | {
                "hybrid_override_pattern": "MEM*E", "mamba_num_heads": 8, "mamba_head_dim": 24, "n_groups": 2,
                "ssm_state_size": 40, "moe_intermediate_size": 64, "moe_latent_size": 32, "num_experts_per_tok": 3,
                "routed_scaling_factor": 2.5,
            },
            COMMON | {
                "layers_block_type": ["mlp", "linear_attention", "moe", "full_attention"], "mamba_num_heads": 4,
                "mamba_head_dim": 32, "n_groups": 4, "ssm_state_size": 16, "conv_kernel": 3, "use_bias": True,
                "mlp_bias": True, "moe_intermediate_size": 32, "n_group": 2, "norm_topk_prob": False,
            },
        ),
        save=saved_with("nemotron_h", with_given_pattern, adjust=with_long_memory),
        is_design=True,
    ),
)  # fmt: skip

PATTERN = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"


def _layers(letter, mixer):
    numbers = ",".join(str(layer) for layer, found in enumerate(PATTERN) if found == letter)
    return layers(numbers, weights(norm=(2688,)) | under("mixer", mixer), "backbone")


def _network(prefix, hidden):
    return under(prefix, weights(up_proj=(hidden, 2688), down_proj=(2688, hidden)))


PUBLISHED = (
    Published(
        "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "nemotron_h",
        "Public excerpts of its config, and the names that transformers and llama.cpp's converter expect.",
        {
            "model_type": "nemotron_h", "vocab_size": 131072, "hidden_size": 2688, "intermediate_size": 1856,
            "num_hidden_layers": 52, "hybrid_override_pattern": PATTERN, "num_attention_heads": 32,
            "num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 262144, "mamba_num_heads": 64,
            "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8, "conv_kernel": 4, "n_routed_experts": 128,
            "num_experts_per_tok": 6, "moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712,
            "n_shared_experts": 1, "routed_scaling_factor": 2.5, "norm_topk_prob": True, "mlp_hidden_act": "relu2",
            "tie_word_embeddings": False, "torch_dtype": "bfloat16",
        },
        weights(lm_head=(131072, 2688)) | under("backbone", weights(embeddings=(131072, 2688), norm_f=(2688,)))
        | _layers("M", weights(in_proj=(10304, 2688), conv1d=(6144, 1, 4), norm=(4096,), out_proj=(2688, 4096))
                  | {"conv1d.bias": (6144,), "A_log": (64,), "D": (64,), "dt_bias": (64,)})
        | _layers("*", weights(q_proj=(4096, 2688), k_proj=(256, 2688), v_proj=(256, 2688), o_proj=(2688, 4096)))
        | _layers("E", _network("experts.{0-127}", 1856) | _network("shared_experts", 3712)
                  | {"gate.weight": (128, 2688), "gate.e_score_correction_bias": (128,)}),
        31_577_940_288,
    ),
)  # fmt: skip
