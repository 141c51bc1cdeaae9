import shutil

import pytest

from colibri_jax.store.locate import locate
from tests import tiny


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    """Models that no test may change: `moe` and `llama` (three shards, biases) as folders, and `moe.gguf`."""
    folder = tmp_path_factory.mktemp("originals")
    tiny.save_hf(folder / "moe", "granitemoe", dtype="bfloat16")
    tiny.save_hf(folder / "llama", "llama", dtype="float16", shards=3, attention_bias=True, mlp_bias=True)
    tiny.save_gguf(folder / "moe", folder / "moe.gguf", lambda name: "q8_0")
    return folder


@pytest.fixture
def models(originals, tmp_path):
    """Copies of the originals, to damage."""
    return shutil.copytree(originals, tmp_path / "models")


@pytest.fixture
def cold(tmp_path):
    return tmp_path / "cold"


@pytest.fixture(scope="session")
def original_store(originals, tmp_path_factory):
    return locate(originals / "moe.gguf", tmp_path_factory.mktemp("cold"), None).open()


@pytest.fixture
def store(original_store, tmp_path):
    """A copy of the store of `moe.gguf`, to damage."""
    return locate(shutil.copytree(original_store.path, tmp_path / "store"), None, None).open()
