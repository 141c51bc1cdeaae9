"""Which GPUs the system has, whether or not JAX can use them."""

from pathlib import Path

from colibri_jax.machine.mounts import ROOT

# What each maker's compute driver leaves in the file system. WSL2 has NVIDIA's library but not its device files.
_SIGNS = {
    "NVIDIA": ("proc/driver/nvidia/gpus/*", "dev/nvidia[0-9]*", "usr/lib/wsl/lib/libcuda.so*"),
    "AMD": ("dev/kfd",),
}


def gpu_makers(root: Path = ROOT) -> list[str]:
    return [maker for maker, signs in _SIGNS.items() if any(any(root.glob(sign)) for sign in signs)]
