"""Choose what computes: a GPU or the CPU, and with which kernels."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import jax

from colibri_jax.errors import MachineError, SettingsError
from colibri_jax.gpu.starting import Gpu, SmallGpuError, UnusableGpuError, start_gpu
from colibri_jax.gpu.vulkan import VulkanGpu, choose_device
from colibri_jax.kernels.cpu.library import ALL_SETS, INSTRUCTION_SETS
from colibri_jax.kernels.registry import choose_backend
from colibri_jax.machine.gpu import gpu_makers
from colibri_jax.notation.sizes import format_size
from colibri_jax.settings.fields import VULKAN
from colibri_jax.settings.schema import Settings

log = logging.getLogger(__name__)

GPU_CHUNK = 256  # Whatever the budget, since plain JAX rounds differently at each size.


def wants_gpu(settings: Settings) -> bool | None:
    """Whether JAX is to compute on one. None if that is left to what the machine has."""
    if wants_vulkan(settings):
        return False
    for_cpu = {
        "device = cpu": settings.device == "cpu",
        "gpu_layers = 0": settings.gpu_layers == 0,
        f"kernels = {settings.kernels}": settings.kernels in ALL_SETS,
        "device_memory": settings.device_memory,
    }
    gpu, cpu = _asking_for_gpu(settings), [name for name, is_set in for_cpu.items() if is_set]
    if settings.gpu_memory and not cpu:
        gpu.append("gpu_memory")
    if gpu and cpu:
        raise SettingsError(f"{gpu[0]} asks for a GPU, and {cpu[0]} for the CPU. Keep one of them.")
    return bool(gpu) if gpu or cpu else None


def wants_vulkan(settings: Settings) -> bool:
    """Refuses the settings that cannot go with it."""
    if not settings.device.startswith(VULKAN):
        return False
    conflicts = {
        f"kernels = {settings.kernels}": settings.kernels not in (None, *INSTRUCTION_SETS),
        "gpu_layers": settings.gpu_layers is not None,
        "device_memory": settings.device_memory,
        "devices": settings.devices > 1,
        "num_hosts": settings.num_hosts > 1,
    }
    if name := next((name for name, is_set in conflicts.items() if is_set), None):
        raise SettingsError(
            f"device = {settings.device} keeps the most used experts of one host on one device, beside the CPU's exact "
            f"kernels, so it takes no {name}. Keep one of them."
        )
    return True


def find_vulkan(settings: Settings) -> VulkanGpu | None:
    """Call it before the process is measured, since a driver takes memory."""
    if not wants_vulkan(settings):
        return None
    (backend := choose_backend(settings.kernels)).describe()  # Refuses kernels that this machine cannot run.
    _, _, index = settings.device.partition(":")
    gpu = choose_device(int(index) if index else None, backend.name)
    if (settings.gpu_memory or 0) > gpu.listed.free_bytes:
        raise MachineError(
            f"gpu_memory is {format_size(settings.gpu_memory or 0)}, and the {gpu.listed.name} has "
            f"{format_size(gpu.listed.free_bytes)} to spare. Lower it, or end other programs on that GPU."
        )
    return gpu


def _asking_for_gpu(settings: Settings) -> list[str]:
    named = {
        "gpu_layers": settings.gpu_layers,
        "device = gpu": settings.device == "gpu",
        f"kernels = {settings.kernels}": choose_backend(settings.kernels).runs_on_card,
    }
    return [name for name, is_set in named.items() if is_set]


def may_use_gpu(settings: Settings) -> bool:
    """As far as can be told before JAX starts."""
    wanted = wants_gpu(settings)
    return bool(gpu_makers()) if wanted is None else wanted


def find_gpu(
    settings: Settings, whole_process: bool, to_plan: bool = False, warn: Callable[[str], None] = log.warning
) -> Gpu | None:
    """Call it before anything else starts JAX. `to_plan` takes `gpu_memory` for a GPU that this machine may lack."""
    wanted = wants_gpu(settings)
    may_suppose = wanted and to_plan and settings.gpu_memory
    try:
        if may_use_gpu(settings) and (gpu := start_gpu(settings, whole_process)) and _suits(gpu, settings):
            return gpu
    except UnusableGpuError as error:
        if wanted and not may_suppose:
            raise
        warn(str(error) if may_suppose else f"{error} Until then, the CPU computes.")
    except SmallGpuError:
        if not may_suppose:
            raise
    if may_suppose and settings.gpu_memory:
        return Gpu("a supposed GPU", settings.gpu_memory)
    if wanted:
        name = next(iter(_asking_for_gpu(settings)), "gpu_memory")
        raise MachineError(f"{name} asks for a GPU, and JAX has none. {gpu_cure()}, or leave that out.")
    if whole_process and settings.devices > 1:
        with suppress(RuntimeError):  # JAX has started, and `compute_devices` tells if it has too few.
            jax.config.update("jax_num_cpu_devices", settings.devices)
    return None


def _suits(gpu: Gpu, settings: Settings) -> bool:
    """A GPU that runs only plain JAX cannot speculate, so a draft prefers the CPU to it."""
    if choose_backend(gpu.kernels).runs_on_card:
        return True
    if choose_backend(settings.kernels).runs_on_card:
        raise MachineError(
            f"The CUDA kernels need an NVIDIA GPU from Turing on, and this is a {gpu.name}. Leave them out."
        )
    return bool(wants_gpu(settings)) or not (settings.draft and settings.speculation)


def gpu_cure() -> str:
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return "Unset JAX_PLATFORMS"
    if not (makers := gpu_makers()):
        return "Install the GPU's driver if this machine has one"
    return (
        "Install the `cuda` extra (`pip install '.[cuda]'`)"
        if "NVIDIA" in makers
        else "Pass --device vulkan, or install JAX's ROCm plug-in"
    )


def for_gpu(settings: Settings, gpu: Gpu | None) -> Settings:
    if not gpu:
        return settings
    kernels = settings.kernels or gpu.kernels
    chunk_tokens = settings.chunk_tokens or (None if choose_backend(kernels).is_batch_invariant else GPU_CHUNK)
    return replace(settings, kernels=kernels, chunk_tokens=chunk_tokens)


def compute_devices(gpu: Gpu | None, count: int) -> tuple[jax.Device, ...]:
    found = gpu.devices if gpu else tuple(jax.local_devices(backend="cpu"))
    if len(found) < count:
        cure = "Lower it" if gpu else "Lower it, or set JAX_NUM_CPU_DEVICES before JAX starts"
        raise MachineError(f"devices is {count}, and JAX has {len(found)} here. {cure}.")
    return found[:count]
