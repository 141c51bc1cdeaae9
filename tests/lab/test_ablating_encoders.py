"""An ablation measures generation, which an encoder lacks."""

import pytest

from colibri_jax.lab.ablations.ablation import ablate
from colibri_jax.models.abilities import AbilityError
from tests.encoders.tiny import save_embedder


def test_an_encoder_is_refused_before_anything_is_written(tmp_path):
    save_embedder(tmp_path / "embedder")
    spec = {"model": str(tmp_path / "embedder"), "base": {"cold_dir": str(tmp_path / "cold")}}
    spec["vary"] = {"hot_layers": [0, 1]}
    with pytest.raises(AbilityError, match="embedder is an embedder"):
        ablate(spec, tmp_path / "run")
    assert not (tmp_path / "run").exists() and not list(tmp_path.glob("cold/*"))
