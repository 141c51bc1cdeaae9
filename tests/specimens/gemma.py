"""Gemma 3 and 4."""

from tests.models.published import Published, attention, layers, mlp, norms, outer, under, weights
from tests.specimens import Specimen

SLIDING, FULL = "sliding_attention", "full_attention"


def with_random_scalars(model, random):
    for name, values in [*model.named_parameters(), *model.named_buffers()]:
        if name.endswith(("layer_scalar", "scale")) and "embed" not in name:
            values.copy_(values.new_tensor(random.uniform(0.5, 1.5, values.shape)))
        elif name.endswith(("q_norm.weight", "k_norm.weight")):
            values *= 0.5  # Nothing else scales the scores, and steep ones magnify rounding.


def with_gains_around_one(model, random):
    for name, values in model.named_parameters():
        if "norm" in name:
            values -= 1


GEMMA3 = Specimen(
    "gemma3",
    (
        {
            "head_dim": 32,
            "query_pre_attn_scalar": 24,
            "sliding_window": 20,
            "layer_types": [SLIDING, FULL],
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
        {
            "num_hidden_layers": 3,
            "num_key_value_heads": 1,
            "head_dim": 8,
            "sliding_window": 70,
            "layer_types": [FULL, SLIDING, SLIDING],
            "rope_local_base_freq": 300.0,
            "final_logit_softcapping": 2.0,
            "attention_bias": True,
            "tie_word_embeddings": False,
        },
    ),
    oracle="gemma3_text",
    adjust=with_gains_around_one,
    for_converter={"num_hidden_layers": 6, "layer_types": None, "query_pre_attn_scalar": 32},
)
GEMMA4 = Specimen(
    "gemma4",
    (
        {
            "num_hidden_layers": 4,
            "layer_types": [SLIDING, FULL] * 2,
            "sliding_window": 20,
            "head_dim": 16,
            "global_head_dim": 32,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "vocab_size_per_layer_input": 300,
            "hidden_size_per_layer_input": 32,
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
            "final_logit_softcapping": 3.0,
        },
        {
            "num_hidden_layers": 3,
            "layer_types": [SLIDING, FULL, FULL],
            "sliding_window": 70,
            "head_dim": 8,
            "global_head_dim": 24,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "num_kv_shared_layers": 1,
            "hidden_size_per_layer_input": 0,
            "tie_word_embeddings": False,
        },
    ),
    oracle="gemma4_text",
    adjust=with_random_scalars,
    is_design=True,
)
SPECIMENS = (GEMMA3, GEMMA4)


def second_norms(width):
    return weights(pre_feedforward_layernorm=(width,), post_feedforward_layernorm=(width,))


def gemma4_layer(width, head_width, hidden, own=256):
    queries = weights(q_proj=(8 * head_width, width), q_norm=(head_width,), o_proj=(width, 8 * head_width))
    keys = weights(k_proj=(head_width, width), v_proj=(head_width, width), k_norm=(head_width,))
    per_layer = weights(
        per_layer_input_gate=(own, width), per_layer_projection=(width, own), post_per_layer_input_norm=(width,)
    )
    halves = under("self_attn", queries | keys) | mlp(width, hidden)
    return norms(width) | second_norms(width) | halves | per_layer | {"layer_scalar": (1,)}


GEMMA3_4B = outer(262208, 2560, has_head=False, model="language_model.model") | layers(
    "0-33", attention(2560, 2048, 1024, qk_norm=256) | second_norms(2560) | mlp(2560, 10240), "language_model.model"
)
TEXT = "model.language_model"
GEMMA4_E2B = (
    outer(262144, 1536, has_head=False, model=TEXT)
    | under(
        TEXT,
        weights(
            embed_tokens_per_layer=(262144, 8960),
            per_layer_model_projection=(8960, 1536),
            per_layer_projection_norm=(256,),
        ),
    )
    | layers("0-3,5-8,10-13", gemma4_layer(1536, 256, 6144), TEXT)
    | layers("4,9,14", gemma4_layer(1536, 512, 6144), TEXT)
    | layers("15-18,20-23,25-28,30-33", gemma4_layer(1536, 256, 12288), TEXT)
    | layers("19,24,29,34", gemma4_layer(1536, 512, 12288), TEXT)
)

PUBLISHED = (
    Published(
        "google/gemma-3-4b-it",
        "gemma3",
        "A copy of the config, and the names that transformers saves, without the vision tower.",
        {
            "model_type": "gemma3",
            "torch_dtype": "bfloat16",
            "text_config": {
                "model_type": "gemma3_text",
                "hidden_size": 2560,
                "intermediate_size": 10240,
                "num_hidden_layers": 34,
                "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
                "sliding_window": 1024,
            },
        },
        GEMMA3_4B,
        values=3_880_263_168,
    ),
    Published(
        "google/gemma-4-E2B-it",
        "gemma4",
        "A copy of the config, the text model's size, and the names that transformers saves or passes over.",
        {
            "model_type": "gemma4",
            "dtype": "bfloat16",
            "text_config": {
                "model_type": "gemma4_text",
                "vocab_size": 262144,
                "hidden_size": 1536,
                "intermediate_size": 6144,
                "use_double_wide_mlp": True,
                "num_hidden_layers": 35,
                "layer_types": ([SLIDING] * 4 + [FULL]) * 7,
                "sliding_window": 512,
                "num_attention_heads": 8,
                "num_key_value_heads": 1,
                "num_global_key_value_heads": None,
                "head_dim": 256,
                "global_head_dim": 512,
                "num_kv_shared_layers": 20,
                "hidden_size_per_layer_input": 256,
                "vocab_size_per_layer_input": 262144,
                "max_position_embeddings": 131072,
                "final_logit_softcapping": 30.0,
                "rope_parameters": {
                    FULL: {"partial_rotary_factor": 0.25, "rope_theta": 1e6, "rope_type": "proportional"},
                    SLIDING: {"rope_theta": 1e4, "rope_type": "default"},
                },
            },
        },
        GEMMA4_E2B,
        values=4_647_449_891,
        aside=r"layers\.(1[5-9]|[23]\d)\.self_attn\.[kv]_",
        surplus=34 * 256,
    ),
)
