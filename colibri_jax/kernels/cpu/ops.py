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
from colibri_jax.kernels import within
from colibri_jax.kernels.broadcasting import broadcast
from colibri_jax.kernels.composed import ComposedOps
from colibri_jax.kernels.cpu.library import ALL_SETS, can_run
from colibri_jax.kernels.cpu.packings import packing_words
from colibri_jax.kernels.formulas import SWIGLU, Formula, Function
from colibri_jax.kernels.operands import (
    PLAIN_RATING,
    PLAIN_ROUTER,
    Batch,
    Biases,
    Entries,
    Experts,
    Heads,
    Matrix,
    Rating,
    Relative,
    Router,
    Routing,
    Rows,
    norm_size,
    vector_width,
)

_NONE: Any = np.empty(0, np.float32)


@dataclass(frozen=True)
class CpuOps(ComposedOps):
    instruction_set: str
    threads: int

    def __post_init__(self) -> None:
        if not can_run(self.instruction_set):
            runnable = filter(can_run, ALL_SETS)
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

    def rms_norm(self, x: Array, weight: Array | None, epsilon: float, size: int = 0) -> Array:
        size = norm_size(x, weight, size)
        return self._call("rms_norm", x, x, *_optional(weight), epsilon=np.float32(epsilon), size=np.int32(size))

    def layer_norm(
        self, x: Array, weight: Array, bias: Array | None, epsilon: float, residual: Array | None = None
    ) -> Array:
        return self._call("layer_norm", x, x, weight, *_optional(bias, residual), epsilon=np.float32(epsilon))

    def map(self, formula: Function | Formula, *operands: Array) -> Array:
        return self._evaluate(Formula.of(formula), operands, None)

    def sum(self, formula: Function | Formula, *operands: Array, axis: int) -> Array:
        return self._evaluate(Formula.of(formula), operands, axis)

    def sinkhorn(self, logits: Array, rounds: int, epsilon: float) -> Array:
        return self._call("sinkhorn", logits, logits, rounds=np.int32(rounds), epsilon=np.float32(epsilon))

    def centre(self, x: Array) -> Array:
        return self._call("centre", x, x)

    def add_bias(self, x: Array, bias: Array) -> Array:
        return self._call("add_bias", x, x, bias)

    def gate(self, x: Array, gates: Array) -> Array:
        return self._call("gate", x, x, gates)

    def linear(
        self, x: Array, matrices: Sequence[Matrix], count: Array, heads: int = 1, biases: Biases | None = None
    ) -> list[Array]:
        parts = [rows for matrix in matrices for rows in matrix]
        widths = [sum(rows.packing.rows for rows in matrix) for matrix in matrices]
        results = [jax.ShapeDtypeStruct((len(x), width), np.float32) for width in widths]
        operands = [operand for rows in parts for operand in (rows.slab, rows.place)]
        operands += _optional(*(biases or [None] * len(matrices)))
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
        keys: Array | None,
        values: Array | None,
        cache: tuple[Array, ...],
        batch: Batch,
        scale: float,
        window: int,
        sinks: Array | None = None,
        age_biases: Array | None = None,
        is_chunked: bool = False,
    ) -> tuple[Array, tuple[Array, ...]]:
        heads = queries.shape[1] // vector_width(cache[0], axis=2)
        results = [*cache, jax.ShapeDtypeStruct((len(queries), heads * vector_width(cache[1])), np.float32)]
        places = *_places(batch), batch.positions if batch.last_seen is None else batch.last_seen
        inputs = queries, *_optional(keys, values, sinks, age_biases), *places, batch.within(window).pages
        how: Any = {"scale": np.float32(scale), "window": np.int32(window), "is_chunked": is_chunked}
        *new_cache, outputs = self._call("attend", results, *cache, *inputs, in_place=2, **how)
        return outputs, tuple(new_cache)

    def attend_within(
        self,
        queries: Array,
        keys: Array,
        values: Array,
        spans: Array,
        count: Array,
        head_width: int,
        scale: float,
        behind: int | None = None,
        ahead: int | None = None,
        relative: Relative | None = None,
    ) -> Array:
        within.check_shapes(queries, keys, values, spans, head_width, relative)
        behind, ahead = within.reach(behind, queries, keys), within.reach(ahead, queries, keys)
        operands = queries, keys, values, spans, count, *(relative or (_NONE, _NONE, _NONE.astype(np.int32)))
        how: Any = {"head_width": np.int32(head_width), "behind": np.int32(behind), "ahead": np.int32(ahead)}
        return self._call("attend_within", queries, *operands, scale=np.float32(scale), **how)

    def remember(self, cache: Array, vectors: Array, batch: Batch, ratio: int = 1, window: int = 0) -> Array:
        operands = cache, vectors, *_places(batch), batch.within(window).pages
        return self._call("remember", cache, *operands, in_place=1, layouts=_layouts([Entries(cache, ratio=ratio)]))

    def attend_to(
        self,
        queries: Array,
        parts: Sequence[Entries],
        batch: Batch,
        scale: float,
        value_width: int,
        sinks: Array | None = None,
    ) -> Array:
        width = vector_width(parts[0].keys)
        outputs = jax.ShapeDtypeStruct((len(queries), queries.shape[1] // width * value_width), np.float32)
        operands = queries, *_optional(sinks), *_places(batch), *_arrays_of(parts, batch)
        how: Any = {"scale": np.float32(scale), "width": np.int32(width), "layouts": _layouts(parts)}
        return self._call("attend_to", outputs, *operands, **how)

    def choose(
        self, queries: Array, weights: Array, among: Entries, batch: Batch, count: int, rating: Rating = PLAIN_RATING
    ) -> Array:
        chosen = jax.ShapeDtypeStruct((len(queries), count), np.int32)
        operands = queries, weights, *_places(batch), *_arrays_of([among], batch)
        how: Any = {"block": np.int32(rating.block), "pinned": np.int32(rating.pinned), "rectifies": rating.rectifies}
        return self._call("choose", chosen, *operands, layouts=_layouts([among]), **how)

    def convolve(
        self,
        x: Array,
        taps: Array,
        state: Array,
        batch: Batch,
        bias: Array | None = None,
        token_taps: Array | None = None,
        dilation: int = 1,
        applies_silu: bool = True,
    ) -> tuple[Array, Array]:
        operands, how = (x, taps, *_optional(bias, token_taps)), {"applies_silu": applies_silu}
        return self._walk("convolve", x.shape[1], state, operands, batch, dilation=np.int32(dilation), **how)

    def pool(self, values: Array, scores: Array, state: Array, batch: Batch, ratio: int) -> tuple[Array, Array]:
        return self._walk("pool", state.shape[1], state, (values, scores), batch, ratio=np.int32(ratio))

    def recur(
        self,
        queries: Array,
        keys: Array,
        values: Array,
        decays: Array,
        strengths: Array | None,
        state: Array,
        batch: Batch,
    ) -> tuple[Array, Array]:
        operands = queries, keys, values, decays, *_optional(strengths)
        return self._walk("recur", values.shape[1], state, operands, batch)

    def delta(
        self, mixed: Array, strengths: Array, steps: Array, rates: Array, state: Array, batch: Batch, tiled: bool
    ) -> tuple[Array, Array]:
        operands = mixed, strengths, steps, rates
        return self._walk("delta", state.shape[1] * state.shape[3], state, operands, batch, tiled=tiled)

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
        return Routing(*self._call("route", results, scores, *_optional(bias, handicaps), count, **how))

    def experts(self, outputs: Array, x: Array, chosen: Array, experts: Experts, activation: Formula = SWIGLU) -> Array:
        operands = outputs, x, chosen, experts.slab, experts.places, *experts.biases
        return self._call(
            "experts",
            outputs,
            *operands,
            in_place=1,
            packings=_describe(experts.packings),
            activation=activation.words(),
        )

    def combine(self, x: Array, outputs: Array, weights: Array, scale: float) -> Array:
        return self._call("combine", x, x, outputs, weights, scale=np.float32(scale))

    def _walk(
        self, name: str, width: int, state: Array, operands: Sequence[Array], batch: Batch, **attributes: Any
    ) -> tuple[Array, Array]:
        """A handler that takes each token through a recurrent state, and gives it `width` values."""
        assert batch.saves is not None
        results = [state, jax.ShapeDtypeStruct((len(batch.positions), width), np.float32)]
        state, outputs = self._call(
            name, results, state, *operands, *_places(batch), batch.saves, in_place=1, **attributes
        )
        return outputs, state

    def _evaluate(self, formula: Formula, operands: Sequence[Array], summed_axis: int | None) -> Array:
        walk = broadcast(formula, operands, summed_axis)
        result = jax.ShapeDtypeStruct(walk.shape, np.float32)
        return self._call("evaluate", result, *operands, formula=formula.words(), shape=walk.words())

    def _call(self, name: str, results: Any, *operands: Array, in_place: int = 0, **attributes: Any) -> Any:
        """`results` gives the results' shapes. The first `in_place` operands become the first results."""
        call = jax.ffi.ffi_call(
            f"colibri_{name}",
            jax.tree.map(lambda like: jax.ShapeDtypeStruct(like.shape, like.dtype), results),
            input_output_aliases={index: index for index in range(in_place)},
        )
        isa = ALL_SETS.index(self.instruction_set)
        return call(*operands, isa=np.int32(isa), threads=np.int32(self.threads), **attributes)


def _places(batch: Batch) -> tuple[Array, Array, Array]:
    return batch.real_tokens, batch.sequences, batch.positions


def _optional(*arrays: Array | None) -> list[Array]:
    return [_NONE if array is None else array for array in arrays]


def _arrays_of(parts: Sequence[Entries], batch: Batch) -> list[Array]:
    arrays: list[Any] = []
    for part in parts:
        chosen = np.empty((0, 0), np.int32) if part.chosen is None else part.chosen
        arrays += [part.keys, part.value_cache, batch.within(part.window).pages, chosen]
    return arrays


def _layouts(parts: Sequence[Entries]) -> NDArray[np.int64]:
    return np.array([(part.ratio, part.window, part.run) for part in parts], np.int64).ravel()


def _describe(packings: Iterable[Packing]) -> NDArray[np.int64]:
    return packing_words(list(packings))
