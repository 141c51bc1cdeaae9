"""Dense Granite, Granite with a shared expert, and Granite 4."""

from tests.models.published import Published, attention, layers, mlp, norms, outer, shaped, under, weights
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

_COMMON = {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "tie_word_embeddings": True, "dtype": "bfloat16"}
_MAMBA = under("mamba", weights(in_proj=(6448, 1536), conv1d=(3328, 1, 4), norm=(3072,), out_proj=(1536, 3072)) | {
    "conv1d.bias": (3328,), "A_log": (48,), "D": (48,), "dt_bias": (48,),
})  # fmt: skip


def _experts(count, width, hidden, shared):
    routed = weights(input_linear=(count, 2 * hidden, width), output_linear=(count, width, hidden))
    own = under("shared_mlp", weights(input_linear=(2 * shared, width), output_linear=(width, shared)))
    return own | under("block_sparse_moe", routed | {"router.layer.weight": (count, width)})


PUBLISHED = (
    Published(
        "ibm-granite/granite-3.1-2b-instruct", "granite",
        "A transcript of its config, and the names that transformers saves. No published count.",
        shaped(
            "granite", 49152, 2048, 8192, 40, 32, 8, 131072, **_COMMON, attention_multiplier=0.015625,
            logits_scaling=8.0, rms_norm_eps=1e-5, rope_theta=5e6,
        ),
        outer(49152, 2048, has_head=False) | layers("0-39", attention(2048, 2048, 512) | mlp(2048, 8192)),
        2_533_525_504,
    ),
    Published(
        "transformers/granitemoeshared-default", "granitemoeshared",
        "No published model: transformers' default config with a shared expert, and the names that it saves.",
        shaped("granitemoeshared", 32000, 4096, 11008, 32, 32, None, 2048, dtype="bfloat16")
        | {"shared_intermediate_size": 1024},
        outer(32000, 4096) | layers("0-31", attention(4096, 4096, 4096) | _experts(8, 4096, 11008, 1024)),
        37_441_769_472,
    ),
    Published(
        "ibm-granite/granite-4.0-h-tiny", "granitemoehybrid",
        "Its config and total_size. No index: the names are those that transformers saves.",
        shaped(
            "granitemoehybrid", 100352, 1536, 512, 40, 12, 4, 131072, **_COMMON, attention_multiplier=0.0078125,
            layer_types=(["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4, logits_scaling=6, mamba_conv_bias=True,
            mamba_d_conv=4, mamba_d_head=64, mamba_d_state=128, mamba_expand=2, mamba_n_groups=1, mamba_n_heads=48,
            mamba_proj_bias=False, num_experts_per_tok=6, num_local_experts=64, position_embedding_type="nope",
            rms_norm_eps=1e-5, rope_scaling=None, rope_theta=10000, shared_intermediate_size=1024,
        ),
        outer(100352, 1536, has_head=False) | layers("0-39", norms(1536) | _experts(64, 1536, 512, 1024))
        | layers("0-4,6-14,16-24,26-34,36-39", _MAMBA) | layers("5,15,25,35", attention(1536, 1536, 512)),
        13_878_074_496 // 2,
    ),
)  # fmt: skip
