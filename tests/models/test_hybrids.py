"""What the families with Mamba, lightning or block-sparse attention make of their configs."""

import pytest

from colibri_jax.errors import ModelError
from colibri_jax.models.header import Fields
from colibri_jax.models.registry import FAMILIES
from tests import specimens

CONFIGS = {model.family: model.config.get("text_config", model.config) for model in specimens.published()}


def config_of(family, **changes):
    return FAMILIES[family].config_from_hf(Fields(CONFIGS[family] | changes, "config.json"))


def test_every_layer_of_nemotron_has_experts_so_that_it_prefetches_for_the_next():
    layers = FAMILIES["nemotron_h"].layers(config_of("nemotron_h"))
    assert [bool(layer.experts) for layer in layers] == [True] * 23
    assert len(set(layers)) == 2


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("nemotron_h", {"hybrid_override_pattern": "MXE"}, "'X' in hybrid_override_pattern"),
        ("nemotron_h", {"time_step_limit": [0.001, 100.0]}, "time_step_limit"),
        ("nemotron_h", {"n_groups": 7}, "even groups"),
        ("granitemoehybrid", {"layer_types": ["mamba"]}, "an entry for each layer"),
        ("granitemoehybrid", {"layer_types": [["mamba"]] * 40}, "in layer_types"),
        ("minimax", {"postnorm": False}, "postnorm"),
        ("minimax_m2", {"scoring_func": "softmax"}, "scoring_func"),
        ("minimax_m3_vl", {"sparse_attention_config": {"sparse_init_block": 1}}, "sparse_init_block"),
        ("minimax_m3_vl", {"num_key_value_heads": 8}, "a head for each key-value head"),
    ],
)
def test_a_variant_that_would_be_computed_wrongly_is_refused(family, changes, cause):
    with pytest.raises(ModelError, match=cause):
        config_of(family, **changes)
