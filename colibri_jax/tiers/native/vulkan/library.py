"""Describe the types and functions of a Vulkan device's tier to ctypes."""

import ctypes
import functools
from ctypes import POINTER, c_int32, c_int64, c_void_p
from typing import Any

import jax

from colibri_jax.kernels.cpu.library import HostExperts
from colibri_jax.kernels.vulkan.library import Choices
from colibri_jax.tiers.native.gpu import library as gpu
from colibri_jax.tiers.native.gpu.library import BLOCKS, TIER, DeviceLayout
from colibri_jax.tiers.native.library import fields

HANDLER = "colibri_vulkan_compute_picked"


class Setup(ctypes.Structure):
    _fields_ = (*fields(c_void_p, "device compute_experts"), *fields(c_int32, "instruction_set threads"))


_PARAMETERS: dict[str, tuple[Any, ...]] = {
    "vulkan_tier_open": (POINTER(TIER), c_void_p, c_void_p, POINTER(Setup), POINTER(DeviceLayout)),
    "vulkan_tier_close": (TIER, c_void_p, c_void_p),
    "vulkan_tier_add_experts": (TIER, POINTER(HostExperts), c_int32, *BLOCKS),
    "vulkan_tier_compute": (TIER, c_int32, c_int32, *BLOCKS, *BLOCKS, POINTER(Choices), POINTER(c_int32)),
    "vulkan_tier_limit_imports": (TIER, c_int64, POINTER(c_int64)),
    "vulkan_tier_failure": (TIER,),
}


@functools.cache
def library() -> ctypes.CDLL:
    loaded = gpu.declare(gpu.library(), _PARAMETERS)
    jax.ffi.register_ffi_target(HANDLER, jax.ffi.pycapsule(getattr(loaded, HANDLER)), platform="cpu")
    return loaded
