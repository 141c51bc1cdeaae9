"""Llama 4."""

from tests.models.published import Published, attention, layers, mlp, outer, under
from tests.specimens import Specimen

LLAMA4 = Specimen(
    "llama4",
    (
        {
            "head_dim": 16,
            "intermediate_size": 32,
            "num_local_experts": 6,
            "no_rope_layer_interval": 2,
            "attention_chunk_size": 24,
            "floor_scale": 16,
            "attn_scale": 0.5,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 16.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 1.0,
                "original_max_position_embeddings": 64,
            },
        },
        {
            "num_hidden_layers": 3,
            "head_dim": 8,
            "intermediate_size_mlp": 128,
            "num_local_experts": 3,
            "interleave_moe_layer_step": 2,
            "no_rope_layers": [0, 1, 1],
            "attention_chunk_size": 70,
            "use_qk_norm": False,
            "attn_temperature_tuning": False,
            "floor_scale": 16,
            "attention_bias": True,
            "tie_word_embeddings": True,
        },
    ),
    oracle="llama4_text",
    for_converter={
        "num_hidden_layers": 4,
        "intermediate_size_mlp": 128,
        "interleave_moe_layer_step": 2,
        "no_rope_layer_interval": 4,
        "attention_chunk_size": 8192,
        "floor_scale": 8192,
    },
)
SPECIMENS = (LLAMA4,)

EXPERTS = {
    "router.weight": (16, 5120),
    "experts.gate_up_proj": (16, 5120, 16384),
    "experts.down_proj": (16, 8192, 5120),
} | mlp(5120, 8192, "shared_expert")

PUBLISHED = (
    Published(
        "unsloth/Llama-4-Scout-17B-16E-Instruct",
        "llama4",
        "Parts of the config from several copies, and the names that transformers saves, without the vision tower.",
        {
            "model_type": "llama4",
            "torch_dtype": "bfloat16",
            "text_config": {
                "model_type": "llama4_text",
                "vocab_size": 202048,
                "hidden_size": 5120,
                "intermediate_size": 8192,
                "intermediate_size_mlp": 16384,
                "num_hidden_layers": 48,
                "num_attention_heads": 40,
                "num_key_value_heads": 8,
                "head_dim": 128,
                "num_local_experts": 16,
                "num_experts_per_tok": 1,
                "interleave_moe_layer_step": 1,
                "no_rope_layers": [],
                "attention_chunk_size": 8192,
                "use_qk_norm": True,
                "max_position_embeddings": 10485760,
                "rms_norm_eps": 1e-5,
                "rope_theta": 500000.0,
                "rope_scaling": {
                    "rope_type": "llama3",
                    "factor": 16.0,
                    "low_freq_factor": 1.0,
                    "high_freq_factor": 1.0,
                    "original_max_position_embeddings": 8192,
                },
            },
        },
        under(
            "language_model",
            outer(202048, 5120) | layers("0-47", attention(5120, 5120, 1024) | under("feed_forward", EXPERTS)),
        ),
        values=107_769_861_120,
    ),
)
