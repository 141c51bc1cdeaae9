"""The C++ kernels as a back end."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from colibri_jax.formats import floats
from colibri_jax.kernels.backend import Backend, Workload
from colibri_jax.kernels.cpu.library import instruction_sets
from colibri_jax.kernels.cpu.ops import CpuOps
from colibri_jax.notation.sizes import KIB

# The sizes of the kernels' own buffers, as products.cc, attention.cc and bind_entries.cc allocate them.
GROUP_TOKENS = 192  # How many tokens' activations a product packs into its scratch at a time.
HEAD_GROUP_TOKENS = 24  # The same for a product by heads.
UNPACKED_BYTES = 24  # What each thread holds for each column of the panel that it multiplies,
SCORE_BYTES = 96  # for each token of the context, in both kinds of attention and while a buffer grows,
THREAD_BYTES = 256 * KIB  # and whatever the model.
WITHIN_TILE = 64  # How many queries attend within a text together, as in within.h.
STRIP_BYTES = 96  # For each column of the three panels that isa_avx512bf16.cc takes at once.
FLOAT_ENCODINGS = {encoding.name for encoding in floats.ENCODINGS}


@dataclass(frozen=True)
class CpuBackend(Backend):
    instruction_set: str | None  # None for the fastest that this CPU runs.
    threads: int

    arithmetic = "the C++ kernels"
    is_batch_invariant = True
    fuses_layers = True
    commits_lazily = True
    reads_packed_weights = True

    @property
    def ops(self) -> CpuOps:
        return CpuOps(self.name, self.threads)

    @property
    def name(self) -> str:
        return self.instruction_set or instruction_sets()[-1]

    def runtime_bytes(self, workload: Workload, encodings: Collection[str], context: int) -> int:
        # Activations are packed as floats for float weights, and as bytes with their scales for the others.
        value_bytes = sum({4 if encoding in FLOAT_ENCODINGS else 1.5 for encoding in encodings})
        values = workload.widest_input + (2 * workload.width if workload.has_experts else 0)
        packed_bytes = max(
            int(GROUP_TOKENS * max(value_bytes * values, 4 * workload.width)),
            4 * HEAD_GROUP_TOKENS * workload.by_head_input,
        )
        thread_bytes = THREAD_BYTES + SCORE_BYTES * context + UNPACKED_BYTES * max(values, workload.width)
        if workload.attends_within:  # A head is no wider than all of a token's keys, whichever heads share them.
            head_width = workload.key_width or workload.width
            thread_bytes += 4 * WITHIN_TILE * (3 * head_width + 2 * workload.relative_buckets)
        return packed_bytes + self.threads * thread_bytes

    def step_bytes(self, workload: Workload, call_weights: int, tokens: int, context: int, sequences: int) -> int:
        return 0

    def source_files(self) -> list[Path]:
        return [*super().source_files(), *Path(__file__).parent.glob("*.py")]


@dataclass(frozen=True)
class RoundingCpuBackend(CpuBackend):
    arithmetic = "the C++ kernels with activations rounded to bfloat16"
    coarse_rounding = "products with bfloat16 weights, and attention in pictures and encoders, round to bfloat16"

    def runtime_bytes(self, workload: Workload, encodings: Collection[str], context: int) -> int:
        more_bytes = (STRIP_BYTES - UNPACKED_BYTES) * max(workload.widest_input, workload.width)
        return super().runtime_bytes(workload, encodings, context) + self.threads * more_bytes
