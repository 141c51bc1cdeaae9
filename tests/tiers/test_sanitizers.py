"""The native tier under the thread and address sanitizers. `stress.cc` says what it does."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from colibri_jax.tiers.native import library

FOLDER = Path(library.__file__).parent
SOURCES = [path for path in FOLDER.glob("*.cc") if path.stem not in ("handlers", "exports")]
# Older sanitizers cannot cope with the newest kernels' random addresses.
FIXED_ADDRESSES = ["setarch", platform.machine(), "-R"]


def can_fix_addresses():
    return shutil.which("setarch") and subprocess.run([*FIXED_ADDRESSES, "true"], capture_output=True).returncode == 0


@pytest.mark.skipif(not shutil.which("g++"), reason="needs GCC")
@pytest.mark.parametrize("sanitizers", ["thread", "address,undefined"])
def test_no_race_no_bad_access_and_no_wrong_byte(sanitizers, tmp_path):
    whole, program = tmp_path / "whole.cc", tmp_path / "stress"
    whole.write_text("".join(f'#include "{path}"\n' for path in (*SOURCES, Path(__file__).with_name("stress.cc"))))
    flags = ["-std=c++17", "-g1", "-pthread", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", f"-I{FOLDER}"]
    subprocess.run(["g++", *flags, "-D_GLIBCXX_ASSERTIONS", whole, "-o", program], check=True)
    prefix = FIXED_ADDRESSES if can_fix_addresses() else []
    for seed in range(3):
        done = subprocess.run([*prefix, program, tmp_path, str(seed)], capture_output=True, text=True, timeout=300)
        assert (done.returncode, done.stderr) == (0, "")
        assert int(done.stdout) > 50  # Stages that were had in full.
