"""Compiled functions are kept between loads, and never taken for another's."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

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


def test_a_traced_model_that_is_resident_decodes_with_what_its_load_compiled(moe, tmp_path, monkeypatch):
    with colibri_jax.load(moe, speculation=False, compile_cache=False, trace=tmp_path / "trace") as model:
        monkeypatch.setattr(jax.stages.Lowered, "compile", None)
        assert len(model.generate([5], max_tokens=3, ignore_eos=True).token_ids) == 3


def test_what_jax_took_from_its_own_cache_spoils_no_later_run(tmp_path):
    def answer(cache_home, **variables):
        sample = Path(__file__).parents[2] / "checkpoints/tiny-v1"
        command = [
            sys.executable,
            "-m",
            "colibri_jax",
            "run",
            sample,
            "--prompt=Why",
            "--max-tokens=1",
            "--kernels=jax",
        ]
        environment = os.environ | variables | {"XDG_CACHE_HOME": str(tmp_path / cache_home)}
        return subprocess.run([*command, "--hot-layers=0"], env=environment, capture_output=True, check=True).stdout

    jax_cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    assert answer("first", **jax_cache) == answer("second", **jax_cache) == answer("second")
