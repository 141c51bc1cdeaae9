"""Every back end, by the value of the `kernels` setting that asks for it."""

from collections.abc import Callable

from colibri_jax.kernels.backend import Backend
from colibri_jax.kernels.cpu.backend import CpuBackend, RoundingCpuBackend
from colibri_jax.kernels.cpu.library import ROUNDING_SET
from colibri_jax.kernels.cuda.backend import CudaBackend, FastCudaBackend
from colibri_jax.kernels.reference_backend import JaxBackend

CUDA_KERNELS, PLAIN_KERNELS = "cuda", "jax"  # Those of NVIDIA's GPUs, and those that any device runs.

# Each is made from that value and a number of threads. Any other value is an instruction set of the C++ kernels.
BACKENDS: dict[str | None, Callable[[str | None, int], Backend]] = {
    ROUNDING_SET: RoundingCpuBackend,
    CUDA_KERNELS: lambda kernels, threads: CudaBackend(threads),
    "cuda-fast": lambda kernels, threads: FastCudaBackend(threads),
    PLAIN_KERNELS: lambda kernels, threads: JaxBackend(),
}


def choose_backend(kernels: str | None, threads: int = 1) -> Backend:
    """Without a name, the fastest that this CPU runs."""
    return BACKENDS.get(kernels, CpuBackend)(kernels, threads)
