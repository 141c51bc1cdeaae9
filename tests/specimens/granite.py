"""Dense Granite, Granite with a shared expert, and Granite 4."""

from tests.models.published import Published, attention, layers, mlp, norms, outer, under, weights
from tests.models.respelling import saved_with, with_long_memory
from tests.specimens import Specimen

MULTIPLIERS = {
    "attention_multiplier": 0.3, "embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 2.0,
}  # fmt: skip
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 32, "shared_intermediate_size": 48}
OTHER = {"tie_word_embeddings": True, "attention_bias": True, "num_key_value_heads": 1, "rope_theta": 500.0}


def with_given_layer_types(config, shape):
    return config | {"layer_types": shape["layer_types"]}


SPECIMENS = (
    Specimen("granite", (MULTIPLIERS, MULTIPLIERS | OTHER | {"mlp_bias": True})),
    Specimen("granitemoeshared", (MULTIPLIERS | EXPERTS, OTHER | EXPERTS | {"shared_intermediate_size": 0})),
    Specimen(
        "granitemoehybrid",
        (
            MULTIPLIERS | EXPERTS | {
                "layer_types": ["mamba", "attention"], "position_embedding_type": "nope", "mamba_n_heads": 8,
                "mamba_d_state": 24,
            },
            MULTIPLIERS | OTHER | {
                "layer_types": ["full_attention", "linear_attention"], "position_embedding_type": "rope",
                "num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 80, "mamba_n_heads": 6,
                "mamba_expand": 3, "mamba_n_groups": 3, "mamba_d_state": 16, "mamba_d_conv": 3,
                "mamba_proj_bias": True, "mamba_conv_bias": False,
            },
        ),
        save=saved_with("granitemoehybrid", with_given_layer_types, adjust=with_long_memory),
    ),
)  # fmt: skip

_MAMBA = under("mamba", weights(in_proj=(17024, 4096), conv1d=(8704, 1, 4), norm=(8192,), out_proj=(4096, 8192)) | {
    "conv1d.bias": (8704,), "A_log": (128,), "D": (128,), "dt_bias": (128,),
})  # fmt: skip
_DEFAULTS = {
    "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
    "num_attention_heads": 32, "max_position_embeddings": 2048, "dtype": "bfloat16",
}  # fmt: skip
_DEFAULT_EXPERTS = under("block_sparse_moe", weights(
    input_linear=(8, 22016, 4096), output_linear=(8, 4096, 11008), **{"router.layer": (8, 4096)},
)) | under("shared_mlp", weights(input_linear=(2048, 4096), output_linear=(4096, 1024)))  # fmt: skip

PUBLISHED = (
    Published(
        "transformers/granite-default", "granite", "transformers' default config, and the names that it saves.",
        _DEFAULTS | {"model_type": "granite"},
        outer(32000, 4096) | layers("0-31", attention(4096, 4096, 4096) | mlp(4096, 11008)),
        6_738_415_616,
    ),
    Published(
        "transformers/granitemoeshared-default", "granitemoeshared",
        "transformers' default config with a shared expert, and the names that it saves.",
        _DEFAULTS | {"model_type": "granitemoeshared", "shared_intermediate_size": 1024},
        outer(32000, 4096) | layers("0-31", attention(4096, 4096, 4096) | _DEFAULT_EXPERTS),
        37_441_769_472,
    ),
    Published(
        "transformers/granitemoehybrid-default", "granitemoehybrid",
        "transformers' default config with attention in every eighth layer, and the names that it saves.",
        _DEFAULTS | {"model_type": "granitemoehybrid", "layer_types": (["mamba"] * 7 + ["attention"]) * 4},
        outer(32000, 4096) | layers("0-31", norms(4096) | _DEFAULT_EXPERTS) | layers("0-6,8-14,16-22,24-30", _MAMBA)
        | layers("7,15,23,31", attention(4096, 4096, 4096)),
        38_456_152_576,
    ),
)  # fmt: skip
