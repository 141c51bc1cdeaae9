"""The CUDA kernels as a back end."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import jax

from colibri_jax.formats.packing import Packing
from colibri_jax.kernels.backend import Backend, Workload
from colibri_jax.kernels.cpu.backend import CpuBackend
from colibri_jax.kernels.cuda.attention import MOST_SCORES_BYTES
from colibri_jax.kernels.cuda.launches import blocks
from colibri_jax.kernels.cuda.modules import Module, Modules
from colibri_jax.kernels.cuda.ops import CudaOps
from colibri_jax.kernels.cuda.products import RUN, RUN_BYTES
from colibri_jax.kernels.operands import PAGE_TOKENS


@dataclass(frozen=True)
class CudaBackend(Backend):
    threads: int  # Of the CPU, which computes some experts.

    arithmetic = CpuBackend.arithmetic
    is_batch_invariant = True
    fuses_layers = True
    commits_lazily = False
    reads_packed_weights = True
    runs_on_card = True

    @property
    def ops(self) -> CudaOps:
        return CudaOps(Modules(self.on_host.name, attends_fast=self.trades_accuracy))

    @property
    def name(self) -> str:
        return "cuda"

    @property
    def on_host(self) -> CpuBackend:
        return CpuBackend(None, self.threads)

    def modules(self, packings: Collection[Packing], pages: Collection[jax.ShapeDtypeStruct]) -> list[Module]:
        modules = self.ops.modules
        products = [modules.products(packing.encoding, packing.layout) for packing in packings]
        attention = [modules.attention(first.dtype, first.ndim == 2, head_width=first.shape[1]) for first in pages]
        return [modules.common, *products, *attention]

    def runtime_bytes(self, workload: Workload, encodings: Collection[str], context: int) -> int:
        return self.on_host.runtime_bytes(workload, encodings, context=0)

    def step_bytes(self, workload: Workload, call_weights: int, tokens: int, context: int, sequences: int) -> int:
        """The packed inputs, and the scores of a few tokens."""
        inputs = max(workload.widest_input, workload.by_head_input, workload.width) * RUN_BYTES // RUN
        token_scores = 4 * workload.heads * blocks(context, PAGE_TOKENS) * (PAGE_TOKENS + 2)
        if self.trades_accuracy:  # The fast attention keeps each page's weighted values instead.
            token_scores += 4 * workload.attention_products // 2 * blocks(context, PAGE_TOKENS)
        return tokens * inputs + max(token_scores, min(tokens * token_scores, MOST_SCORES_BYTES))

    def source_files(self) -> list[Path]:
        return [*super().source_files(), *Path(__file__).parent.glob("*.py")]


@dataclass(frozen=True)
class FastCudaBackend(CudaBackend):
    arithmetic = "the CUDA kernels with attention in float16"
    coarse_rounding = "attention rounds its operands to float16"

    @property
    def name(self) -> str:
        return "cuda-fast"
