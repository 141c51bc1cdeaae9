"""Compiled functions are kept between loads, and never taken for another's."""

import json
import shutil

import jax
import numpy as np
import pytest

import colibri_jax
from colibri_jax.engine.jit.compiling import Fixed
from colibri_jax.store.locate import locate


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "colibri_jax_compiled"


def logprobs(source, **settings):
    with colibri_jax.load(source, speculation=False, **settings) as model:
        return model.generate([5, 6, 7], max_tokens=4, ignore_eos=True).logprobs


@pytest.mark.parametrize("hot_layers", [None, 0])
def test_a_second_load_compiles_nothing(source, hot_layers, folder, monkeypatch):
    first = logprobs(source, hot_layers=hot_layers)
    monkeypatch.setattr(jax.stages.Lowered, "compile", None)
    assert logprobs(source, hot_layers=hot_layers) == first


def test_a_model_of_the_same_shape_gets_its_own_functions(dense, folder, tmp_path):
    other = shutil.copytree(dense, tmp_path / "other")
    config = json.loads((other / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    assert logprobs(dense) != logprobs(other) == logprobs(other, compile_cache=False)


def test_runs_with_other_slots_are_told_apart():
    places = np.zeros(5000, np.int32)  # NumPy's own repr would leave out the middle.
    assert repr(Fixed([places])) != repr(Fixed([places + (np.arange(5000) == 2500)]))


def test_a_damaged_file_is_compiled_again(moe, folder, caplog):
    first = logprobs(moe)
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert logprobs(moe) == first
    assert "is damaged" in caplog.text
    caplog.clear()
    assert logprobs(moe) == first
    assert "is damaged" not in caplog.text


def test_a_folder_that_others_may_write_is_not_used(moe, folder, caplog):
    locate(moe).open()
    folder.mkdir()
    folder.chmod(0o777)
    logprobs(moe)
    assert "Other users may write there" in caplog.text
    assert not any(folder.iterdir())
