"""Describe the types and functions of an NVIDIA GPU's tier to ctypes."""

import ctypes
import functools
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_uint64, c_void_p
from typing import Any

from colibri_jax.gpu import card
from colibri_jax.kernels.cpu.library import HostExperts
from colibri_jax.tiers.native.gpu import library as gpu
from colibri_jax.tiers.native.gpu.library import BLOCKS, TIER, DeviceLayout
from colibri_jax.tiers.native.library import fields


class Rates(ctypes.Structure):
    _fields_ = fields(c_double, "upload_bytes_s host_bytes_s")


class DeviceSetup(ctypes.Structure):
    _fields_ = (
        *fields(c_void_p, "launcher context"),
        ("module", c_char_p),
        ("compute_experts", c_void_p),
        *fields(c_int32, "instruction_set threads short_tokens wave_blocks"),
        *fields(c_int64, "report_words output_words message_words"),
        ("rates", POINTER(Rates)),
    )


_NUMBER = c_int32
_PARAMETERS: dict[str, tuple[Any, ...]] = {
    "device_open": (POINTER(_NUMBER), POINTER(TIER), c_void_p, POINTER(DeviceSetup), POINTER(DeviceLayout)),
    "device_close": (_NUMBER,),
    "device_measure_link": (_NUMBER, c_uint64, c_int64, POINTER(c_double)),
    "device_add_experts": (_NUMBER, POINTER(HostExperts), *BLOCKS),
    "device_lend_to": (_NUMBER, c_void_p),
}
_HANDLERS = ("lease_all", "compute_picked", "are_at_hand")


@functools.cache
def library() -> ctypes.CDLL:
    loaded = gpu.declare(gpu.library(), _PARAMETERS)
    for name in _HANDLERS:
        card.register_handler(f"colibri_device_{name}", getattr(loaded, f"colibri_device_{name}"))
    return loaded
