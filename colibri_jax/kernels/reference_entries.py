"""The operations on caches of whole vectors, in plain JAX."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from colibri_jax.kernels.operands import PAGE_TOKENS, PLAIN_RATING, Batch, Entries, Rating
from colibri_jax.kernels.reference_states import EXACT, by_sequence, narrow, slots, softmax_with_sinks, widen


class EntryOps:
    def remember(self, cache: Array, vectors: Array, batch: Batch, ratio: int = 1, window: int = 0) -> Array:
        by_head = _with_head_axis(cache)
        pages, within = slots(batch.within(window), len(cache))
        pages = jnp.where((batch.positions + 1) % ratio == 0, pages, len(cache))
        narrowed = narrow(vectors.reshape(len(vectors), by_head.shape[1], -1), cache.dtype)
        return by_head.at[pages, :, within // ratio].set(narrowed, mode="drop").reshape(cache.shape)

    def attend_to(
        self,
        queries: Array,
        parts: Sequence[Entries],
        batch: Batch,
        scale: float,
        value_width: int,
        sinks: Array | None = None,
    ) -> Array:
        is_seen = jnp.concatenate([_is_seen(part, batch) for part in parts], axis=1)

        def within(sequence: Array) -> Array:
            keys = jnp.concatenate([_in_order(part.keys, part, batch, sequence) for part in parts])
            values = jnp.concatenate([_in_order(part.value_cache, part, batch, sequence) for part in parts])
            grouped = queries.reshape(len(queries), keys.shape[1], -1, keys.shape[2])
            scores = jnp.einsum("thgd,ehd->thge", grouped, keys, precision=EXACT) * scale
            weights = softmax_with_sinks(jnp.where(is_seen[:, None, None], scores, -jnp.inf), sinks)
            mixed = jnp.einsum("thge,ehd->thgd", weights, values[..., :value_width], precision=EXACT)
            return mixed.reshape(len(queries), -1)

        return by_sequence(batch, within)

    def choose(
        self, queries: Array, weights: Array, among: Entries, batch: Batch, count: int, rating: Rating = PLAIN_RATING
    ) -> Array:
        def within(sequence: Array) -> Array:
            keys = _in_order(among.keys, among, batch, sequence)[:, 0]
            scores = jnp.einsum("thd,ed->the", queries.reshape(*weights.shape, -1), keys, precision=EXACT)
            scores = jax.nn.relu(scores) if rating.rectifies else scores
            return jnp.einsum("th,the->te", weights, scores, precision=EXACT)

        totals = jnp.where(_is_seen(among, batch), by_sequence(batch, within) + 0.0, -jnp.inf)
        blocks = max(-(-totals.shape[1] // rating.block), count)
        totals = jnp.pad(totals, ((0, 0), (0, blocks * rating.block - totals.shape[1])), constant_values=-jnp.inf)
        worth = totals.reshape(len(totals), blocks, rating.block).max(axis=2)
        is_seen = worth > -jnp.inf
        is_pinned = is_seen & (jax.lax.cumsum(is_seen.astype(jnp.int32), axis=1, reverse=True) <= rating.pinned)
        best_worth, best = jax.lax.top_k(jnp.where(is_pinned, jnp.inf, worth), count)
        best = jnp.sort(jnp.where(best_worth > -jnp.inf, best, blocks))
        return jnp.where(best < blocks, best, -1)


def _with_head_axis(cache: Array) -> Array:
    return cache.reshape(len(cache), -1, *cache.shape[-2:])


def _entry_numbers(part: Entries, batch: Batch) -> Array:
    """Of all that a sequence can hold, and one at the least."""
    return jnp.arange(max(batch.pages.shape[1] * PAGE_TOKENS // part.ratio, 1))


def _in_order(cache: Array, part: Entries, batch: Batch, sequence: Array) -> Array:
    """A sequence's `[entries, heads, width]`."""
    pages = batch.within(part.window).pages[sequence]
    last_tokens = jnp.minimum((_entry_numbers(part, batch) + 1) * part.ratio, len(pages) * PAGE_TOKENS) - 1
    cached = _with_head_axis(cache)[pages[last_tokens // PAGE_TOKENS], :, last_tokens % PAGE_TOKENS // part.ratio]
    return widen(cached, axis=2)


def _is_seen(part: Entries, batch: Batch) -> Array:
    """`[tokens, entries]`."""
    numbers = _entry_numbers(part, batch)
    ages = (batch.positions[:, None] + 1) // part.ratio - 1 - numbers[None]
    if part.chosen is None:
        return (ages >= 0) & (ages < part.window) if part.window else ages >= 0
    tokens, nowhere = np.arange(len(ages))[:, None], len(numbers)
    runs = jnp.zeros(ages.shape, bool).at[tokens, jnp.where(part.chosen < 0, nowhere, part.chosen)]
    return (ages >= 0) & runs.set(True, mode="drop")[:, numbers // part.run]
