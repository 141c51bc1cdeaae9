"""Each family's own config, to and from the flat one that stores hold."""

import dataclasses
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import colibri_jax
from colibri_jax.models import decoder
from colibri_jax.models.config import Config, config_json, read_config
from colibri_jax.models.family import LayerOutput
from colibri_jax.models.registry import FAMILIES

CHECKPOINTS = Path(__file__).parents[2] / "checkpoints"
LINES = map(json.loads, (CHECKPOINTS / "configs-v1.jsonl").read_text().splitlines())
STORED = {line["family"]: line["config"] for line in LINES}


@pytest.mark.parametrize("name", STORED)
def test_a_stored_config_opens_as_its_familys_own_and_is_written_back_unchanged(name):
    family = FAMILIES[name]
    config = read_config(family.config_class, STORED[name])
    assert json.loads(json.dumps(config_json(family, config))) == STORED[name]
    flat = decoder.DecoderConfig.of(Config.from_json(STORED[name]))
    assert list(family.layers(config)) == list(decoder.layers(flat))
    assert family.workload(config) == decoder.workload(flat)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"residual_scale": 0.5}, "residual_scale"), ({"later": 0}, "later"), ({"heads": "four"}, "heads")],
)
def test_a_value_that_the_family_cannot_obey_is_refused(change, cause):
    with pytest.raises(ValueError, match=cause):
        read_config(FAMILIES["llama"].config_class, STORED["llama"] | change)


def test_the_pure_model_obeys_any_field_and_any_list_of_layers(dense):
    with colibri_jax.load(dense, hot_layers=0) as model:
        params = model.params()
    without_layers = dataclasses.replace(params, weights=params.weights | {"layers": []})
    adding_nothing = dataclasses.replace(params, config=dataclasses.replace(params.config, residual_scale=0.0))
    whole, bare, scaled = (
        jax.jit(colibri_jax.forward)(p, np.arange(4)) for p in (params, without_layers, adding_nothing)
    )
    np.testing.assert_allclose(scaled, bare, atol=1e-5)
    assert not np.allclose(whole, bare, atol=0.1)


def test_the_pure_model_runs_a_new_familys_own_layer_although_its_config_has_no_new_field(dense, tmp_path, monkeypatch):
    def passing_through(ops, config, spec, params, x, kv, batch):
        return LayerOutput(x, kv)

    monkeypatch.setitem(
        FAMILIES, "new", dataclasses.replace(FAMILIES["llama"], model_type="new", before_experts=passing_through)
    )
    folder = shutil.copytree(dense, tmp_path / "new")
    (folder / "config.json").write_text(
        json.dumps(json.loads((dense / "config.json").read_text()) | {"model_type": "new"})
    )
    with colibri_jax.load(folder, hot_layers=0) as model:
        np.testing.assert_allclose(colibri_jax.forward(model.params(), [1, 2]), model.logits([1, 2]), atol=1e-4)
