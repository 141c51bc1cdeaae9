"""The operations that carry state from token to token, in plain JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from colibri_jax.kernels.operands import PAGE_TOKENS, SCALE_BYTES, Batch, vector_width

EXACT = jax.lax.Precision.HIGHEST


class StateOps:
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
        batch = batch.within(window)
        key_cache, value_cache = cache if keys is None or values is None else _append(cache, keys, values, batch)
        tokens, kv_heads = len(queries), key_cache.shape[1]
        grouped = queries.reshape(tokens, kv_heads, -1, vector_width(key_cache, axis=2))
        age = batch.positions[:, None] - jnp.arange(batch.pages.shape[1] * PAGE_TOKENS)[None]
        reach = batch.positions[:, None] % window + 1 if window and is_chunked else window
        least_age = 0 if batch.last_seen is None else (batch.positions - batch.last_seen)[:, None]
        visible = (age >= least_age) & (age < reach) if window else age >= least_age

        def within(sequence: Array) -> Array:
            pages = batch.pages[sequence]
            scores = jnp.einsum("thgd,phdk->thgpk", grouped, widen(key_cache[pages], axis=2), precision=EXACT)
            flat = scores.reshape(*scores.shape[:3], -1) * scale
            if age_biases is not None:
                flat += jnp.take_along_axis(age_biases, age[:, None], 2, mode="fill", fill_value=0).reshape(flat.shape)
            weights = softmax_with_sinks(jnp.where(visible[:, None, None], flat, -jnp.inf), sinks).reshape(scores.shape)
            mixed = jnp.einsum("thgpk,phkd->thgd", weights, widen(value_cache[pages], axis=3), precision=EXACT)
            return mixed.reshape(tokens, -1)

        return by_sequence(batch, within), (key_cache, value_cache)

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
        channels = x.shape[1]

        def step(past: Array, own: tuple[Array, Array | None]) -> tuple[Array, Array]:
            inputs, added_taps = own
            window, weights = jnp.concatenate([past, inputs[:, None]], axis=1), taps.reshape(channels, -1)
            if added_taps is not None:
                weights += jnp.repeat(added_taps, channels // len(added_taps), axis=0)
            sums = (window[:, ::dilation] * weights).sum(axis=1) + (0 if bias is None else bias)
            return window[:, 1:], jax.nn.silu(sums) if applies_silu else sums

        return _walk(step, state, (x, token_taps), batch)

    def pool(self, values: Array, scores: Array, state: Array, batch: Batch, ratio: int) -> tuple[Array, Array]:
        def step(means: Array, own: tuple[Array, ...]) -> tuple[Array, Array]:
            value, score, starts_group = own
            moved_on = jnp.pad(means[:, :-1], ((0, 0), (1, 0), (0, 0)))
            peak, total, weighted = jnp.unstack(jnp.where(starts_group, moved_on, means), axis=2)
            peak = jnp.where(total == 0, score, peak)
            new_peak = jnp.maximum(peak, score)
            kept, weight = jnp.exp(peak - new_peak), jnp.exp(score - new_peak)
            total, weighted = total * kept + weight, weighted * kept + weight * value
            return jnp.stack([new_peak, total, weighted], axis=2), weighted[:, -1] / total[:, -1]

        by_channel = (each.reshape(len(each), -1, state.shape[1]).swapaxes(1, 2) for each in (values, scores))
        return _walk(step, state, (*by_channel, batch.positions % ratio == 0), batch)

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
        tokens, (_, heads, key_width, _) = len(values), state.shape

        def for_each_head(x: Array) -> Array:
            return jnp.repeat(x.reshape(tokens, -1, key_width), heads * key_width // x.shape[1], axis=1)

        def step(memory: Array, inputs: tuple[Any, ...]) -> tuple[Array, Array]:
            query, key, value, decay, strength = inputs
            memory *= decay[..., None]
            if strength is not None:
                value = (value - (memory * key[..., None]).sum(axis=1)) * strength[:, None]
            memory += key[..., None] * value[:, None]
            return memory, (memory * query[..., None]).sum(axis=1).ravel()

        by_head = values.reshape(tokens, heads, -1), decays.reshape(tokens, heads, -1)
        return _walk(step, state, (for_each_head(queries), for_each_head(keys), *by_head, strengths), batch)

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

        queries, keys = (x.reshape(len(x), -1) for x in (spread(queries) * key_width**-0.5, spread(keys)))
        decays = jnp.exp(rates[None] * jax.nn.softplus(steps))
        return self.recur(queries, keys, values, decays, jax.nn.sigmoid(strengths), state, batch)


def softmax_with_sinks(scores: Array, sinks: Array | None) -> Array:
    """Of `[tokens, key-value heads, group, entries]`."""
    total = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
    if sinks is not None:
        total = jnp.logaddexp(total, sinks.reshape(-1, *total.shape[1:]))
    return jnp.exp(scores - total)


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


def by_sequence(batch: Batch, within: Callable[[Array], Array]) -> Array:
    """Each token's row of what `within` makes of its own sequence."""

    def add(sequence: Array, outputs: Array) -> Array:
        return jnp.where((batch.sequences == sequence)[:, None], within(sequence), outputs)

    like = jax.eval_shape(within, batch.sequences[0])
    return jax.lax.fori_loop(0, len(batch.pages), add, jnp.zeros(like.shape, like.dtype))


def slots(batch: Batch, page_count: int) -> tuple[Array, Array]:
    """Each token's page and its place there. Padding is put past the last page."""
    real = jnp.arange(len(batch.positions)) < batch.real_tokens
    pages = jnp.where(real, batch.pages[batch.sequences, batch.positions // PAGE_TOKENS], page_count)
    return pages, batch.positions % PAGE_TOKENS


def _append(cache: tuple[Array, ...], keys: Array, values: Array, batch: Batch) -> tuple[Array, Array]:
    """The cache with the real tokens in it."""
    key_cache, value_cache = cache
    kv_heads, (pages, within) = key_cache.shape[1], slots(batch, len(key_cache))
    keys, values = (narrow(x.reshape(len(x), kv_heads, -1), key_cache.dtype) for x in (keys, values))
    return (
        key_cache.at[pages, :, :, within].set(keys, mode="drop"),
        value_cache.at[pages, :, within].set(values, mode="drop"),
    )


def narrow(vectors: Array, dtype: DTypeLike) -> Array:
    """Vectors as a cache holds them. Values too large for its precision saturate."""
    if dtype != jnp.int8:
        largest = float(jnp.finfo(dtype).max)
        return jnp.clip(vectors, -largest, largest).astype(dtype)
    peaks = jnp.abs(vectors).max(-1, keepdims=True)
    whole = jnp.round(vectors * jnp.where(peaks > 1e-30, 127 / peaks, 0)).astype(dtype)
    return jnp.concatenate([whole, jax.lax.bitcast_convert_type(peaks[..., 0] * (1 / 127), dtype)], axis=-1)


def widen(cached: Array, axis: int) -> Array:
    """Cached vectors, which lie along `axis`, as float32."""
    if cached.dtype != jnp.int8:
        return cached.astype(jnp.float32)
    whole, scales = jnp.split(jnp.moveaxis(cached, axis, -1), [cached.shape[axis] - SCALE_BYTES], axis=-1)
    return jnp.moveaxis(whole * jax.lax.bitcast_convert_type(scales, jnp.float32)[..., None], -1, axis)
