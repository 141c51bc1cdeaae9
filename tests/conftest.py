import functools
import os
from collections import defaultdict
from pathlib import Path

import hypothesis
import pytest

from tests import tiny

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("seeded")

QUICK_FILES_PER_FOLDER = 2
RELEASED_LOGITS = (Path(__file__).parent / "released/test_answers.py").resolve(strict=True)


def pytest_addoption(parser):
    parser.addoption("--fuzz", type=int, default=500, metavar="N", help="How many inputs each parser is fuzzed with.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`-m quick` is the released logits, and the first case of the first few files of each folder.

    Cases that download or may be skipped are passed over, so the subset is the same on every machine.
    """
    files = defaultdict(list)
    for item in items:
        if item.get_closest_marker("real_model") or item.get_closest_marker("skipif"):
            continue
        chosen = files[item.path.parent]
        if item.path.resolve() == RELEASED_LOGITS:
            item.add_marker("quick")
        elif item.path not in chosen and len(chosen) < QUICK_FILES_PER_FOLDER:
            item.add_marker("quick")
            chosen.append(item.path)


@pytest.fixture(scope="session", autouse=True)
def private_cache_folder(tmp_path_factory):
    """Stores go to a temporary folder. Downloads stay where the user keeps them. Workers share what they compile."""
    from huggingface_hub import constants

    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("COLIBRI_")]:
            patch.delenv(name)
        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(cache := tmp_path_factory.mktemp("cache")))
        if "PYTEST_XDIST_WORKER" in os.environ:
            compiled = tmp_path_factory.getbasetemp().parent / "compiled"
            compiled.mkdir(mode=0o700, exist_ok=True)
            (cache / "colibri_jax_compiled").symlink_to(compiled)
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


@pytest.fixture(scope="session")
def painter(tmp_path_factory):
    """The folder of an image model, and diffusers' pipeline of it."""
    from tests.pictures.tiny import save_pipeline

    folder = tmp_path_factory.mktemp("painter") / "painter"
    return folder, save_pipeline(folder)


@pytest.fixture(scope="session")
def seer_of(tmp_path_factory):
    """Gives a language model with a vision tower, of one of the kinds in `tests/pictures/seers.py`."""
    from tests.pictures import seers

    return functools.cache(lambda kind: seers.save(tmp_path_factory.mktemp("seers") / kind, kind))
