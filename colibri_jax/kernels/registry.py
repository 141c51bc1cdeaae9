"""Every back end, by the value of the `kernels` setting that asks for it."""

from colibri_jax.kernels.backend import Backend
from colibri_jax.kernels.cpu.backend import CpuBackend
from colibri_jax.kernels.reference_backend import JaxBackend

GPU_KERNELS = "jax"  # Those that a GPU runs.


def choose_backend(kernels: str | None, threads: int = 1) -> Backend:
    """Without a name, the fastest that this CPU runs."""
    return JaxBackend() if kernels == "jax" else CpuBackend(kernels, threads)
