"""The operations of `kernels.ops.Ops` as calls into the C++ library."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike
from numpy.typing import NDArray

from colibri_jax.errors import MachineError
from colibri_jax.formats.packing import Packing
from colibri_jax.kernels.cpu.library import INSTRUCTION_SETS, instruction_sets
from colibri_jax.kernels.cpu.packings import packing_words
from colibri_jax.kernels.operands import Batch, Experts, Matrix, Routing, Rows

GROUP_TOKENS = 192  # How many tokens' activations a product packs into its scratch at a time.
UNPACKED_BYTES = 24  # What each thread holds for each column of the panel that it multiplies.


@dataclass(frozen=True)
class CpuOps:
    instruction_set: str
    threads: int

    def __post_init__(self) -> None:
        if self.instruction_set not in (runnable := instruction_sets()):
            raise MachineError(
                f"This CPU cannot run the {self.instruction_set} kernels. It runs: {', '.join(runnable)}."
            )

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return self._call("zeros", jax.ShapeDtypeStruct(shape, dtype))

    def embed(self, x: Array, rows: Rows, indices: Array, scale: float) -> Array:
        operands = x, rows.slab, rows.place, indices
        return self._call(
            "embed", x, *operands, in_place=1, packings=_describe([rows.packing]), scale=np.float32(scale)
        )

    def rms_norm(self, x: Array, weight: Array, epsilon: float) -> Array:
        return self._call("rms_norm", x, x, weight, epsilon=np.float32(epsilon))

    def linear(self, x: Array, matrices: Sequence[Matrix], count: Array) -> list[Array]:
        parts = [rows for matrix in matrices for rows in matrix]
        widths = [sum(rows.packing.rows for rows in matrix) for matrix in matrices]
        results = [jax.ShapeDtypeStruct((len(x), width), np.float32) for width in widths]
        operands = [operand for rows in parts for operand in (rows.slab, rows.place)]
        return list(self._call("linear", results, x, count, *operands, packings=_describe(p.packing for p in parts)))

    def rotate(self, queries: Array, keys: Array, rotation: Array, interleaved: bool) -> tuple[Array, Array]:
        queries, keys = self._call("rotate", [queries, keys], queries, keys, rotation, interleaved=interleaved)
        return queries, keys

    def attend(
        self,
        queries: Array,
        keys: Array,
        values: Array,
        cache: tuple[Array, ...],
        batch: Batch,
        scale: float,
        window: int,
    ) -> tuple[Array, tuple[Array, ...]]:
        operands = *cache, queries, keys, values, batch.real_tokens, batch.sequences, batch.positions, batch.pages
        *new_cache, outputs = self._call(
            "attend", [*cache, queries], *operands, in_place=2, scale=np.float32(scale), window=np.int32(window)
        )
        return outputs, tuple(new_cache)

    def swiglu(self, gate: Array, up: Array) -> Array:
        return self._call("swiglu", gate, gate, up)

    def add_scaled(self, x: Array, y: Array, scale: float) -> Array:
        return self._call("add_scaled", x, x, y, scale=np.float32(scale))

    def route(self, scores: Array, top_k: int, count: Array) -> Routing:
        results = [jax.ShapeDtypeStruct((len(scores), top_k), dtype) for dtype in (np.int32, np.float32)]
        return Routing(*self._call("route", results, scores, count))

    def experts(self, outputs: Array, x: Array, chosen: Array, experts: Experts) -> Array:
        operands = outputs, x, chosen, experts.slab, experts.places
        return self._call("experts", outputs, *operands, in_place=1, packings=_describe(experts.packings))

    def combine(self, x: Array, outputs: Array, weights: Array, scale: float) -> Array:
        return self._call("combine", x, x, outputs, weights, scale=np.float32(scale))

    def _call(self, name: str, results: Any, *operands: Array, in_place: int = 0, **attributes: Any) -> Any:
        """`results` gives the results' shapes. The first `in_place` operands become the first results."""
        call = jax.ffi.ffi_call(
            f"colibri_{name}",
            jax.tree.map(lambda like: jax.ShapeDtypeStruct(like.shape, like.dtype), results),
            input_output_aliases={index: index for index in range(in_place)},
        )
        isa = INSTRUCTION_SETS.index(self.instruction_set)
        return call(*operands, isa=np.int32(isa), threads=np.int32(self.threads), **attributes)


def _describe(packings: Iterable[Packing]) -> NDArray[np.int64]:
    return packing_words(list(packings))
