"""Decide which steps are compiled as one call. Such a program grows with the model's layers, and XLA holds it all."""

from dataclasses import dataclass

from colibri_jax.notation.sizes import KIB, MIB
from colibri_jax.plan.footprint import BUCKETS
from colibri_jax.store.outline import Outline

# What one program keeps, with a margin. These were measured on five models of four families and 24 to 61 layers,
# compiled anew and loaded from disk.
WEIGHT_BYTES = 46 * KIB  # For each dense matrix and trunk array, which stand for the number of kernels.
LEASE_BYTES, ROUTED_LEASE_BYTES = 70 * KIB, 520 * KIB  # For each layer that leases its dense blocks, and its experts.
COMPILING_SHARE = 1.3  # Making or loading a program takes so much of that again, for a moment.
INCLUDED_BYTES = 16 * MIB  # `footprint.COMPILER_BYTES` has this much for them.


@dataclass(frozen=True)
class OneCall:
    most_tokens: int = 0  # A step of more takes a call for each layer.
    is_leased: bool = False  # Otherwise the program has the slots of a resident model compiled in.
    kept_bytes: int = 0
    compiling_bytes: int = 0  # Borrowed from the cache meanwhile.

    @property
    def peak_bytes(self) -> int:
        return self.kept_bytes + self.compiling_bytes


def choices(outline: Outline, is_leased: bool, has_batches: bool) -> list[OneCall]:
    """The best first. The last costs nothing. Only drafts and batches need a program for several tokens."""
    dense_count = sum(len(outline.blocks[block].parts) for stage in outline.stages.dense for block in stage)
    program_bytes = (dense_count + len(outline.trunk)) * WEIGHT_BYTES
    if is_leased:
        program_bytes += sum(LEASE_BYTES + ROUTED_LEASE_BYTES * bool(stage) for stage in outline.stages.experts)

    def choice(programs: int) -> OneCall:
        kept = max(programs * program_bytes - INCLUDED_BYTES, 0)
        peak = max(int((programs + COMPILING_SHARE) * program_bytes) - INCLUDED_BYTES, 0)
        return OneCall(BUCKETS[programs - 1], is_leased, kept, peak - kept)

    return [*map(choice, (2, 1) if has_batches else (1,)), OneCall()]
