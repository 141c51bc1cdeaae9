"""Small pieces of arithmetic that several families build from `Ops.map` and `Ops.sum`."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from colibri_jax.kernels.formulas import Formula, clip, exp, minimum, silu, softcap, sqrt, times_sigmoid
from colibri_jax.kernels.operands import Activations, Batch, Router, Routing
from colibri_jax.kernels.ops import Ops


def softmax(ops: Ops, logits: Array, axis: int) -> Array:
    peaks = logits.max(axis, keepdims=True)  # A maximum has no rounding, so XLA may find it.
    totals = jnp.expand_dims(ops.sum(lambda logit, peak: exp(logit - peak), logits, peaks, axis=axis), axis)
    return ops.map(lambda logit, peak, total: exp(logit - peak) / total, logits, peaks, totals)


def unit_length(ops: Ops, x: Activations, head_width: int, scale: float = 1.0, epsilon: float = 1e-6) -> Activations:
    """Each head over its length, times `scale`."""
    heads = x.reshape(len(x), -1, head_width)
    squares = ops.sum(lambda value: value * value, heads, axis=-1)[..., None]
    return ops.map(lambda value, square: value * (scale / sqrt(square + epsilon)), heads, squares).reshape(x.shape)


def weighted_sum(ops: Ops, vectors: Float[Array, "tokens n width"], weights: Float[Array, "tokens n"]) -> Activations:
    return ops.sum(lambda vector, weight: vector * weight, vectors, weights[..., None], axis=1)


def best_experts(ops: Ops, merits: Activations, top_k: int, batch: Batch) -> Int[Array, "tokens top_k"]:
    """For a router whose weights `Ops.route` cannot give. Users' masks and `prefer_cached` apply."""
    return ops.route(merits, top_k, batch.real_tokens).experts


def weighted_picks(ops: Ops, scores: Activations, picks: Int[Array, "tokens top_k"], router: Router) -> Routing:
    """The picks, weighted by their positive scores. Padding has pick -1."""
    picked = jnp.where(picks >= 0, jnp.take_along_axis(scores, jnp.maximum(picks, 0), axis=1), 0)
    if not router.normalizes:
        return Routing(picks, ops.map(lambda score: score * router.scale, picked))
    totals = ops.sum(lambda score: score, picked, axis=1)[:, None]
    return Routing(picks, ops.map(lambda score, total: score / (total + 1e-20) * router.scale, picked, totals))


def clamped_swiglu(limit: float) -> Formula:
    return Formula.of(lambda gate, up: silu(minimum(limit, gate)) * clip(up, -limit, limit))


def situ(gate_cap: float, up_cap: float) -> Formula:
    """SwiGLU with a soft cap on both factors."""
    return Formula.of(lambda gate, up: times_sigmoid(softcap(gate, gate_cap), gate) * softcap(up, up_cap))
