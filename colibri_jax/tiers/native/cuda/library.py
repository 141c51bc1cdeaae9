"""Describe the types and functions of a GPU's tier to ctypes."""

import ctypes
import functools
from ctypes import POINTER, c_bool, c_char_p, c_double, c_int32, c_int64, c_uint64, c_void_p
from typing import Any

from colibri_jax.gpu import card
from colibri_jax.tiers.native import library as host
from colibri_jax.tiers.native.library import fields


class DeviceSlab(ctypes.Structure):
    _fields_ = (("address", c_uint64), ("block_bytes", c_int64), *fields(c_int32, "slots cache_slots"))


class DeviceLayout(ctypes.Structure):
    _fields_ = (
        ("slabs", POINTER(DeviceSlab)),
        *fields(c_int32, "slab_count block_count"),
        *fields(c_void_p, "slab_of slots is_kept heat"),
        *fields(c_double, "half_life_tokens hysteresis_factor hysteresis_margin"),
    )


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


class HostExperts(ctypes.Structure):
    _fields_ = (*fields(c_void_p, "packings places"), ("biases", c_void_p * 3), ("activation", c_void_p))


_NUMBER, _BLOCKS = c_int32, (POINTER(c_int32), c_int32)
_PARAMETERS: dict[str, tuple[Any, ...]] = {
    "device_open": (POINTER(_NUMBER), c_void_p, POINTER(DeviceSetup), POINTER(DeviceLayout)),
    "device_close": (_NUMBER,),
    "device_measure_link": (_NUMBER, c_uint64, c_int64, POINTER(c_double)),
    "device_add_experts": (_NUMBER, POINTER(HostExperts), *_BLOCKS),
    "device_lend_to": (_NUMBER, c_void_p),
    "device_rerank": (_NUMBER, c_int32, c_int32),
    "device_begin_lease": (_NUMBER, *_BLOCKS, *_BLOCKS),
    "device_take": (_NUMBER, POINTER(c_int32), POINTER(c_int32), POINTER(c_int32), c_bool, c_double),
    "device_unpin": (_NUMBER, *_BLOCKS),
    "device_end_lease": (_NUMBER,),
    "device_land_all": (_NUMBER,),
    "device_keep_only": (_NUMBER, *_BLOCKS),
}
_HANDLERS = ("lease_all", "compute_picked", "are_at_hand")


@functools.cache
def library() -> ctypes.CDLL:
    loaded = host.library()
    for name, parameters in _PARAMETERS.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = c_char_p, parameters
    for name in _HANDLERS:
        card.register_handler(f"colibri_device_{name}", getattr(loaded, f"colibri_device_{name}"))
    return loaded
