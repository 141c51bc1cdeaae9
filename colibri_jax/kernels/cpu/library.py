"""Load the compiled kernels and register them with JAX."""

import ctypes
import functools
from pathlib import Path

import jax

from colibri_jax.errors import MachineError

INSTRUCTION_SETS = ("portable", "avx2", "avx512bw", "avx512", "neon")
ROUNDING_SET = "avx512bf16"  # It rounds the activations that meet bfloat16 weights, and so runs only when asked for.
ALL_SETS = (*INSTRUCTION_SETS, ROUNDING_SET)

_HANDLERS = (
    "zeros",
    "embed",
    "rms_norm",
    "layer_norm",
    "linear",
    "rotate",
    "attend",
    "attend_within",
    "add_scaled",
    "route",
    "experts",
    "combine",
    "centre",
    "add_bias",
    "gate",
    "evaluate",
    "sinkhorn",
    "remember",
    "attend_to",
    "choose",
    "pool",
    "recur",
    "convolve",
    "delta",
)


class HostExperts(ctypes.Structure):
    """That of host_experts.h."""

    _fields_ = (
        ("packings", ctypes.c_void_p),
        ("places", ctypes.c_void_p),
        ("biases", ctypes.c_void_p * 3),
        ("activation", ctypes.c_void_p),
    )
    arrays: object  # What it points into.


@functools.cache
def _library() -> ctypes.CDLL:
    path = Path(__file__).with_name("libcolibri.so")
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise MachineError(
            f"The C++ kernels did not load ({error}). Install the package again with a C++17 compiler at hand "
            "(`pip install -e .` in a checkout), or pass --kernels jax for the much slower plain JAX ones."
        ) from error
    for name in _HANDLERS:
        handler = jax.ffi.pycapsule(getattr(library, f"colibri_{name}"))
        jax.ffi.register_ffi_target(f"colibri_{name}", handler, platform="cpu")
    library.colibri_compiler.restype = ctypes.c_char_p
    library.colibri_can_run.restype = ctypes.c_bool
    return library


def can_run(name: str) -> bool:
    return name in ALL_SETS and _library().colibri_can_run(ALL_SETS.index(name))


def instruction_sets() -> tuple[str, ...]:
    """The exact ones that this CPU can run, the fastest last."""
    return tuple(filter(can_run, INSTRUCTION_SETS))


def experts_function() -> ctypes.c_void_p:
    """That of host_experts.h."""
    return ctypes.cast(_library().colibri_compute_experts, ctypes.c_void_p)


def compiler() -> str:
    return _library().colibri_compiler().decode()
