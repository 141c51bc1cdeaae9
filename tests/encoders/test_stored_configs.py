"""The configs that encoders' stores hold must open forever."""

import json

import pytest

from colibri_jax.models.abilities import abilities_of
from colibri_jax.models.config import config_json, read_config
from colibri_jax.models.encoders.registry import FILES, encoders_named
from colibri_jax.models.registry import find_family
from tests.store.probes import ROOT

LINES = map(json.loads, (ROOT / "checkpoints/encoder-configs-v1.jsonl").read_text().splitlines())
STORED = {line["family"]: line["config"] for line in LINES}


def keeps(written, stored):
    """A later release may write further fields."""
    if isinstance(stored, dict):
        return all(key in written and keeps(written[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(written) == len(stored) and all(map(keeps, written, stored))
    return written == stored


def test_every_encoder_family_has_a_sample():
    assert {family.model_type for name in FILES for family in encoders_named(name)} == set(STORED)


@pytest.mark.parametrize("name", STORED)
def test_a_stored_config_opens_and_loses_nothing(name):
    family = find_family(name, "safetensors", "the sample")
    config = read_config(family.config_class, STORED[name])
    assert family.model_type == name and "generate" not in abilities_of(config)
    assert keeps(json.loads(json.dumps(config_json(family, config))), STORED[name])
    assert len(family.layers(config)) == STORED[name]["layers"]
