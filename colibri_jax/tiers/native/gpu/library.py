"""Describe the types and functions of a GPU's tier to ctypes."""

import ctypes
import functools
from collections.abc import Mapping
from ctypes import POINTER, c_bool, c_char_p, c_double, c_int32, c_int64, c_uint64, c_void_p
from enum import IntEnum
from typing import Any

from colibri_jax.tiers.native import library as host
from colibri_jax.tiers.native.library import fields


class Placing(IntEnum):
    UPLOAD_ALL = 0
    QUICKEST = 1
    MIGRATE_ONLY = 2


class DeviceSlab(ctypes.Structure):
    _fields_ = (("address", c_uint64), ("block_bytes", c_int64), *fields(c_int32, "slots cache_slots"))


class DeviceLayout(ctypes.Structure):
    _fields_ = (
        ("slabs", POINTER(DeviceSlab)),
        *fields(c_int32, "slab_count block_count"),
        *fields(c_void_p, "slab_of slots is_kept heat"),
        *fields(c_double, "half_life_tokens hysteresis_factor hysteresis_margin"),
    )


TIER, BLOCKS = c_void_p, (POINTER(c_int32), c_int32)
_PARAMETERS: dict[str, tuple[Any, ...]] = {
    "gpu_rerank": (TIER, c_int32, c_int32),
    "gpu_set_placing": (TIER, c_int32),
    "gpu_begin_lease": (TIER, *BLOCKS, *BLOCKS),
    "gpu_take": (TIER, POINTER(c_int32), POINTER(c_int32), POINTER(c_int32), c_bool, c_double),
    "gpu_unpin": (TIER, *BLOCKS),
    "gpu_end_lease": (TIER,),
    "gpu_land_all": (TIER,),
    "gpu_keep_only": (TIER, *BLOCKS),
}


@functools.cache
def library() -> ctypes.CDLL:
    return declare(host.library(), _PARAMETERS)


def declare(loaded: ctypes.CDLL, parameters: Mapping[str, tuple[Any, ...]]) -> ctypes.CDLL:
    """Functions that give null, or the words for a failure."""
    for name, own in parameters.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = c_char_p, own
    return loaded
