"""The NEON kernels on an emulated Arm processor, against the portable ones, which other tests hold right."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from colibri_jax.formats.registry import ENCODINGS
from colibri_jax.kernels.cpu import library

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
FOLDER = Path(library.__file__).parent
SOURCES = "isa_neon", "isa_portable", "instruction_sets", "products", "attention", "team"

pytestmark = pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR)), reason="needs Debian's g++-aarch64-linux-gnu and qemu-user"
)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm")

    def compile_one(source):
        own = ["-march=armv8.2-a+dotprod"] * (source.stem == "isa_neon")
        flags = ["-std=c++17", "-O1", "-ffp-contract=off", *own, f"-I{FOLDER}"]
        subprocess.run([COMPILER, *flags, "-c", source, "-o", folder / f"{source.stem}.o"], check=True)

    with ThreadPoolExecutor(2) as pool:
        list(
            pool.map(compile_one, [*(FOLDER / f"{s}.cc" for s in SOURCES), Path(__file__).with_name("compare_sets.cc")])
        )
    subprocess.run([COMPILER, "-static", "-pthread", *folder.glob("*.o"), "-o", folder / "compare"], check=True)
    return folder / "compare"


def run_on(processor, program):
    command = [EMULATOR, "-cpu", processor, program, str(library.INSTRUCTION_SETS.index("neon"))]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def test_every_kernel_matches_the_portable_one(program):
    errors = {name: float(error) for name, error in map(str.split, run_on("neoverse-n1", program).splitlines())}
    assert errors.keys() >= {f"linear-{encoding.ggml_type}-1" for encoding in ENCODINGS.values()} | {"swiglu"}
    assert {name: error for name, error in errors.items() if not error < 1e-5} == {}


def test_a_processor_without_the_dot_product_is_not_given_it(program):
    assert run_on("cortex-a72", program) == "not runnable\n"
