"""A decoder whose files name a pooling embeds. If it has an output matrix, it is a language model too."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import colibri_jax
from colibri_jax import ModelError
from colibri_jax.api.loading import open_model
from colibri_jax.settings.configuration import configure
from colibri_jax.settings.schema import Settings
from colibri_jax.store.importing import repair
from colibri_jax.store.locate import locate_with
from colibri_jax.store.progress import silent
from colibri_jax.store.sources import from_gguf
from colibri_jax.store.store import Store
from tests import tiny
from tests.encoders import tiny as encoders
from tests.store.probes import flip
from tests.store.test_hub import hub  # noqa: F401

TOKENS = [5, 9, 2, 7]


@pytest.fixture(scope="module")
def headless(tmp_path_factory):
    folder = tmp_path_factory.mktemp("headless")
    encoders.save_embedder(folder, "qwen3", num_hidden_layers=1, hidden_act="silu")
    return folder


@pytest.fixture(scope="module")
def gguf(headless):
    return encoders.save_gguf(headless, headless.with_suffix(".gguf"), "qwen3", "LAST")


@pytest.fixture(scope="module")
def pooled(tmp_path_factory):
    """A language model's folder with sentence-transformers' files, and transformers' logits."""
    folder = tmp_path_factory.mktemp("pooled")
    logits = tiny.logits_of(tiny.save_hf(folder, "llama"), TOKENS)
    modules = [{"path": "", "type": "Transformer"}, {"path": "1_Pooling", "type": "Pooling"}]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode": "lasttoken"}))
    return folder, logits


@pytest.fixture
def models(pooled, gguf, tmp_path):
    """What the Hub has."""
    shutil.copytree(pooled[0], tmp_path / "models/pooled")
    (tmp_path / "models/packed").mkdir()
    shutil.copy(gguf, tmp_path / "models/packed/model.gguf")
    return tmp_path / "models"


def test_one_model_embeds_gives_logits_and_embeds_again(pooled, caplog):
    with colibri_jax.load(pooled[0]) as model:
        vector = model.embed([TOKENS])
        with model.record("hidden"), pytest.raises(ModelError, match="as_language_model"):
            model.logits(TOKENS)
        np.testing.assert_allclose(model.logits(TOKENS), pooled[1], atol=1e-4)
        assert "again, as a language model" in caplog.text
        assert model.generate("a", raw=True, max_tokens=2, ignore_eos=True).token_ids
        np.testing.assert_array_equal(model.embed([TOKENS]), vector)


def test_a_command_that_generates_gets_the_language_model(pooled):
    with open_model(configure({"model": pooled[0]}, "the test"), silent, False, needs="generate") as model:
        np.testing.assert_allclose(model.logits(TOKENS), pooled[1], atol=1e-4)


def test_without_an_output_matrix_it_refuses_and_goes_on_embedding(headless):
    with colibri_jax.load(headless) as model:
        with pytest.raises(ModelError, match="is an embedder, so it cannot generate"):
            model.generate("the bird")
        assert model.embed("the bird").shape == (64,)


def test_a_store_from_before_embedders_generates_is_repaired_and_names_the_cure(gguf, tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(from_gguf, "POOLING_TYPES", ())
        with colibri_jax.load(gguf, cold_dir=tmp_path) as model:
            logits, path = model.logits(TOKENS), model.store.path
    assert repair._source_of(Store(path), silent)[0].config == Store(path).outline.config
    with colibri_jax.load(gguf, cold_dir=tmp_path) as model:
        np.testing.assert_array_equal(model.logits(TOKENS), logits)
        with pytest.raises(ModelError, match="delete the store"):
            model.embed([TOKENS])
    shutil.rmtree(path)
    with colibri_jax.load(gguf, cold_dir=tmp_path) as model:
        assert model.embed([TOKENS]).shape == (1, 64)
    with colibri_jax.load(gguf, cold_dir=tmp_path, as_language_model=True, in_place=True) as model:
        np.testing.assert_array_equal(model.logits(TOKENS), logits)


@pytest.mark.parametrize("keep_download", [0, 1 << 30])
@pytest.mark.parametrize("name", ["tiny/pooled", "tiny/packed/model.gguf"])
def test_a_name_on_the_hub_has_a_store_for_each_use(hub, models, tmp_path, name, keep_download):  # noqa: F811
    settings = Settings.parse({"cold_dir": tmp_path / "cold", "keep_download": keep_download})
    embedder = locate_with(f"hf.co/{name}", settings).open()
    decoder = locate_with(f"hf.co/{name}", replace(settings, as_language_model=True)).open()
    assert embedder.outline.family.model_type == f"{decoder.outline.family.model_type}_embedder"
    flip(decoder.arrays.chunk(decoder.outline.blocks[-1]), 5)
    repair.repair(decoder, repair.find_damage(decoder, True, silent), silent)
    assert not repair.find_damage(decoder, True, silent).labels
