"""The operations of `kernels.ops.Ops` in plain JAX: what the C++ is tested against, and what any device can run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from colibri_jax.formats.packing import Packing, dequantize
from colibri_jax.kernels.composed import ComposedOps
from colibri_jax.kernels.formulas import SWIGLU, Formula, Function
from colibri_jax.kernels.operands import (
    OUT_OF_THE_RUNNING,
    PICKS_PER_KEPT_PICK,
    PLAIN_ROUTER,
    Biases,
    Experts,
    Heads,
    Matrix,
    Router,
    Routing,
    Rows,
    norm_size,
)
from colibri_jax.kernels.reference_entries import EntryOps
from colibri_jax.kernels.reference_states import EXACT, StateOps
from colibri_jax.kernels.reference_within import WithinOps

TILE_TOKENS = 32


@dataclass(frozen=True)
class JaxOps(StateOps, EntryOps, WithinOps, ComposedOps):
    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return jnp.zeros(shape, dtype)

    def embed(self, x: Array, rows: Rows, indices: Array, scale: float) -> Array:
        table = _weights(rows.slab, rows.place[0], rows.place[1], rows.packing)
        here = (indices >= 0) & (indices < len(table))
        return jnp.where(here[:, None], table[jnp.where(here, indices, 0)] * scale, x)

    def rms_norm(self, x: Array, weight: Array | None, epsilon: float, size: int = 0) -> Array:
        pieces = x.reshape(-1, norm_size(x, weight, size))
        normed = pieces * jax.lax.rsqrt(jnp.mean(pieces * pieces, axis=-1, keepdims=True) + epsilon)
        return (normed if weight is None else normed.reshape(-1, len(weight)) * weight[None]).reshape(x.shape)

    def layer_norm(
        self, x: Array, weight: Array, bias: Array | None, epsilon: float, residual: Array | None = None
    ) -> Array:
        normed = self.rms_norm(self.centre(x if residual is None else x + residual), weight, epsilon)
        return normed if bias is None else self.add_bias(normed, bias)

    def map(self, formula: Function | Formula, *operands: Array) -> Array:
        return Formula.of(formula)(*operands)

    def sum(self, formula: Function | Formula, *operands: Array, axis: int) -> Array:
        return self.map(formula, *operands).sum(axis)

    def sinkhorn(self, logits: Array, rounds: int, epsilon: float) -> Array:
        def normalized(matrix: Array, axis: int) -> Array:
            return matrix / (matrix.sum(axis, keepdims=True) + epsilon)

        first = normalized(jax.nn.softmax(logits) + epsilon, axis=1)
        return jax.lax.fori_loop(1, rounds, lambda _, matrix: normalized(normalized(matrix, axis=2), axis=1), first)

    def centre(self, x: Array) -> Array:
        return x - x.mean(axis=-1, keepdims=True)

    def add_bias(self, x: Array, bias: Array) -> Array:
        return x + bias[None]

    def gate(self, x: Array, gates: Array) -> Array:
        return (x.reshape(*gates.shape, -1) * jax.nn.sigmoid(gates)[..., None]).reshape(x.shape)

    def linear(
        self, x: Array, matrices: Sequence[Matrix], count: Array, heads: int = 1, biases: Biases | None = None
    ) -> list[Array]:
        parts = [[_weights(r.slab, r.place[0], r.place[1], r.packing) for r in matrix] for matrix in matrices]
        if heads > 1:
            return self._biased([product_by_head(x, jnp.concatenate(matrix), heads) for matrix in parts], biases)
        products = [jnp.concatenate([_product(x, rows) for rows in matrix], axis=-1) for matrix in parts]
        return self._biased(products, biases)

    def rotate(
        self, queries: Array, keys: Array, rotation: Array, interleaved: bool, heads: Heads | None = None
    ) -> tuple[Array, Array]:
        tokens, _, pairs = rotation.shape
        query_head, key_head, at_end = heads or Heads(2 * pairs, 2 * pairs)
        cosine, sine = rotation[:, None, 0], rotation[:, None, 1]
        shape, axis = ((tokens, -1, pairs, 2), 3) if interleaved else ((tokens, -1, 2, pairs), 2)

        def turn(x: Array, head_width: int) -> Array:
            start = (head_width - 2 * pairs) * at_end
            before, part, after = jnp.split(x.reshape(tokens, -1, head_width), [start, start + 2 * pairs], axis=2)
            a, b = jnp.unstack(part.reshape(shape), axis=axis)
            turned = jnp.stack([a * cosine - b * sine, b * cosine + a * sine], axis=axis).reshape(part.shape)
            return jnp.concatenate([before, turned, after], axis=2).reshape(x.shape)

        return turn(queries, query_head), turn(keys, key_head)

    def add_scaled(self, x: Array, y: Array, scale: float) -> Array:
        return x + scale * y

    def route(
        self,
        scores: Array,
        top_k: int,
        count: Array,
        router: Router = PLAIN_ROUTER,
        bias: Array | None = None,
        handicaps: Array | None = None,
    ) -> Routing:
        if bias is None:
            experts = _pick(scores, top_k, handicaps)
            best = jnp.take_along_axis(scores, experts, axis=1)
            weights = jnp.exp(best - jax.nn.logsumexp(best if router.normalizes else scores, axis=1, keepdims=True))
        else:
            experts = _pick(_in_best_groups(jax.nn.sigmoid(scores) + bias[None], router), top_k, handicaps)
            weights = jax.nn.sigmoid(jnp.take_along_axis(scores, experts, axis=1))
            weights /= weights.sum(axis=1, keepdims=True) + 1e-20 if router.normalizes else 1
        real = (jnp.arange(len(scores)) < count)[:, None]
        return Routing(jnp.where(real, experts, -1), jnp.where(real, weights * router.scale, 0))

    def experts(self, outputs: Array, x: Array, chosen: Array, experts: Experts, activation: Formula = SWIGLU) -> Array:
        """An expert's arithmetic depends on the routing alone, and not on which other experts are here."""
        tokens, top_k = chosen.shape
        picks, count = chosen.ravel(), len(experts.places)
        is_here = (picks >= 0) & (experts.places[picks, 0] >= 0)

        def compute(expert: Array, x: Array) -> Array:
            slot, *offsets = jnp.unstack(experts.places[expert])
            parts = zip(offsets, experts.packings, strict=True)
            matrices = [_weights(experts.slab, jnp.maximum(slot, 0), offset, packing) for offset, packing in parts]
            return one_expert(x, matrices, [bias.reshape(count, -1)[expert] for bias in experts.biases], activation)

        if tokens == 1:  # Without a loop, each turn of which would have a GPU wait for the host.
            return jnp.where(is_here[None, :, None], jax.vmap(compute, (0, None), 1)(picks, x), outputs)

        # Each expert takes the tokens that chose it, a tile at a time.
        owners, tile = jnp.where(is_here, picks, count), min(tokens, TILE_TOKENS)
        order, uses = jnp.argsort(owners, stable=True), jnp.bincount(owners, length=count + 1)[:count]
        ends, tiles = jnp.cumsum(uses), -(-uses // tile)
        tile_ends = jnp.cumsum(tiles)

        def add_tile(number: Array, flat: Array) -> Array:
            expert = jnp.sum(tile_ends <= number)
            first = ends[expert] - uses[expert] + tile * (number - tile_ends[expert] + tiles[expert])
            is_real = (places := first + jnp.arange(tile)) < ends[expert]
            pairs = order[jnp.where(is_real, places, first)]
            return flat.at[jnp.where(is_real, pairs, len(flat))].set(compute(expert, x[pairs // top_k]), mode="drop")

        return jax.lax.fori_loop(0, tile_ends[-1], add_tile, outputs.reshape(len(picks), -1)).reshape(outputs.shape)

    def combine(self, x: Array, outputs: Array, weights: Array, scale: float) -> Array:
        total = jnp.zeros_like(x)
        for rank in range(weights.shape[1]):
            total += weights[:, rank, None] * outputs[:, rank]
        return x + scale * total

    def _biased(self, products: list[Array], biases: Biases | None) -> list[Array]:
        pairs = zip(products, biases or [None] * len(products), strict=True)
        return [product if bias is None else self.add_bias(product, bias) for product, bias in pairs]


def one_expert(x: Array, matrices: Sequence[Array], biases: Sequence[Array], activation: Formula) -> Array:
    """`matrices` are its gate, up and down, as are its `biases` if it has any."""

    def project(x: Array, which: int) -> Array:
        return _product(x, matrices[which].astype(x.dtype)) + (biases[which][None] if biases else 0)

    return project(activation(*(project(x, which) for which in range(activation.operand_count))), 2)


def product_by_head(x: Array, weights: Array, heads: int) -> Array:
    runs = weights.reshape(heads, -1, weights.shape[1])
    return jnp.einsum("thi,hoi->tho", x.reshape(len(x), heads, -1), runs, precision=EXACT).reshape(len(x), -1)


def _pick(merits: Array, top_k: int, handicaps: Array | None) -> Array:
    best, experts = jax.lax.top_k(merits, top_k)
    if handicaps is None:
        return experts

    def is_among(experts: Array) -> Array:
        return jax.nn.one_hot(experts, merits.shape[1], dtype=bool).any(axis=1)

    spread = best[:, :1] - jnp.where(merits > OUT_OF_THE_RUNNING, merits, best[:, :1]).min(axis=1, keepdims=True)
    is_kept = is_among(experts[:, : math.ceil(top_k / PICKS_PER_KEPT_PICK)])
    _, experts = jax.lax.top_k(jnp.where(is_kept, jnp.inf, merits - handicaps[None] * spread), top_k)
    return jax.lax.top_k(jnp.where(is_among(experts), merits, -jnp.inf), top_k)[1]


def _in_best_groups(merits: Array, router: Router) -> Array:
    if router.kept_groups == router.groups:
        return merits
    groups = merits.reshape(len(merits), router.groups, -1)
    _, best = jax.lax.top_k(jax.lax.top_k(groups, 2)[0].sum(axis=2), router.kept_groups)
    is_kept = jax.nn.one_hot(best, router.groups, dtype=bool).any(axis=1)
    return jnp.where(is_kept[..., None], groups, -jnp.inf).reshape(merits.shape)


def _weights(slab: Array, slot: Array, offset: Array, packing: Packing) -> Array:
    return dequantize(jax.lax.dynamic_slice(slab, (slot, offset), (1, packing.nbytes))[0], packing)


def _product(x: Array, weights: Array) -> Array:
    return jnp.einsum("ti,oi->to", x, weights, precision=EXACT)
