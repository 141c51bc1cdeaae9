import os

import hypothesis
import pytest

from tests import tiny

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache_folder(tmp_path_factory):
    """Stores go to a temporary folder. Downloads stay where the user keeps them."""
    from huggingface_hub import constants

    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("COLIBRI_")]:
            patch.delenv(name)
        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    """A GGUF of four routed layers, whose experts come in two sizes."""
    folder = tmp_path_factory.mktemp("moe")
    tiny.save_hf(folder, "granitemoe", num_hidden_layers=4, num_local_experts=8, num_experts_per_tok=3)

    def encoding(name):
        return "q8_0" if name.startswith(("blk.1.ffn_down", "blk.2.ffn_down", "token")) else "q4_0"

    return tiny.save_gguf(folder, folder / "moe.gguf", encoding)


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    """A folder of six dense layers in bfloat16, with an embedding of its own."""
    folder = tmp_path_factory.mktemp("dense")
    tiny.save_hf(folder, "llama", dtype="bfloat16", num_hidden_layers=6)
    return folder


@pytest.fixture(params=["moe", "dense"])
def source(request):
    return request.getfixturevalue(request.param)
