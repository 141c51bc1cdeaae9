"""GLM-5.2, whose layers share indexers, and GLM-5.3-Flash."""

import functools
import json

from tests import tiny
from tests.models import published
from tests.models.published import Published, layers, under, weights
from tests.specimens import Specimen
from tests.specimens.kimi import kda_tensors


def save_sharing(folder, shape):
    """transformers would write the list of kinds, whichever way the shape gives it."""
    model = tiny.save_hf(folder, "glm_moe_dsa", **shape)
    config = json.loads((path := folder / "config.json").read_text())
    assert "shared" in config.pop("indexer_types")
    path.write_text(json.dumps(config | shape))
    return functools.partial(tiny.logits_of, model)


def save_flash(folder, shape):
    """With the smallest vision tower, and the keys that only the publisher's config has."""
    import transformers

    text = tiny.SHAPE | shape
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 8}
    values = {"text_config": text, "vision_config": vision | {"projection_intermediate_size": 8}, "vocab_size": 300}
    model = tiny.save_random(folder, "glm5_next", values, build=transformers.Glm5NextForConditionalGeneration)
    config = json.loads((path := folder / "config.json").read_text())
    path.write_text(json.dumps(config | {"text_config": config["text_config"] | shape}))
    return functools.partial(tiny.logits_of, model)


_FLASH = {
    "pad_token_id": None, "num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 48, "qk_nope_head_dim": 32,
    "v_head_dim": 16, "index_n_heads": 24, "index_head_dim": 24, "n_routed_experts": 8, "num_experts_per_tok": 3,
    "moe_intermediate_size": 32, "mla_use_nope": True, "rms_norm_eps": 1e-3,
}  # fmt: skip

SPECIMENS = (
    Specimen(
        "glm_moe_dsa",
        (
            {"num_hidden_layers": 4, "indexer_types": ["full", "shared", "full", "shared"]},
            {"num_hidden_layers": 4, "index_topk_freq": 3, "index_skip_topk_offset": 2, "index_topk": 33},
        ),
        save=save_sharing,
    ),
    Specimen(
        "glm5_next",
        (
            _FLASH | {
                "num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"],
                "mlp_layer_types": ["dense", "sparse", "sparse"], "first_k_dense_replace": 1, "swiglu_limit": 0.8,
                "index_topk": 20, "index_kpool": 4, "linear_attn_config": {
                    "num_heads": 4, "head_dim": 24, "short_conv_kernel_size": 4, "gate_lower_bound": -2.0,
                },
            },
            _FLASH | {
                "layer_types": ["indexed_attention", "linear_attention"], "mlp_layer_types": ["sparse", "dense"],
                "index_topk": 18, "index_kpool": 3, "linear_num_heads": 3, "linear_head_dim": 16,
                "linear_conv_kernel_dim": 3, "linear_lower_bound": None, "hc_mult": 3, "hc_sinkhorn_iters": 2,
                "hc_eps": 0.01, "n_group": 4, "topk_group": 2, "n_shared_experts": 2, "norm_topk_prob": False,
            },
        ),
        save=save_flash,
        is_design=True,
    ),
)  # fmt: skip

_GLM_5_1 = next(model for model in published.MODELS if model.name == "zai-org/GLM-5.1")
_WITH_INDEXER = ",".join(map(str, (0, 1, *range(2, 79, 4))))
_ATTENDING = ",".join(map(str, range(3, 45, 4)))
_RECURRENT = ",".join(f"{first}-{min(first + 2, 44)}" for first in range(0, 45, 4))
_FLASH_ATTENTION = (
    published.latent(4096, 1536, 16384, 32768, 16384)
    | published.indexer(4096, 1536, 32)
    | under("self_attn", weights(kv_a_proj_with_mqa=(512, 4096)))
    | under("self_attn.indexer", {"index_kpool_compress_ape": (4, 128), "index_kpool_compress_gate": (128, 4096)})
)
_CONNECTIONS = {
    f"hc_{site}_{part}": shape
    for site in ("attn", "ffn")
    for part, shape in (("fn", (24, 16384)), ("base", (24,)), ("scale", (3,)))
}
_TEXT = "model.language_model"

# fmt: off
PUBLISHED = (
    Published(
        "zai-org/GLM-5.2", "glm_moe_dsa",
        "Its config, and GLM-5.1's tensors less the indexers that the config leaves out.",
        _GLM_5_1.config | {
            "max_position_embeddings": 1_048_576, "head_dim": 192, "index_topk_freq": 4, "index_skip_topk_offset": 3,
            "index_topk_pattern": None, "rope_parameters": {"rope_theta": 8_000_000, "rope_type": "default"},
            "indexer_types": ["full"] * 2 + ["full", "shared", "shared", "shared"] * 19,
        },
        {name: shape for name, shape in _GLM_5_1.folded.items() if ".indexer." not in name}
        | layers(_WITH_INDEXER, published.indexer(6144, 2048, 32)),
        753_329_940_480, aside=r"layers\.78\.",
    ),
    Published(
        "zai-org/GLM-5.3-Flash", "glm5_next",
        "Its config's sizes, and the names that transformers saves: the text model, as floats. No published count.",
        {"model_type": "glm5_next", "text_config": published.shaped(
            "glm5_next_text", 154880, 4096, 12288, 45, 64, 64, 1_048_576, dtype="bfloat16", rms_norm_eps=1e-5,
            q_lora_rank=1536, kv_lora_rank=512, qk_nope_head_dim=256, qk_rope_head_dim=0, v_head_dim=256, head_dim=0,
            mla_use_nope=True, index_n_heads=32, index_head_dim=128, index_topk=2048, index_kpool=4,
            index_kpool_compress=True, index_kpool_always_select_tail=True, indexer_types=["full"] * 45, mhc=True,
            linear_attn_config={
                "num_heads": 64, "head_dim": 128, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0,
            },
            hc_mult=4, first_k_dense_replace=3, n_routed_experts=288, num_experts_per_tok=8, n_shared_experts=1,
            moe_intermediate_size=2048, routed_scaling_factor=2.5, swiglu_limit=10.0, num_nextn_predict_layers=1,
        )},
        published.outer(154880, 4096, model=_TEXT) | layers("0-44", _CONNECTIONS, _TEXT)
        | layers(_ATTENDING, _FLASH_ATTENTION, _TEXT) | layers(_RECURRENT, kda_tensors(4096, 64, (64,)), _TEXT)
        | layers("0-2", published.mlp(4096, 12288), _TEXT)
        | layers("3-44", published.deepseek_experts(288, 4096, 2048), _TEXT),
        313_326_811_966,
        surplus=45 * 2 * (24 - 3),  # Each site's three scales are repeated.
    ),
)
# fmt: on
