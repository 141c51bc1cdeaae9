"""The operations that carry state from token to token, in plain JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from colibri_jax.kernels.operands import PAGE_TOKENS, SCALE_BYTES, Batch

EXACT = jax.lax.Precision.HIGHEST


class StateOps:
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
        key_cache, value_cache = _append(cache, keys, values, batch)
        kv_heads = key_cache.shape[1]
        grouped = queries.reshape(len(queries), kv_heads, -1, keys.shape[1] // kv_heads)
        age = _ages(batch)
        visible = (age >= 0) & (age < window) if window else age >= 0

        def within(pages: Array) -> Array:
            scores = jnp.einsum("thgd,phdk->thgpk", grouped, _widen(key_cache[pages], axis=2), precision=EXACT)
            flat = scores.reshape(*scores.shape[:3], -1) * scale
            flat = jnp.where(visible[:, None, None], flat, -jnp.inf)
            total = jax.nn.logsumexp(flat, axis=-1, keepdims=True)
            total = total if sinks is None else jnp.logaddexp(total, sinks.reshape(1, kv_heads, -1, 1))
            weights = jnp.exp(flat - total).reshape(scores.shape)
            mixed = jnp.einsum("thgpk,phkd->thgd", weights, _widen(value_cache[pages], axis=3), precision=EXACT)
            return mixed.reshape(queries.shape)

        return _by_sequence(batch, within), (key_cache, value_cache)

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
        cache, visible = _append_latents(cache, latents, batch), _ages(batch) >= 0
        if chosen is not None:
            places = jnp.arange(len(chosen))[:, None], jnp.maximum(chosen, chosen[:, :1])
            visible = jnp.zeros_like(visible).at[places].set(True)

        def within(pages: Array) -> Array:
            scores, vectors = _latent_scores(queries, cache[pages])
            weights = jax.nn.softmax(jnp.where(visible[:, None], scores * scale, -jnp.inf))
            return jnp.einsum("thp,pd->thd", weights, vectors[:, :value_width], precision=EXACT).reshape(
                len(queries), -1
            )

        return _by_sequence(batch, within), cache

    def select(
        self, queries: Array, keys: Array, weights: Array, cache: Array, batch: Batch, count: int
    ) -> tuple[Array, Array]:
        cache, is_past = _append_latents(cache, keys, batch), _ages(batch) >= 0

        def within(pages: Array) -> Array:
            return jnp.einsum(
                "th,thp->tp", weights, jax.nn.relu(_latent_scores(queries, cache[pages])[0]), precision=EXACT
            )

        totals = jnp.where(is_past, _by_sequence(batch, within) + 0.0, -jnp.inf)
        best = jnp.sort(jax.lax.top_k(totals, min(count, totals.shape[1]))[1])
        chosen = jnp.where(best <= batch.positions[:, None], best, -1)
        return jnp.pad(chosen, ((0, 0), (0, count - best.shape[1])), constant_values=-1), cache

    def convolve(self, x: Array, taps: Array, state: Array, batch: Batch) -> tuple[Array, Array]:
        def step(past: Array, inputs: Array) -> tuple[Array, Array]:
            window = jnp.concatenate([past, inputs[:, None]], axis=1)
            return window[:, 1:], jax.nn.silu((window * taps.reshape(window.shape)).sum(axis=1))

        return _walk(step, state, x, batch)

    def delta(
        self, mixed: Array, strengths: Array, steps: Array, rates: Array, state: Array, batch: Batch, tiled: bool
    ) -> tuple[Array, Array]:
        _, heads, key_width, value_width = state.shape
        size = (mixed.shape[1] - heads * value_width) // 2
        queries, keys, values = jnp.split(mixed, [size, 2 * size], axis=1)

        def spread(x: Array) -> Array:
            x = x.reshape(len(x), -1, key_width)
            x, copies = x * jax.lax.rsqrt((x * x).sum(axis=2, keepdims=True) + 1e-6), heads // x.shape[1]
            return jnp.tile(x, (1, copies, 1)) if tiled else jnp.repeat(x, copies, axis=1)

        def step(memory: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
            query, key, value, strength, decay = inputs
            memory *= decay[:, None, None]
            change = (value - (memory * key[..., None]).sum(axis=1)) * strength[:, None]
            memory += key[..., None] * change[:, None]
            return memory, (memory * query[..., None]).sum(axis=1).ravel()

        gates = jax.nn.sigmoid(strengths), jnp.exp(rates[None] * jax.nn.softplus(steps))
        inputs = spread(queries) * key_width**-0.5, spread(keys), values.reshape(len(values), heads, -1), *gates
        return _walk(step, state, inputs, batch)


def _walk(
    step: Callable[[Array, Any], tuple[Array, Array]], state: Array, inputs: Any, batch: Batch
) -> tuple[Array, Array]:
    """Take each real token through its sequence's row of a recurrent state."""
    nowhere, real = len(state), jnp.arange(len(batch.positions)) < batch.real_tokens
    saves = jnp.full_like(batch.positions, -1) if batch.saves is None else batch.saves
    targets = jnp.where(real[:, None], jnp.stack([batch.sequences, jnp.where(saves < 0, nowhere, saves)], 1), nowhere)

    def token(state: Array, own: tuple[Any, ...]) -> tuple[Array, Array]:
        sequence, position, rows, values = own
        row, output = step(jnp.where(position > 0, state[sequence], 0), values)
        return state.at[rows].set(row[None], mode="drop"), output

    state, outputs = jax.lax.scan(token, state, (batch.sequences, batch.positions, targets, inputs))
    return outputs, state


def _by_sequence(batch: Batch, within: Callable[[Array], Array]) -> Array:
    """Each token's row of what `within` makes of its own sequence's pages."""

    def add(sequence: Array, outputs: Array) -> Array:
        return jnp.where((batch.sequences == sequence)[:, None], within(batch.pages[sequence]), outputs)

    like = jax.eval_shape(within, batch.pages[0])
    return jax.lax.fori_loop(0, len(batch.pages), add, jnp.zeros(like.shape, like.dtype))


def _ages(batch: Batch) -> Array:
    return batch.positions[:, None] - jnp.arange(batch.pages.shape[1] * PAGE_TOKENS)[None]


def _slots(batch: Batch, page_count: int) -> tuple[Array, Array]:
    """Each token's page and its place there. Padding is put past the last page."""
    real = jnp.arange(len(batch.positions)) < batch.real_tokens
    pages = jnp.where(real, batch.pages[batch.sequences, batch.positions // PAGE_TOKENS], page_count)
    return pages, batch.positions % PAGE_TOKENS


def _append_latents(cache: Array, latents: Array, batch: Batch) -> Array:
    return cache.at[_slots(batch, len(cache))].set(_narrow(latents, cache.dtype), mode="drop")


def _latent_scores(queries: Array, pages: Array) -> tuple[Array, Array]:
    vectors = _widen(pages, axis=2).reshape(len(pages) * PAGE_TOKENS, -1)
    heads = queries.reshape(len(queries), -1, vectors.shape[1])
    return jnp.einsum("thd,pd->thp", heads, vectors, precision=EXACT), vectors


def _append(cache: tuple[Array, ...], keys: Array, values: Array, batch: Batch) -> tuple[Array, Array]:
    """The cache with the real tokens in it."""
    key_cache, value_cache = cache
    kv_heads, (pages, within) = key_cache.shape[1], _slots(batch, len(key_cache))
    keys, values = (_narrow(x.reshape(len(x), kv_heads, -1), key_cache.dtype) for x in (keys, values))
    return (
        key_cache.at[pages, :, :, within].set(keys, mode="drop"),
        value_cache.at[pages, :, within].set(values, mode="drop"),
    )


def _narrow(vectors: Array, dtype: DTypeLike) -> Array:
    """Vectors as a cache holds them. Values too large for its precision saturate."""
    if dtype != jnp.int8:
        largest = float(jnp.finfo(dtype).max)
        return jnp.clip(vectors, -largest, largest).astype(dtype)
    peaks = jnp.abs(vectors).max(-1, keepdims=True)
    whole = jnp.round(vectors * jnp.where(peaks > 1e-30, 127 / peaks, 0)).astype(dtype)
    return jnp.concatenate([whole, jax.lax.bitcast_convert_type(peaks[..., 0] * (1 / 127), dtype)], axis=-1)


def _widen(cached: Array, axis: int) -> Array:
    """Cached vectors, which lie along `axis`, as float32."""
    if cached.dtype != jnp.int8:
        return cached.astype(jnp.float32)
    whole, scales = jnp.split(jnp.moveaxis(cached, axis, -1), [cached.shape[axis] - SCALE_BYTES], axis=-1)
    return jnp.moveaxis(whole * jax.lax.bitcast_convert_type(scales, jnp.float32)[..., None], -1, axis)
