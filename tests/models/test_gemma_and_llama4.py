"""Spellings and refusals that the tiny models of `tests/specimens` do not reach."""

from dataclasses import replace

import pytest

from colibri_jax.errors import ModelError
from colibri_jax.models.header import Fields, GgufHeader
from colibri_jax.models.registry import FAMILIES, find_family
from tests.specimens.gemma import FULL, PUBLISHED, SLIDING


def from_hf(**values):
    return find_family(values["model_type"], "safetensors", "config.json").config_from_hf(Fields(values, "config.json"))


@pytest.mark.parametrize(
    "own_keys",
    [{}, {"rope.global.freq_base": 1e6, "rope.local.freq_base": 1e4, "final_logit_softcapping": 30.0}],
    ids=["no rotation", "its own names and a cap"],
)
def test_ollamas_gemma_3_is_the_published_model(own_keys):
    keys = {
        "block_count": 34,
        "context_length": 131072,
        "embedding_length": 2560,
        "feed_forward_length": 10240,
        "attention.head_count": 8,
        "attention.head_count_kv": 4,
        "attention.key_length": 256,
        "attention.sliding_window": 1024,
    }
    header = GgufHeader(Fields(keys | own_keys, "model.gguf"), {"token_embd.weight": (262208, 2560)}, None)
    assert FAMILIES["gemma3"].config_from_gguf(header) == replace(from_hf(**PUBLISHED[0].config), is_multimodal=False)


def test_only_the_unified_gemma_4_lacks_embeddings_for_each_layer_by_default():
    assert from_hf(model_type="gemma4_text").per_layer_width == 256
    assert from_hf(model_type="gemma4_unified", text_config={"model_type": "gemma4_unified_text"}).per_layer_width == 0


@pytest.mark.parametrize(
    ("model_type", "values", "message"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma4_text", {"hidden_activation": "silu"}, "hidden_activation"),
        ("gemma4_text", {"per_layer_config": {"03": {"sliding_window": 8}}}, "sliding_window cannot differ"),
        (
            "gemma4_text",
            {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL], "num_kv_shared_layers": 1},
            "no layer of its kind",
        ),
        ("llama4_text", {"num_experts_per_tok": 2}, "num_experts_per_tok"),
    ],
)
def test_a_variant_that_would_be_computed_wrongly_is_refused(model_type, values, message):
    with pytest.raises(ModelError, match=message):
        find_family(model_type, "safetensors", "").layers(from_hf(model_type=model_type, **values))
