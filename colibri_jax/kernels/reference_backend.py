"""Plain JAX as a back end. It runs on any device that JAX has."""

from collections.abc import Collection
from dataclasses import dataclass

from colibri_jax.kernels.backend import Backend, Workload
from colibri_jax.kernels.operands import PAGE_TOKENS
from colibri_jax.kernels.reference import JaxOps
from colibri_jax.kernels.reference_within import TILE_ROWS
from colibri_jax.notation.sizes import MIB, round_up

COMPILER_BYTES = 192 * MIB  # The measured peak of generating machine code for every bucket, with a margin.


@dataclass(frozen=True)
class JaxBackend(Backend):
    arithmetic = "plain JAX"
    is_batch_invariant = False  # XLA rounds differently at each shape.
    fuses_layers = False  # A whole run would take long to compile.
    commits_lazily = False
    reads_packed_weights = False

    @property
    def ops(self) -> JaxOps:
        return JaxOps()

    @property
    def name(self) -> str:
        return "jax"

    def runtime_bytes(self, workload: Workload, encodings: Collection[str], context: int) -> int:
        return COMPILER_BYTES

    def step_bytes(self, workload: Workload, call_weights: int, tokens: int, context: int, sequences: int) -> int:
        """It may dequantize all of a call's matrices at once, and it widens a sequence's whole KV cache."""
        span = round_up(context, PAGE_TOKENS)
        weights = 2 * call_weights
        if workload.attends_within:
            return 4 * (weights + 3 * tokens * workload.widest_input + _within_floats(workload, tokens, context))
        scores = 3 * tokens * (workload.heads * span + workload.widest_input)
        widened_cache = (4 + 2 * sequences) * span * workload.key_width
        return 4 * (weights + scores + widened_cache)


def _within_floats(workload: Workload, tokens: int, context: int) -> int:
    """A tile of queries has scores for every key of the step, whichever text that is in."""
    tile, keys = min(TILE_ROWS, tokens), max(tokens, context, workload.held_keys)
    scores = 4 * tile * keys * (workload.heads + 1)
    tables = 2 * (keys + tile) * workload.heads * workload.relative_buckets
    return scores + tables + 2 * (keys + workload.relative_buckets) * max(workload.key_width, workload.width)
