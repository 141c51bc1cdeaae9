"""What the specimens of DeepSeek V4 and V4.1 do not show: FP4 experts, Engram's constants, and what is refused."""

import json

import numpy as np
import pytest
import tokenizers

from colibri_jax.errors import ModelError
from colibri_jax.models.header import Fields
from colibri_jax.models.registry import FAMILIES
from colibri_jax.store.sources.from_safetensors import config_source, folder_source
from colibri_jax.store.sources.sharded import find_table
from colibri_jax.store.sources.token_classes import token_classes
from tests.models.checks import TOKENS, logits
from tests.specimens import deepseek_v4, deepseek_v41

V4, V41 = deepseek_v4.PUBLISHED[0].config, deepseek_v41.PUBLISHED[0].config["text_config"]


def config_of(family, values):
    return FAMILIES[family].config_from_hf(Fields(values, "config.json"))


def test_fp4_experts_differ_from_their_floats_only_by_the_rounding_of_activations(tmp_path):
    """That may tip a close choice of a router or an indexer, which moves a logit by 1. So here they choose all."""
    (specimen,) = deepseek_v41.SPECIMENS
    shape = specimen.shapes[1] | specimen.for_converter | {"moe_intermediate_size": 32}
    shape |= {"num_experts_per_tok": shape["n_routed_experts"], "index_topk": len(TOKENS)}
    oracle = specimen.saved(tmp_path, shape)(TOKENS)
    np.testing.assert_allclose(logits(tmp_path, kv_dtype="f32", kernels="jax"), oracle, atol=1e-4)
    assert 1e-4 < np.abs(logits(tmp_path, kv_dtype="f32") - oracle).max() < 0.02


def test_engram_has_the_published_constants_whatever_the_version_of_numpy():
    first, second = config_of("deepseek_v41", V41).engram.tables
    assert first.multipliers == (76632096046245, 4839876093313, 35959672319349, 73987337458391)
    assert (second.multipliers[0], first.sizes[0], second.sizes[-1]) == (67716810739261, 16000057, 16000889)


def test_tokens_that_differ_in_case_accents_or_spacing_share_a_class():
    groups = [["cafe", " Café", "ＣＡＦＥ\n"], [" ", "\n\t"], ["a b", "A \r b"], ["ab"], ["x\ufffd"], ["X\ufffd"]]
    words = [word for group in groups for word in group]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, " "))
    assert token_classes(tokenizer.to_str()) == tuple(at for at, group in enumerate(groups) for _ in group)


def test_an_fp8_table_is_read_with_a_scale_for_each_row(tmp_path):
    specimen = deepseek_v41.SPECIMENS[0]
    oracle = specimen.saved(tmp_path, specimen.shapes[0] | specimen.for_converter)
    source = folder_source(tmp_path, "tiny")
    table = next(weight for weight in source.family.weights(source.config) if weight.name == "engram_2")
    expected = oracle.tensors["layers.2.engram.embed.weight"]
    np.testing.assert_array_equal(find_table(table, source).floats(7, 100), expected[7:107])


def test_engram_is_not_imported_without_its_tokenizer(tmp_path):
    small = V41 | {"model_type": "deepseek_v41", "n_routed_experts": 6}
    (tmp_path / "config.json").write_text(json.dumps(small))
    with pytest.raises(ModelError, match=r"has no tokenizer\.json"):
        folder_source(tmp_path, "tiny")
    with pytest.raises(ModelError, match=r"need its tokenizer\.json"):
        config_source(tmp_path).read_text()


@pytest.mark.parametrize("row", [[0, 1, 2, 3, 4, 256], [0, 1, 2, 3, 4, -1], [0, 1, 2, 3, 4, 0]])
def test_a_routing_table_must_name_different_experts_of_the_layer(row):
    weights = FAMILIES["deepseek_v4"].weights(config_of("deepseek_v4", V4))
    check = next(weight for weight in weights if weight.name == "token_experts").origins["gguf"][0].change
    with pytest.raises(ModelError, match="routes token 1 to"):
        check(np.array([range(6), row], np.float32))


@pytest.mark.parametrize(
    ("family", "values", "cause"),
    [
        ("deepseek_v4", V4 | {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v4", V4 | {"compress_ratios": [0, 4]}, "needs a compression ratio"),
        ("deepseek_v4", V4 | {"layer_types": ["full_attention"] * 43}, "layer_types"),
        ("deepseek_v4", V4 | {"o_groups": 7}, "output groups"),
        ("deepseek_v41", V41 | {"gate_temp": 2.0}, "gate_temp"),
        ("deepseek_v41", V41 | {"kv_source_layer_ids": [2, 8, 14]}, "Layer 20"),
        ("deepseek_v41", V41 | {"kv_source_layer_ids": [2, 3, 20]}, "must be index sources"),
        ("deepseek_v41", V41 | {"candidate_source_layer_id": 14}, "candidate source"),
        ("deepseek_v41", V41 | {"candidate_topk_blocks": 64}, "fewer than the 512"),
        ("deepseek_v41", V41 | {"engram_vocab_size": 1000}, "engram_num_embeddings"),
        ("deepseek_v41", V41 | {"engram_layer_ids": [1, 40]}, "Engram layers"),
    ],
)
def test_variants_that_would_be_computed_wrongly_are_refused(family, values, cause):
    with pytest.raises(ModelError, match=cause):
        config_of(family, values)
