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
from colibri_jax.kernels.operands import PLAIN_ROUTER, Batch, Clamp, Experts, Heads, Matrix, Router, Routing, Rows

_NONE: Any = np.empty(0, np.float32)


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

    def centre(self, x: Array) -> Array:
        return self._call("centre", x, x)

    def add_bias(self, x: Array, bias: Array) -> Array:
        return self._call("add_bias", x, x, bias)

    def gate(self, x: Array, gates: Array) -> Array:
        return self._call("gate", x, x, gates)

    def linear(self, x: Array, matrices: Sequence[Matrix], count: Array, heads: int = 1) -> list[Array]:
        parts = [rows for matrix in matrices for rows in matrix]
        widths = [sum(rows.packing.rows for rows in matrix) for matrix in matrices]
        results = [jax.ShapeDtypeStruct((len(x), width), np.float32) for width in widths]
        operands = [operand for rows in parts for operand in (rows.slab, rows.place)]
        packings = _describe(rows.packing for rows in parts)
        return list(self._call("linear", results, x, count, *operands, packings=packings, heads=np.int32(heads)))

    def rotate(
        self, queries: Array, keys: Array, rotation: Array, interleaved: bool, heads: Heads | None = None
    ) -> tuple[Array, Array]:
        query_head, key_head, at_end = heads or Heads(2 * rotation.shape[2], 2 * rotation.shape[2])
        how: Any = {"query_head": np.int32(query_head), "key_head": np.int32(key_head), "at_end": at_end}
        queries, keys = self._call("rotate", [queries, keys], queries, keys, rotation, interleaved=interleaved, **how)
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
        sinks: Array | None = None,
    ) -> tuple[Array, tuple[Array, ...]]:
        operands = *cache, queries, keys, values, _NONE if sinks is None else sinks, *_places(batch), batch.pages
        *new_cache, outputs = self._call(
            "attend", [*cache, queries], *operands, in_place=2, scale=np.float32(scale), window=np.int32(window)
        )
        return outputs, tuple(new_cache)

    def attend_latent(
        self,
        queries: Array,
        latents: Array,
        cache: Array,
        batch: Batch,
        scale: float,
        value_width: int,
        chosen: Array | None = None,
    ) -> tuple[Array, Array]:
        outputs = jax.ShapeDtypeStruct((len(queries), queries.shape[1] // latents.shape[1] * value_width), np.float32)
        seen: Any = np.empty((len(queries), 0), np.int32) if chosen is None else chosen
        operands = cache, queries, latents, seen, *_places(batch), batch.pages
        cache, attended = self._call("attend_latent", [cache, outputs], *operands, in_place=1, scale=np.float32(scale))
        return attended, cache

    def select(
        self, queries: Array, keys: Array, weights: Array, cache: Array, batch: Batch, count: int
    ) -> tuple[Array, Array]:
        results = [cache, jax.ShapeDtypeStruct((len(queries), count), np.int32)]
        cache, chosen = self._call(
            "select", results, cache, queries, keys, weights, *_places(batch), batch.pages, in_place=1
        )
        return chosen, cache

    def convolve(self, x: Array, taps: Array, state: Array, batch: Batch) -> tuple[Array, Array]:
        assert batch.saves is not None
        state, outputs = self._call("convolve", [state, x], state, x, taps, *_places(batch), batch.saves, in_place=1)
        return outputs, state

    def delta(
        self, mixed: Array, strengths: Array, steps: Array, rates: Array, state: Array, batch: Batch, tiled: bool
    ) -> tuple[Array, Array]:
        assert batch.saves is not None
        results = [state, jax.ShapeDtypeStruct((len(mixed), state.shape[1] * state.shape[3]), np.float32)]
        operands = state, mixed, strengths, steps, rates, *_places(batch), batch.saves
        state, outputs = self._call("delta", results, *operands, in_place=1, tiled=tiled)
        return outputs, state

    def swiglu(self, gate: Array, up: Array) -> Array:
        return self._call("swiglu", gate, gate, up)

    def add_scaled(self, x: Array, y: Array, scale: float) -> Array:
        return self._call("add_scaled", x, x, y, scale=np.float32(scale))

    def route(
        self,
        scores: Array,
        top_k: int,
        count: Array,
        router: Router = PLAIN_ROUTER,
        bias: Array | None = None,
        handicaps: Array | None = None,
    ) -> Routing:
        results = [jax.ShapeDtypeStruct((len(scores), top_k), dtype) for dtype in (np.int32, np.float32)]
        how: Any = {"normalizes": router.normalizes, "scale": np.float32(router.scale)}
        how |= {"groups": np.int32(router.groups), "kept_groups": np.int32(router.kept_groups)}
        optional = [_NONE if each is None else each for each in (bias, handicaps)]
        return Routing(*self._call("route", results, scores, *optional, count, **how))

    def experts(self, outputs: Array, x: Array, chosen: Array, experts: Experts, clamp: Clamp | None = None) -> Array:
        operands = outputs, x, chosen, experts.slab, experts.places, *experts.biases
        slope, limit = map(np.float32, (clamp.slope, clamp.limit) if clamp else (1, 0))
        return self._call(
            "experts", outputs, *operands, in_place=1, packings=_describe(experts.packings), slope=slope, limit=limit
        )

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


def _places(batch: Batch) -> tuple[Array, Array, Array]:
    return batch.real_tokens, batch.sequences, batch.positions


def _describe(packings: Iterable[Packing]) -> NDArray[np.int64]:
    return packing_words(list(packings))
