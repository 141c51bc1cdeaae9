"""The operations of `kernels.ops.Ops` in plain JAX: what the C++ is tested against, and what any device can run."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from colibri_jax.formats.packing import Packing, dequantize
from colibri_jax.kernels.operands import PAGE_TOKENS, SCALE_BYTES, Batch, Experts, Matrix, Routing, Rows

EXACT = jax.lax.Precision.HIGHEST


@dataclass(frozen=True)
class JaxOps:
    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return jnp.zeros(shape, dtype)

    def embed(self, x: Array, rows: Rows, indices: Array, scale: float) -> Array:
        table = _weights(rows.slab, rows.place[0], rows.place[1], rows.packing)
        here = (indices >= 0) & (indices < len(table))
        return jnp.where(here[:, None], table[jnp.where(here, indices, 0)] * scale, x)

    def rms_norm(self, x: Array, weight: Array, epsilon: float) -> Array:
        return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + epsilon) * weight[None]

    def linear(self, x: Array, matrices: Sequence[Matrix], count: Array) -> list[Array]:
        def product(rows: Rows) -> Array:
            return _product(x, _weights(rows.slab, rows.place[0], rows.place[1], rows.packing))

        return [jnp.concatenate([product(rows) for rows in matrix], axis=-1) for matrix in matrices]

    def rotate(self, queries: Array, keys: Array, rotation: Array, interleaved: bool) -> tuple[Array, Array]:
        tokens, _, pairs = rotation.shape
        cosine, sine = rotation[:, None, 0], rotation[:, None, 1]
        shape, axis = ((tokens, -1, pairs, 2), 3) if interleaved else ((tokens, -1, 2, pairs), 2)

        def turn(x: Array) -> Array:
            a, b = jnp.unstack(x.reshape(shape), axis=axis)
            return jnp.stack([a * cosine - b * sine, b * cosine + a * sine], axis=axis).reshape(x.shape)

        return turn(queries), turn(keys)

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
        key_cache, value_cache = _append(cache, keys, values, batch)
        kv_heads = key_cache.shape[1]
        grouped = queries.reshape(len(queries), kv_heads, -1, keys.shape[1] // kv_heads)
        age = batch.positions[:, None] - jnp.arange(batch.pages.shape[1] * PAGE_TOKENS)[None]
        visible = (age >= 0) & (age < window) if window else age >= 0

        def add_sequence(sequence: Array, outputs: Array) -> Array:
            pages = batch.pages[sequence]
            scores = jnp.einsum("thgd,phdk->thgpk", grouped, _widen(key_cache[pages], axis=2), precision=EXACT)
            flat = scores.reshape(*scores.shape[:3], -1) * scale
            weights = jax.nn.softmax(jnp.where(visible[:, None, None], flat, -jnp.inf)).reshape(scores.shape)
            mixed = jnp.einsum("thgpk,phkd->thgd", weights, _widen(value_cache[pages], axis=3), precision=EXACT)
            return jnp.where((batch.sequences == sequence)[:, None], mixed.reshape(queries.shape), outputs)

        outputs = jax.lax.fori_loop(0, len(batch.pages), add_sequence, jnp.zeros_like(queries))
        return outputs, (key_cache, value_cache)

    def swiglu(self, gate: Array, up: Array) -> Array:
        return jax.nn.silu(gate) * up

    def add_scaled(self, x: Array, y: Array, scale: float) -> Array:
        return x + scale * y

    def route(self, scores: Array, top_k: int, count: Array) -> Routing:
        best, experts = jax.lax.top_k(scores, top_k)
        real = (jnp.arange(len(scores)) < count)[:, None]
        return Routing(jnp.where(real, experts, -1), jnp.where(real, jax.nn.softmax(best), 0))

    def experts(self, outputs: Array, x: Array, chosen: Array, experts: Experts) -> Array:
        # Each expert takes every token, so that its arithmetic is the same whoever else is here or chose it.
        def add_expert(expert: Array, outputs: Array) -> Array:
            slot, *offsets = jnp.unstack(experts.places[expert])
            wanted = (chosen == expert) & (slot >= 0)

            def compute() -> Array:
                gate, up, down = (
                    _weights(experts.slab, slot, offset, packing)
                    for offset, packing in zip(offsets, experts.packings, strict=True)
                )
                return _product(self.swiglu(_product(x, gate), _product(x, up)), down)

            output = jax.lax.cond(wanted.any(), compute, lambda: jnp.zeros_like(x))
            return jnp.where(wanted[..., None], output[:, None], outputs)

        return jax.lax.fori_loop(0, len(experts.places), add_expert, outputs)

    def combine(self, x: Array, outputs: Array, weights: Array, scale: float) -> Array:
        total = jnp.zeros_like(x)
        for rank in range(weights.shape[1]):
            total += weights[:, rank, None] * outputs[:, rank]
        return x + scale * total


def _weights(slab: Array, slot: Array, offset: Array, packing: Packing) -> Array:
    return dequantize(jax.lax.dynamic_slice(slab, (slot, offset), (1, packing.nbytes))[0], packing)


def _product(x: Array, weights: Array) -> Array:
    return jnp.einsum("ti,oi->to", x, weights, precision=EXACT)


def _append(cache: tuple[Array, ...], keys: Array, values: Array, batch: Batch) -> tuple[Array, Array]:
    """The cache with the real tokens in it."""
    key_cache, value_cache = cache
    page_count, kv_heads = key_cache.shape[:2]
    real = jnp.arange(len(keys)) < batch.real_tokens
    pages = jnp.where(real, batch.pages[batch.sequences, batch.positions // PAGE_TOKENS], page_count)
    within = batch.positions % PAGE_TOKENS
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
