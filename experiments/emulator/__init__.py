"""An NVIDIA GPU, emulated on the CPU, so that the GPU's path can be checked without one.

The kernels' own source is compiled with g++, and the product's handlers run unchanged over a stand-in for the driver,
whose streams are threads. JAX's CPU device stands for the GPU, so a handler's kernels have ended when it returns,
though its uploads need not have. It shows nothing of speed, of XLA's back end for GPUs, or of a host that reads the
device's memory.

python -m experiments.emulator run MODEL --prompt Hello --gpu-memory 200M
"""

import ctypes
import functools
import hashlib
import os
import platform
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import jax
import jaxlib

from colibri_jax.gpu import card, nvrtc, starting
from colibri_jax.kernels import cpu
from colibri_jax.kernels.cuda import modules
from colibri_jax.machine import cuda
from colibri_jax.machine.code_cache import compiled_dir
from colibri_jax.notation.sizes import GIB
from colibri_jax.plan import devices

FOLDER = Path(__file__).parent
FLAGS = ["-std=c++17", "-O2", "-shared", "-fPIC", "-pthread", "-ffp-contract=off", "-fno-strict-aliasing"]
FLAGS += ["-mavx2", "-mfma", "-mf16c"] if platform.machine() == "x86_64" else []
DEFAULTS = {
    "init_status": 0,
    "cuda_version": 13,
    "capability": 86,
    "free_bytes": 24 * GIB,
    "most_pinned_bytes": 1 << 60,
    "upload_delay_us": 200,
}
COUNTERS = "pinned_bytes", "peak_pinned_bytes", "uploaded_bytes", "pageable_bytes", "launches", "host_waits"


class State(ctypes.Structure):
    """What the emulated GPU is like, and what it has counted. As in driver.cc."""

    _fields_ = tuple((name, ctypes.c_int64) for name in (*DEFAULTS, *COUNTERS))


@contextmanager
def emulated_gpu(**properties: int) -> Iterator[State]:
    """Within it, colibri_jax finds a GPU. A process that has entered it can no longer use a real one."""
    driver = _driver()
    state = State.from_address(driver.emulator_state())
    for name, value in (DEFAULTS | dict.fromkeys(COUNTERS[1:], 0) | properties).items():
        setattr(state, name, value)
    replacements: list[tuple[Any, str, Any]] = [
        (cuda, "LIBRARY", driver._name),
        (card, "register_handler", _register_handler),
        (card, "machine_code", _machine_code),
        (nvrtc, "cuda_version", lambda: DEFAULTS["cuda_version"]),
        (devices, "gpu_makers", lambda: ["NVIDIA"]),
        (starting, "gpu_makers", lambda: ["NVIDIA"]),
        (starting, "jax_gpus", lambda: tuple(jax.local_devices(backend="cpu"))),
    ]
    with ExitStack() as restoring:
        restoring.enter_context(patch.dict(os.environ))
        for replacement in replacements:
            restoring.enter_context(patch.object(*replacement))
        yield state


def _register_handler(name: str, handler: Any) -> None:
    wrapped = ctypes.CFUNCTYPE(None)(_driver().emulator_wrap(handler))
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(wrapped), platform="cpu")


def _machine_code(module: modules.Module, architecture: str, keep_compiled: bool) -> bytes:
    own = {name: (FOLDER / name).read_text() for name in ("machine.h", "block.h")}
    files = {**modules.headers(), **own, "module.cc": module.source()}
    return os.fsencode(_built(files, ["module.cc", "-fvisibility=hidden", "-Wno-unknown-pragmas", _driver()._name]))


@functools.cache
def _driver() -> ctypes.CDLL:
    paths = FOLDER / "block.h", FOLDER / "driver.cc", FOLDER / "fibers.cc", Path(cpu.__file__).with_name("subnormals.h")
    xla_headers = Path(jaxlib.__file__).with_name("include")
    files = {path.name: path.read_text() for path in paths}
    driver = ctypes.CDLL(str(_built(files, ["driver.cc", "fibers.cc", f"-isystem{xla_headers}", "-ldl"])))
    driver.emulator_state.restype = driver.emulator_wrap.restype = ctypes.c_void_p
    return driver


def _built(files: Mapping[str, str], arguments: Sequence[str]) -> Path:
    """A library of these files. It is kept for other processes, where the limit on compiled functions spares it."""
    folder = compiled_dir().resolve().with_name("colibri_jax_emulator")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    library = folder / hashlib.sha256(repr((files, arguments, FLAGS)).encode()).hexdigest()
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=folder) as work:
            for name, text in files.items():
                Path(work, name).write_text(text)
            subprocess.run(["g++", *FLAGS, *arguments, "-o", "built"], cwd=work, check=True)
            Path(work, "built").replace(library)
    return library
