"""Each damaged input ends in a result or in one of our errors, within limits. `--fuzz N` tries more."""

from collections import defaultdict

import pytest

from colibri_jax.machine.worker import OverrunError, Worker
from colibri_jax.machine.worker_child import Limits
from colibri_jax.notation.sizes import MIB
from tests.pictures.seers import save_mmproj

LIMITS = Limits(5.0, 256 * MIB)
TARGETS = ["gguf", "safetensors", "index", "config", "manifest", "routing", "history", "pages", "trace", "calls"]
TARGETS += ["picture", "form", "pipeline", "mmproj"]


@pytest.fixture(scope="module")
def targets(tmp_path_factory, moe, dense, painter, seer_of):
    scratch = tmp_path_factory.mktemp("fuzz")
    mmproj = save_mmproj(seer_of("qwen3_vl"), scratch / "mmproj.gguf")
    worker = Worker("tests.fuzz.targets:Targets", scratch, moe, dense, painter[0], mmproj)
    yield worker
    worker.close()


@pytest.mark.parametrize("target", TARGETS)
def test_a_damaged_input_is_read_or_refused(targets, target, request):
    seeds = defaultdict(list)
    for seed in range(request.config.getoption("--fuzz")):
        try:
            seeds[targets.call(LIMITS, "run", target, seed)].append(seed)
        except OverrunError as error:
            seeds[str(error)].append(seed)
    assert seeds.pop("read", None), "some damage must be harmless, or nothing past the first check is tried"
    assert seeds.pop("refused", None), "some damage must be noticed"
    assert not seeds, "\n".join(f"seeds {found[:5]}: {outcome}" for outcome, found in seeds.items())
