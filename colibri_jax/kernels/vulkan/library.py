"""Describe the types and functions of the Vulkan kernels' library to ctypes."""

import ctypes
import functools
from ctypes import POINTER, c_char, c_char_p, c_int32, c_int64, c_uint32, c_void_p
from pathlib import Path
from typing import Any

from colibri_jax.errors import MachineError
from colibri_jax.kernels.cpu.library import HostExperts


class VulkanError(MachineError):
    """The loader or a driver has failed."""


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Facts(ctypes.Structure):
    _fields_ = (
        ("name", c_char * 256),
        ("type", c_int32),
        *_fields(c_uint32, "api_version driver_version"),
        *_fields(c_int32, "is_usable has_dot_products reports_budget"),
        *_fields(c_int64, "heap_bytes free_bytes largest_buffer_bytes most_allocations import_alignment"),
    )


class Options(ctypes.Structure):
    _fields_ = (
        *_fields(c_int32, "index uses_dot_products imports"),
        *_fields(c_int64, "budget_bytes largest_buffer_bytes most_allocations"),
    )


class Scratch(ctypes.Structure):
    _fields_ = _fields(c_int64, "tokens items x biases prepared_x hidden prepared_hidden outputs tables staging")


class SlabShape(ctypes.Structure):
    _fields_ = _fields(c_int64, "block_bytes slots")


class Shader(ctypes.Structure):
    _fields_ = (*_fields(POINTER(c_uint32), "code constants"), *_fields(c_int32, "code_words constant_count"))


class Program(ctypes.Structure):
    _fields_ = (
        *_fields(Shader, "prepare_tokens prepare_hidden"),
        ("products", Shader * 3),
        *_fields(c_int32, "width hidden_width has_up"),
    )


class Slot(ctypes.Structure):
    _fields_ = _fields(c_int32, "slab index")


class Choices(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "x chosen outputs"), *_fields(c_int32, "tokens top_k"))


_DEVICE = c_void_p
_PARAMETERS: dict[str, tuple[Any, ...]] = {
    "list": (POINTER(Facts), POINTER(c_int32)),
    "open": (POINTER(_DEVICE), POINTER(Options), POINTER(Scratch), POINTER(SlabShape), c_int32),
    "close": (_DEVICE,),
    "add_program": (_DEVICE, POINTER(Program), POINTER(c_int32)),
    "fill": (_DEVICE, Slot, c_void_p),
    "compute": (_DEVICE, POINTER(HostExperts), c_int32, POINTER(Slot), c_int32, POINTER(Choices)),
    "allocated_bytes": (_DEVICE, POINTER(c_int64)),
}


def call(name: str, *arguments: Any) -> None:
    if failure := getattr(_library(), f"vulkan_{name}")(*arguments):
        raise VulkanError(failure.decode(errors="replace"))


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL(str(Path(__file__).with_name("libexperts.so")))
    except OSError as error:
        raise MachineError(f"The Vulkan kernels did not load ({error}). Install the package again.") from error
    for name, parameters in _PARAMETERS.items():
        function = getattr(loaded, f"vulkan_{name}")
        function.restype, function.argtypes = c_char_p, parameters
    return loaded
