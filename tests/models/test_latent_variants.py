"""How sources describe the models with latent attention, where their specimens do not show it."""

import json

import gguf
import numpy as np
import pytest

from colibri_jax.errors import ModelError
from colibri_jax.models.config import Config, config_json, read_config, stored_config
from colibri_jax.models.header import Fields, GgufHeader
from colibri_jax.models.registry import FAMILIES
from tests import specimens, tiny
from tests.models.checks import TOKENS, logits

PUBLISHED = {model.family: model.config for model in specimens.published()}
GLM = FAMILIES["glm_moe_dsa"]
GLM_5_2 = tuple(layer for layer, kind in enumerate(PUBLISHED["glm_moe_dsa"]["indexer_types"]) if kind == "shared")

# The keys of Ollama's converter, for the shape in `tiny`.
OLLAMA_KEYS = {
    "block_count": 3, "context_length": 256, "embedding_length": 64, "feed_forward_length": 96,
    "attention.head_count": 7, "attention.head_count_kv": 7, "attention.layer_norm_rms_epsilon": 1e-5,
    "attention.key_length": 40, "attention.value_length": 16, "attention.q_lora_rank": 32, "attention.kv_lora_rank": 48,
    "attention.key_length_mla": 56, "attention.value_length_mla": 48, "rope.dimension_count": 8, "rope.freq_base": 1e4,
    "expert_count": 8, "expert_used_count": 3, "expert_shared_count": 2, "expert_feed_forward_length": 32,
    "expert_gating_func": 2, "expert_weights_norm": True, "expert_weights_scale": 1.5, "leading_dense_block_count": 1,
}  # fmt: skip


def from_hf(family, published_as=None, **changes):
    config = PUBLISHED[published_as or family]
    return FAMILIES[family].config_from_hf(Fields(config.get("text_config", config) | changes, "config.json"))


@pytest.mark.parametrize(
    ("changes", "sharing"),
    [
        ({}, GLM_5_2),
        ({"index_topk_pattern": "F" * 76 + "SS"}, (76, 77)),
        ({"index_topk_pattern": ["full", "shared"] + ["full"] * 76}, (1,)),
        ({"index_topk_freq": 1}, ()),
    ],
)
def test_only_a_model_that_shares_indexers_leaves_the_flat_config(changes, sharing):
    config = from_hf("glm_moe_dsa", indexer_types=None, **changes)
    assert config.layers_without_indexer == sharing
    assert isinstance(stored_config(GLM, config), Config) == (not sharing)
    assert read_config(GLM.config_class, json.loads(json.dumps(config_json(GLM, config)))) == config


@pytest.mark.parametrize(
    ("keys", "with_weights", "sharing"),
    [
        ({}, range(8), ()),
        ({}, (0, 4), (1, 2, 3, 5, 6, 7)),
        ({"context_length": 1 << 20}, range(8), GLM_5_2[:4]),
        ({"context_length": 1 << 20, "attention.indexer.types": [True] * 8}, range(8), ()),
        ({"attention.indexer.types": [True] * 7 + [False]}, range(8), (7,)),
    ],
)
def test_a_gguf_tells_of_shared_indexers_by_a_list_by_its_tensors_or_by_its_context(keys, with_weights, sharing):
    indexer = {f"attention.indexer.{key}": 16 for key in ("head_count", "key_length", "top_k")}
    fields = Fields(OLLAMA_KEYS | indexer | {"block_count": 8, "vocab_size": 300} | keys, "model.gguf")
    header = GgufHeader(fields, {f"blk.{layer}.indexer.proj.weight": (16, 64) for layer in with_weights}, list)
    assert GLM.config_from_gguf(header).layers_without_indexer == sharing


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("glm_moe_dsa", {"indexer_types": ["shared"] * 78}, "first layer has no indexer"),
        ("glm_moe_dsa", {"indexer_types": ["full"]}, "each of 78 layers"),
        ("glm_moe_dsa", {"indexer_types": None, "index_topk_pattern": "FX" * 39}, "full or shared"),
        ("deepseek_v32", {"published_as": "glm_moe_dsa"}, "reuse another's indexer"),
        ("glm5_next", {"indexer_types": ["full"] * 7 + ["shared"] * 38}, "reuse another's indexer"),
        ("glm5_next", {"index_kpool": 3}, "pools of 3"),
        ("glm5_next", {"index_kpool_always_select_tail": False}, "select_tail"),
        ("glm5_next", {"linear_attn_config": {"gate_lower_bound": "low"}}, "negative number"),
        ("kimi_linear", {"mla_use_nope": False}, "mla_use_nope"),
        ("kimi_k3", {"dsa_config": {"index_rope_dim": 64}}, "index_rope_dim"),
        ("kimi_k3", {"dsa_config": {"dsa_layers": [4]}}, "dsa_layers"),
    ],
)
def test_a_variant_that_would_be_computed_wrongly_is_refused(family, changes, cause):
    with pytest.raises(ModelError, match=cause):
        from_hf(family, **changes)


def test_ollamas_file_of_glm_flash_agrees_with_transformers(tmp_path):
    model = tiny.save_hf(tmp_path / "hf", "glm4_moe_lite", n_group=1, topk_group=1)
    writer = gguf.GGUFWriter(path := tmp_path / "model.gguf", "glm4moelite")
    for key, value in OLLAMA_KEYS.items():
        writer.add_key_value(f"glm4moelite.{key}", value, gguf.GGUFValueType.get_type(value))
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.DEEPSEEK2, 3), tiny.hf_weights(tmp_path / "hf")
    for name, values in tensors.items():
        parts = {name.replace("correction_bias", "correction.bias"): values}
        if "kv_b_proj" in name:
            keys, head_values = np.split(values.reshape(7, -1, 48), [32], axis=1)
            parts = {name.replace("kv_b", "k_b"): keys.swapaxes(1, 2), name.replace("kv_b", "v_b"): head_values}
        elif ".experts." in name:
            stack = [tensors[name.replace(".experts.0.", f".experts.{expert}.")] for expert in range(8)]
            parts = {name.replace(".experts.0.", ".experts."): np.stack(stack)} if ".experts.0." in name else {}
        for part, each in parts.items():
            writer.add_tensor(names.get_name(part, try_suffixes=(".weight", ".bias")), np.ascontiguousarray(each))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    np.testing.assert_allclose(logits(path), tiny.logits_of(model, TOKENS), atol=1e-4)
