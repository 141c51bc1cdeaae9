"""Cases for the operations that families build their own arithmetic from."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from colibri_jax.kernels import formulas
from colibri_jax.kernels.cuda.modules import Modules
from colibri_jax.kernels.operands import Batch, Entries, Rating
from colibri_jax.models.state import entry_state, kv_state
from experiments.gpu.cases import PAGES, Case, normal, steps_of, unfilled
from experiments.gpu.encoder_operations import encoder_cases


def layer_cases(modules: Modules) -> Iterator[Case]:
    yield from _formula_cases()
    yield from _attention_cases(modules)
    yield from _recurrent_cases()
    yield from encoder_cases()


def _every_step(x: formulas.Value, y: formulas.Value) -> formulas.Value:
    bounded = formulas.softplus(x) * formulas.tanh(y) - formulas.floor(4 * x) / formulas.sqrt(y * y + 1)
    return formulas.if_negative(y, formulas.clip(bounded, -2, 2), formulas.silu(x))


def _formula_cases() -> Iterator[Case]:
    x, y = normal(5, 3, 301, scale=4), normal(5, 1, 301, seed=1)
    yield Case("map", lambda ops, *rest: ops.map(_every_step, *rest), (x, y))
    across = normal(5, 1, 7, 1), normal(3, 1, 2)
    yield Case("map, across", lambda ops, *rest: ops.map(lambda a, b: a - b, *rest), across)
    for name, axis in ("last", -1), ("middle", 1):
        yield Case(f"sum, {name}", lambda ops, x, y, at=axis: ops.sum(lambda a, b: a * b, x, y, axis=at), (x / 40, y))
    yield Case("sum, strided", lambda ops, x: ops.sum(lambda a: a, x, axis=1), (normal(5, 9, 1),))
    yield Case("sinkhorn", lambda ops, logits: ops.sinkhorn(logits, 20, 1e-6), (normal(5, 4, 4, scale=3),))
    flat, weight = normal(3, 120), normal(60)
    yield Case("rms_norm, in groups", lambda ops, *rest: ops.rms_norm(*rest, 1e-6, 20), (flat, weight))
    yield Case("rms_norm, unweighted", lambda ops, x: ops.rms_norm(x, None, 1e-6), (flat,))


def _through_steps(step: Callable[..., Any]) -> Callable[..., Any]:
    def function(ops: Any, caches: Any, batches: list[Batch]) -> Any:
        found = []
        for seed, batch in enumerate(batches):
            tokens = len(batch.positions)

            def inputs(*shape: int, tokens: int = tokens, seed: int = seed) -> Any:
                return normal(tokens, *shape, seed=seed + sum(shape))

            outputs, caches = step(ops, inputs, caches, batch)
            is_real = np.arange(tokens)[:, None] < batch.real_tokens
            found += [each * is_real for each in outputs]
        return found

    return function


def _biased(ops: Any, inputs: Any, cache: Any, batch: Batch) -> Any:
    queries, keys, values = inputs(6 * 24), inputs(2 * 24), inputs(2 * 16)
    first, cache = ops.attend(queries, keys, values, cache, batch, 0.2, 30, inputs(6), inputs(6, 21))
    again, cache = ops.attend(queries, None, None, cache, batch, 0.2, 48, is_chunked=True)
    return (first, again), cache


def _compressed(ops: Any, inputs: Any, caches: Any, batch: Batch) -> Any:
    recent, by_fours, by_many, index = caches
    recent = ops.remember(recent, inputs(40), batch, window=20)
    by_fours, by_many = ops.remember(by_fours, -inputs(40), batch, 4), ops.remember(by_many, inputs(40), batch, 96)
    index = ops.remember(index, inputs(8), batch, 4)
    chosen = ops.choose(inputs(7 * 8), inputs(7), Entries(index, ratio=4), batch, 5)
    window, queries = Entries(recent, window=20), inputs(7 * 40)
    sparse = ops.attend_to(queries, [window, Entries(by_fours, ratio=4, chosen=chosen)], batch, 0.1, 40, normal(7))
    dense = ops.attend_to(queries, [window, Entries(by_many, ratio=96)], batch, 0.1, 32)
    return (chosen, sparse, dense), (recent, by_fours, by_many, index)


def _by_blocks(ops: Any, inputs: Any, caches: Any, batch: Batch) -> Any:
    keys, values, index = (
        ops.remember(cache, vectors, batch)
        for cache, vectors in zip(caches, (inputs(2 * 24), inputs(49)[:, 1:], inputs(8)), strict=True)
    )
    blocks = ops.choose(inputs(2 * 8), inputs(2), Entries(index), batch, 3, Rating(8, pinned=1, rectifies=False))
    among = ops.choose(inputs(3 * 8), inputs(3), Entries(index, chosen=blocks, run=8), batch, 4, Rating(1, 0, False))
    attended = ops.attend_to(inputs(6 * 24), [Entries(keys, values, chosen=blocks, run=8)], batch, 0.2, 24)
    return (blocks, among, attended), (keys, values, index)


def _attention_cases(modules: Modules) -> Iterator[Case]:
    batches = list(steps_of((110, 20)))
    compressed = entry_state(40, window=20) + entry_state(40, ratio=4) + entry_state(40, ratio=96)
    for name, step, state, dtype in (
        ("attend, with biases, chunks and narrow values", _biased, kv_state(2, 24, value_width=16), np.float16),
        ("remember, compressed", _compressed, compressed + entry_state(8, ratio=4), np.float16),
        ("choose, by blocks", _by_blocks, entry_state(24, 2) + entry_state(24, 2) + entry_state(8), np.int8),
    ):
        needed = [modules.attention(dtype, state.paged[0].holds_entries)]
        yield Case(name, _through_steps(step), (unfilled(state, dtype), batches), needed)


def _recurrent_cases() -> Iterator[Case]:
    sequences, positions = np.int32([1, 1, 1, 0, 0, 1, 0]), np.int32([2, 3, 4, 0, 1, 5, 0])
    batch = Batch(np.int32(6), sequences, positions, PAGES, None, np.int32([-1, 3, -1, 2, -1, -1, 1]))

    def real(outputs: Any, state: Any) -> Any:
        return outputs[:6], state

    convolved = normal(7, 70), normal(70 * 3), normal(4, 70, 4), batch, normal(70), normal(7, 5, 3)
    yield Case("convolve, dilated", lambda ops, *rest: real(*ops.convolve(*rest, 2, False)), convolved)
    for groups in 1, 2:
        pooled = normal(7, groups * 70), normal(7, groups * 70, seed=1), np.abs(normal(4, 70, groups, 3)), batch
        yield Case(f"pool, {groups} at once", lambda ops, *rest: real(*ops.pool(*rest, 4)), pooled)
    keyed = normal(7, 2 * 20) / 4, normal(7, 2 * 20, seed=1) / 4, normal(7, 4 * 70)
    for name, decays, strengths in ("plain", normal(7, 4), None), ("corrected", normal(7, 4 * 20), normal(7, 4)):
        arguments = *keyed, decays / 3, strengths, normal(4, 4, 20, 70), batch
        yield Case(f"recur, {name}", lambda ops, *rest: real(*ops.recur(*rest)), arguments)
