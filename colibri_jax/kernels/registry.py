"""Every set of kernels, by name."""

from colibri_jax.kernels.cpu.library import instruction_sets
from colibri_jax.kernels.cpu.ops import CpuOps
from colibri_jax.kernels.ops import Ops
from colibri_jax.kernels.reference import JaxOps


def choose_ops(name: str | None, threads: int) -> Ops:
    """Without a name, the fastest that this CPU runs."""
    return JaxOps() if name == "jax" else CpuOps(name or instruction_sets()[-1], threads)


def describe_ops(ops: Ops, platform: str = "cpu") -> str:
    return f"{platform}-{ops.instruction_set if isinstance(ops, CpuOps) else 'jax'}"
