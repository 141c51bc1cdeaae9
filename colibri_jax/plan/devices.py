"""Choose what computes, and start JAX so that it takes no more of a GPU than the plan does."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import jax

from colibri_jax.errors import MachineError, SettingsError
from colibri_jax.kernels.registry import GPU_KERNELS
from colibri_jax.machine.cuda import Cuda, Pinner
from colibri_jax.machine.gpu import gpu_makers
from colibri_jax.notation.sizes import GIB, MIB, format_size
from colibri_jax.settings.schema import Settings

GPU_CHUNK = 256  # Whatever the budget, since plain JAX rounds differently at each size.
_FRACTION = "XLA_CLIENT_MEM_FRACTION"


@dataclass(frozen=True)
class Gpu:
    """Without `devices`, it is one that a plan supposes."""

    name: str
    free_bytes: int  # On each, less a reserve.
    is_unified: bool = False
    devices: tuple[jax.Device, ...] = ()
    driver: Cuda | None = None

    def pinner(self) -> Pinner | None:
        return Pinner(self.driver) if self.driver else None


def wants_gpu(settings: Settings) -> bool | None:
    """None if that is left to what the machine has."""
    for_gpu = {"device = gpu": settings.device == "gpu", "gpu_layers": settings.gpu_layers}
    for_cpu = {
        "device = cpu": settings.device == "cpu",
        "gpu_layers = 0": settings.gpu_layers == 0,
        f"kernels = {settings.kernels}": settings.kernels not in (None, GPU_KERNELS),
        "draft": settings.draft and settings.speculation,
        "device_memory": settings.device_memory,
    }
    gpu, cpu = ([name for name, on in each.items() if on] for each in (for_gpu, for_cpu))
    if settings.gpu_memory and not cpu:
        gpu.append("gpu_memory")
    if gpu and cpu:
        raise SettingsError(f"{gpu[0]} asks for a GPU, and {cpu[0]} for the CPU. Keep one of them.")
    return bool(gpu) if gpu or cpu else None


def may_use_gpu(settings: Settings) -> bool:
    """As far as can be told before JAX starts."""
    wanted = wants_gpu(settings)
    return bool(gpu_makers()) if wanted is None else wanted


def find_gpu(settings: Settings, whole_process: bool, to_plan: bool = False) -> Gpu | None:
    """Call it before anything else starts JAX. `to_plan` takes `gpu_memory` for a GPU that this machine may lack."""
    wanted = wants_gpu(settings)
    if may_use_gpu(settings) and (gpu := _start(settings, whole_process)):
        return gpu
    if wanted and to_plan and settings.gpu_memory:
        return Gpu("a supposed GPU", settings.gpu_memory)
    if wanted:
        name = "gpu_layers" if settings.gpu_layers else "device = gpu" if settings.device == "gpu" else "gpu_memory"
        raise MachineError(f"{name} asks for a GPU, and JAX has none. {gpu_cure()}, or leave that out.")
    if whole_process and settings.devices > 1:
        with suppress(RuntimeError):  # JAX has started, and `compute_devices` tells if it has too few.
            jax.config.update("jax_num_cpu_devices", settings.devices)
    return None


def gpu_cure() -> str:
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return "Unset JAX_PLATFORMS"
    if not (makers := gpu_makers()):
        return "Install the GPU's driver if this machine has one"
    return "Install the `cuda` extra (`pip install '.[cuda]'`)" if "NVIDIA" in makers else "Install JAX's ROCm plug-in"


def for_gpu(settings: Settings, gpu: Gpu | None) -> Settings:
    return replace(settings, kernels=GPU_KERNELS, chunk_tokens=settings.chunk_tokens or GPU_CHUNK) if gpu else settings


def compute_devices(gpu: Gpu | None, count: int) -> tuple[jax.Device, ...]:
    found = gpu.devices if gpu else tuple(jax.local_devices(backend="cpu"))
    if len(found) < count:
        cure = "Lower it" if gpu else "Lower it, or set JAX_NUM_CPU_DEVICES before JAX starts"
        raise MachineError(f"devices is {count}, and JAX has {len(found)} here. {cure}.")
    return found[:count]


def _start(settings: Settings, whole_process: bool) -> Gpu | None:
    drivers: list[Cuda] = []
    with suppress(OSError):  # Another maker's GPU has only what JAX tells of it.
        drivers = [Cuda(ordinal) for ordinal in range(settings.devices)]
    memories = [driver.memory() for driver in drivers]
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    is_capped = False  # Whether JAX's allocator keeps this command to `gpu_memory`.
    if not {_FRACTION, "XLA_PYTHON_CLIENT_MEM_FRACTION"} & os.environ.keys():
        is_capped = bool(whole_process and drivers and settings.gpu_memory)
        share = (settings.gpu_memory or 0) / min(total for _, total in memories) if is_capped else 1
        os.environ[_FRACTION] = f"{min(share + 1e-4, 1):.4f}"
    if drivers and not jax.config.jax_pjrt_client_create_options:  # type: ignore[attr-defined]
        jax.config.update("jax_pjrt_client_create_options", {"should_stage_host_to_device_transfers": False})
    if whole_process:
        platforms = os.environ.get("JAX_PLATFORMS")
        jax.config.update("jax_platforms", platforms and ",".join(dict.fromkeys([*platforms.split(","), "cpu"])))
    try:
        devices = tuple(jax.local_devices(backend="gpu"))
    except RuntimeError:
        for driver in drivers:
            driver.release()
        return None
    frees: Sequence[int | None] = [free for free, _ in memories] or [None] * settings.devices
    free = min((own or 0) if is_capped else _room(device, own) for device, own in zip(devices, frees, strict=False))
    free -= min(max(free // 20, 256 * MIB), 2 * GIB)
    is_unified = bool(drivers) and drivers[0].is_unified
    if settings.gpu_memory and settings.gpu_memory > free and not is_unified:
        raise MachineError(
            f"gpu_memory is {format_size(settings.gpu_memory)}, and the {devices[0].device_kind} has "
            f"{format_size(max(free, 0))} to spare. Lower it, or leave it out."
        )
    return Gpu(devices[0].device_kind, free, is_unified, devices, drivers[0] if drivers else None)


def _room(device: jax.Device, driver_free_bytes: int | None) -> int:
    """What JAX's allocator may still hand out, as far as it holds that already or the driver has it."""
    stats = device.memory_stats() or {}
    used = stats.get("bytes_in_use", 0)
    limits = [stats["bytes_limit"]] if stats.get("bytes_limit") else []
    limits += [] if driver_free_bytes is None else [driver_free_bytes + stats.get("pool_bytes", used)]
    return int(min(limits, default=used) - used)
