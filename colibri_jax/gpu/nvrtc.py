"""NVIDIA's run-time compiler."""

import ctypes
import functools
from collections.abc import Iterable, Mapping
from typing import Any

from colibri_jax.errors import MachineError

# The source alone fixes how a result is rounded. Subnormals become zero, as on XLA's threads of a CPU.
_OPTIONS = "--std=c++17", "--device-as-default-execution-space", "--fmad=false", "--ftz=true"
# NVRTC comes with no standard library.
_STANDARD_HEADERS = {
    "cstddef": "",
    "cstdint": """#pragma once
        using int8_t = signed char; using int16_t = short; using int32_t = int; using int64_t = long long;
        using uint8_t = unsigned char; using uint16_t = unsigned short; using uint32_t = unsigned;
        using uint64_t = unsigned long long;""",
}


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)
    except (ImportError, RuntimeError, OSError) as error:
        raise MachineError(
            "The GPU's kernels need NVRTC, which is not installed. Install the `cuda` extra (`pip install '.[cuda]'`)."
        ) from error


def version() -> str:
    return "NVRTC {}.{}".format(*_version())


def cuda_version() -> int:
    """The major version of CUDA that a driver must run, to take this compiler's code."""
    return _version()[0]


def _version() -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _library().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def compile_module(source: str, headers: Mapping[str, str], architecture: str) -> bytes:
    """Machine code for a GPU of this architecture, such as sm_86."""
    library, program, files = _library(), ctypes.c_void_p(), {**_STANDARD_HEADERS, **headers}
    options = *_OPTIONS, f"--gpu-architecture={architecture}"
    library.nvrtcCreateProgram(
        ctypes.byref(program), source.encode(), b"module.cu", len(files), _strings(files.values()), _strings(files)
    )
    try:
        if library.nvrtcCompileProgram(program, len(options), _strings(options)):
            log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise MachineError(
                f"{version()} cannot compile the kernels for {architecture}. Upgrade nvidia-cuda-nvrtc if the GPU is "
                f"newer than that, or pass --kernels jax.\n{log}"
            )
        return _output(program, "CUBIN")
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


def _strings(texts: Iterable[str]) -> Any:
    encoded = [text.encode() for text in texts]
    return (ctypes.c_char_p * len(encoded))(*encoded)


def _output(program: ctypes.c_void_p, name: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(_library(), f"nvrtcGet{name}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(_library(), f"nvrtcGet{name}")(program, buffer)
    return buffer.raw
