"""The operations of `kernels.ops.Ops` as launches of CUDA kernels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from colibri_jax.errors import ModelError
from colibri_jax.kernels import within
from colibri_jax.kernels.broadcasting import broadcast
from colibri_jax.kernels.composed import ComposedOps
from colibri_jax.kernels.cuda import attention, products
from colibri_jax.kernels.cuda.launches import THREADS, TILE, WARP, Argument, Buffer, Call, Launch, blocks
from colibri_jax.kernels.cuda.modules import Modules
from colibri_jax.kernels.formulas import MOST_OPERANDS, SWIGLU, Formula, Function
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
)
from colibri_jax.notation.sizes import round_up

MOST_KEY_WIDTH = 256  # Of a recurrent head, whose state must fit in shared memory.
_BLOCK_CHANNELS = 64


@dataclass(frozen=True)
class CudaOps(ComposedOps):
    """A module must have been loaded before a function that uses it runs."""

    modules: Modules

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return jnp.zeros(shape, dtype)

    def embed(self, x: Array, rows: Rows, indices: Array, scale: float) -> Array:
        call, packing = Call(), rows.packing
        out, operands = call.in_place(x), tuple(map(call.operand, (rows.slab, rows.place, indices)))
        arguments = out, operands, rows.slab.shape[1], packing.rows, packing.columns, float(scale)
        module = self.modules.products(packing.encoding, packing.layout)
        return call.launch([Launch(module, "embed", (len(x),), THREADS, arguments)], out)[0]

    def rms_norm(self, x: Array, weight: Array | None, epsilon: float, size: int = 0) -> Array:
        call, size = Call(), norm_size(x, weight, size)
        out, threads = call.result(x.shape), min(round_up(blocks(size, 4), WARP), THREADS)
        weights = call.optional(weight), size if weight is None else weight.size
        arguments = call.operand(x), weights, out, size, float(epsilon)
        return call.launch([self._launch("rms_norm", (x.size // size,), arguments, threads)], out)[0]

    def layer_norm(
        self, x: Array, weight: Array, bias: Array | None, epsilon: float, residual: Array | None = None
    ) -> Array:
        call = Call()
        out = call.result(x.shape)
        arguments = tuple(map(call.optional, (x, weight, bias, residual))), out, x.shape[1], float(epsilon)
        return call.launch([self._launch("layer_norm", (len(x),), arguments)], out)[0]

    def map(self, formula: Function | Formula, *operands: Array) -> Array:
        return self._evaluate(Formula.of(formula), operands, None)

    def sum(self, formula: Function | Formula, *operands: Array, axis: int) -> Array:
        return self._evaluate(Formula.of(formula), operands, axis)

    def sinkhorn(self, logits: Array, rounds: int, epsilon: float) -> Array:
        call, (tokens, size, _) = Call(), logits.shape
        _refuse_above(WARP, size, "residual streams")
        out = call.result(logits.shape)
        arguments = call.operand(logits), out, size, rounds, float(epsilon)
        return call.launch([self._launch("sinkhorn", (tokens,), arguments, WARP)], out)[0]

    def centre(self, x: Array) -> Array:
        call = Call()
        out = call.result(x.shape)
        return call.launch([self._launch("centre", (len(x),), (call.operand(x), out, x.shape[1]))], out)[0]

    def add_bias(self, x: Array, bias: Array) -> Array:
        return self._by_value("add_bias", [x, bias])

    def gate(self, x: Array, gates: Array) -> Array:
        return self._by_value("gate", [x, gates], gates.shape[1])

    def linear(
        self, x: Array, matrices: Sequence[Matrix], count: Array, heads: int = 1, biases: Biases | None = None
    ) -> list[Array]:
        return products.linear(self.modules, x, matrices, count, heads, biases or [None] * len(matrices))

    def rotate(
        self, queries: Array, keys: Array, rotation: Array, interleaved: bool, heads: Heads | None = None
    ) -> tuple[Array, Array]:
        call, pairs, widths = Call(), rotation.shape[2], (queries.shape[1], keys.shape[1])
        query_head, key_head, at_end = heads or Heads(2 * pairs, 2 * pairs)
        results = call.result(queries.shape), call.result(keys.shape)
        operands = tuple(map(call.operand, (queries, keys, rotation)))
        arguments = operands, results, widths, query_head, key_head, pairs, interleaved, at_end
        grid = len(queries), blocks(max(widths), THREADS), 2
        queries, keys = call.launch([self._launch("rotate", grid, arguments)], *results)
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
        return attention.attend(
            self.modules,
            queries,
            keys,
            values,
            cache,
            batch.within(window),
            scale,
            window,
            sinks,
            age_biases,
            is_chunked,
        )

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
        call, heads = Call(), queries.shape[1] // head_width
        out = call.result(queries.shape)
        operands = tuple(map(call.optional, (queries, keys, values, spans, *(relative or [None] * 3))))
        buckets = (len(relative.keys), len(relative.buckets) // 2) if relative else (0, 0)
        # As in ../cpu/within.h.
        step = operands, out, heads, keys.shape[1] // head_width, head_width, behind, ahead, buckets, float(scale)
        grid = blocks(len(queries), TILE), heads, blocks(head_width, TILE)
        return call.launch([self._launch("attend_within", grid, (step, call.operand(count), len(queries)))], out)[0]

    def remember(self, cache: Array, vectors: Array, batch: Batch, ratio: int = 1, window: int = 0) -> Array:
        return attention.remember(self.modules, Entries(cache, ratio=ratio, window=window), vectors, batch)

    def attend_to(
        self,
        queries: Array,
        parts: Sequence[Entries],
        batch: Batch,
        scale: float,
        value_width: int,
        sinks: Array | None = None,
    ) -> Array:
        return attention.attend_to(self.modules, queries, parts, batch, scale, value_width, sinks)

    def choose(
        self, queries: Array, weights: Array, among: Entries, batch: Batch, count: int, rating: Rating = PLAIN_RATING
    ) -> Array:
        return attention.choose(self.modules, queries, weights, among, batch, count, rating)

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
        call, groups = Call(), 1 if token_taps is None else token_taps.shape[1]
        states, out = call.in_place(state), call.result(x.shape)
        operands, how = tuple(map(call.optional, (x, taps, bias, token_taps))), (groups, dilation, applies_silu)
        arguments = states, operands, _places(call, batch), out, x.shape, state.shape[2], how
        return self._by_channel(call, "convolve", x.shape[1], arguments, out, states)

    def pool(self, values: Array, scores: Array, state: Array, batch: Batch, ratio: int) -> tuple[Array, Array]:
        call, (_, channels, groups, _) = Call(), state.shape
        states, out = call.in_place(state), call.result((len(values), channels))
        operands = call.operand(values), call.operand(scores)
        arguments = states, operands, _places(call, batch), out, len(values), channels, groups, ratio
        return self._by_channel(call, "pool", channels, arguments, out, states)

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
        call, (_, heads, key_width, value_width) = Call(), state.shape
        _refuse_above(MOST_KEY_WIDTH, key_width, "values in a recurrent key")
        states, out = call.in_place(state), call.result(values.shape)
        operands = tuple(map(call.optional, (queries, keys, values, decays, strengths)))
        sizes = len(values), keys.shape[1] // key_width, key_width, value_width, decays.shape[1] // heads
        launch = self._launch(
            "recur", (heads, blocks(value_width, WARP)), (states, operands, _places(call, batch), out, sizes), WARP
        )
        outputs, state = call.launch([launch], out, states)
        return outputs, state

    def delta(
        self, mixed: Array, strengths: Array, steps: Array, rates: Array, state: Array, batch: Batch, tiled: bool
    ) -> tuple[Array, Array]:
        call, (_, heads, key_width, value_width) = Call(), state.shape
        _refuse_above(MOST_KEY_WIDTH, key_width, "values in a recurrent key")
        states, out = call.in_place(state), call.result((len(mixed), heads * value_width))
        gates = call.result(steps.shape), call.result(steps.shape)
        gating = tuple(map(call.operand, (strengths, steps, rates))), gates, steps.size, heads
        arguments = states, call.operand(mixed), gates, _places(call, batch), out, mixed.shape, state.shape[2:], tiled
        launches = [
            self._launch("delta_gates", (blocks(steps.size, THREADS),), gating),
            self._launch("delta", (heads, blocks(value_width, WARP)), arguments, WARP),
        ]
        outputs, state = call.launch(launches, out, states)
        return outputs, state

    def add_scaled(self, x: Array, y: Array, scale: float) -> Array:
        return self._by_value("add_scaled", [x, y], float(scale))

    def route(
        self,
        scores: Array,
        top_k: int,
        count: Array,
        router: Router = PLAIN_ROUTER,
        bias: Array | None = None,
        handicaps: Array | None = None,
    ) -> Routing:
        call, (tokens, experts) = Call(), scores.shape
        results = call.result((tokens, top_k), np.int32), call.result((tokens, top_k))
        how = router.groups, router.kept_groups, router.normalizes, float(router.scale)
        arguments = tuple(map(call.optional, (scores, bias, handicaps, count))), results, experts, top_k, how
        threads = min(round_up(experts, WARP), THREADS)
        return Routing(*call.launch([self._launch("route", (tokens,), arguments, threads)], *results))

    def experts(self, outputs: Array, x: Array, chosen: Array, experts: Experts, activation: Formula = SWIGLU) -> Array:
        call = Call()
        out, inputs = call.in_place(outputs), products.Inputs(self.modules, call, x)
        choices, places = call.operand(chosen), call.operand(experts.places)
        launches = products.expert_launches(
            self.modules, call, inputs, choices, chosen.shape[1], experts, places, activation, out
        )
        return call.launch([*inputs.launches, *launches], out)[0]

    def combine(self, x: Array, outputs: Array, weights: Array, scale: float) -> Array:
        return self._by_value("combine", [x, outputs, weights], weights.shape[1], float(scale))

    def _evaluate(self, formula: Formula, operands: Sequence[Array], summed_axis: int | None) -> Array:
        call, walk = Call(), broadcast(formula, operands, summed_axis)
        out, count = call.result(walk.shape), math.prod(walk.shape)
        buffers = *map(call.operand, operands), *[None] * (MOST_OPERANDS - len(operands))
        arguments = buffers, out, count, tuple(walk.words().tolist()), tuple(formula.words().tolist())
        if walk.summed and walk.sums_last_axis:
            threads = min(round_up(walk.summed.size, WARP), THREADS)
            return call.launch([self._launch("evaluate_sum", (count,), arguments, threads)], out)[0]
        return call.launch([self._launch("evaluate_each", (blocks(count, THREADS),), arguments)], out)[0]

    def _by_channel(
        self, call: Call, function: str, channels: int, arguments: Argument, out: Buffer, states: Buffer
    ) -> tuple[Array, Array]:
        launch = self._launch(function, (blocks(channels, _BLOCK_CHANNELS),), arguments, _BLOCK_CHANNELS)
        outputs, state = call.launch([launch], out, states)
        return outputs, state

    def _by_value(self, function: str, operands: Sequence[Array], *more: Argument) -> Array:
        """A thread for each value of the result, which has the shape of the first operand."""
        call, (tokens, width) = Call(), operands[0].shape
        out = call.result((tokens, width))
        arguments = tuple(map(call.operand, operands)), out, width, more
        return call.launch([self._launch(function, (tokens, blocks(width, THREADS)), arguments)], out)[0]

    def _launch(self, function: str, grid: Sequence[int], arguments: Argument, threads: int = THREADS) -> Launch:
        return Launch(self.modules.common, function, grid, threads, arguments)


def _refuse_above(most: int, found: int, what: str) -> None:
    if found > most:
        raise ModelError(
            f"This model has {found} {what}, and the GPU's kernels take at most {most}. Pass --device cpu."
        )


def _places(call: Call, batch: Batch) -> tuple[Buffer, ...]:
    assert batch.saves is not None
    return tuple(map(call.operand, (batch.real_tokens, batch.sequences, batch.positions, batch.saves)))
