"""Search for the K-quant groups that come closest to given weights. `k_quants.py` describes their bytes.

Each run of weights is rounded on several grids, a line is fitted from the levels to the weights, and the best line
wins. Arrays are `[place in run, run]`, so that a sum over a run adds whole vectors, in one fixed order: a repair
must make the same bytes again.
"""

from collections.abc import Callable
from itertools import product

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

# By how many levels a run's extremes overshoot the ends of the grid.
OVERSHOOTS = (-0.4, 0.0, 0.4)
PEAK_OVERSHOOTS = (-3.0, -2.0, -1.5, -1.0, -0.5, 0.0, 0.4)


def _q4_k(groups: Floats) -> Bytes:
    head, levels = _with_minimums(groups, top=15)
    return np.concatenate([head, _pack(levels, 4, run=32)], axis=1)


def _q5_k(groups: Floats) -> Bytes:
    head, levels = _with_minimums(groups, top=31)
    return np.concatenate([head, _pack(levels >> 4, 1, run=32), _pack(levels & 15, 4, run=32)], axis=1)


def _q6_k(groups: Floats) -> Bytes:
    x = np.ascontiguousarray(groups.reshape(-1, 16).T)
    factor, scales = _in_steps(_fit_scales(x), len(groups), 127)
    signed = _round(x * _ratio(1, (factor * scales).ravel()), -32, 31)
    levels = (signed + 32).astype(np.uint8).T.reshape(groups.shape)
    tail = scales.astype(np.int8).view(np.uint8), factor.view(np.uint8)
    return np.concatenate([_pack(levels & 15, 4, run=64), _pack(levels >> 4, 2, run=32), *tail], axis=1)


def _with_minimums(groups: Floats, top: int) -> tuple[Bytes, Bytes]:
    """The sixteen bytes that start each group, and its levels from 0 to `top`."""
    x = np.ascontiguousarray(groups.reshape(-1, 32).T)
    (scale_factor, scales), (minimum_factor, minimums) = (
        _in_steps(values, len(groups), 63) for values in _fit_lines(x, top)
    )
    levels = _round((x + (minimum_factor * minimums).ravel()) * _ratio(1, (scale_factor * scales).ravel()), 0, top)
    six_bit_values = np.stack([scales, minimums], axis=1).astype(np.uint8)
    first, last = six_bit_values[..., :4], six_bit_values[..., 4:]
    head = (
        scale_factor.view(np.uint8),
        minimum_factor.view(np.uint8),
        (first | last >> 4 << 6).reshape(-1, 8),
        last[:, 0] & 15 | last[:, 1] << 4,
    )
    return np.concatenate(head, axis=1), levels.astype(np.uint8).T.reshape(groups.shape)


def _fit_lines(x: Floats, top: int) -> tuple[Floats, Floats]:
    """For each run, the `scale` and `minimum`, neither negative, that bring `scale * level - minimum` nearest."""
    importance = _importance(x)
    mean = (importance * x).sum(axis=0)
    low = np.minimum(x.min(axis=0), 0)
    unit = (x - low) * _ratio(1, x.max(axis=0) - low)
    levels, terms = np.empty_like(x), np.empty_like(x)
    moments = []
    for below, above in product(OVERSHOOTS, repeat=2):
        np.multiply(unit, top + below + above, out=levels)
        levels -= below
        np.multiply(importance, _round(levels, 0, top), out=terms)
        moments.append((terms.sum(axis=0), np.multiply(terms, levels, out=levels).sum(axis=0), _dot(terms, x)))
    # For each grid and run, the weighted means of level, level squared, and level times weight.
    level, square, cross = np.stack(moments, axis=1)
    # A run of equal levels has no variance but rounding's, and needs no slope.
    variance = square - level * level
    scale = np.where(variance > 1e-3, _ratio(cross - level * mean, variance), 0)
    minimum = scale * level - mean
    scale, minimum = np.where(minimum < 0, _ratio(cross, square), scale), np.maximum(minimum, 0)
    explained = scale * cross - minimum * mean
    return _best(np.maximum(scale, 0), explained), _best(minimum, explained)


def _fit_scales(x: Floats) -> Floats:
    """For each run, the signed `scale` that brings `scale * level` nearest. Its peak gets a negative level."""
    importance = _importance(x)
    low, high = x.min(axis=0), x.max(axis=0)
    unit = x * _ratio(-1, np.where(high > -low, high, low))
    levels, terms = np.empty_like(x), np.empty_like(x)
    moments = []
    for overshoot in PEAK_OVERSHOOTS:
        np.multiply(unit, 32 + overshoot, out=levels)
        np.multiply(importance, _round(levels, -32, 31), out=terms)
        moments.append((np.multiply(terms, levels, out=levels).sum(axis=0), _dot(terms, x)))
    square, cross = np.stack(moments, axis=1)
    scale = _ratio(cross, square)
    return _best(scale, scale * cross)


def _importance(x: Floats) -> Floats:
    """Fractions that sum to one in each run. Large weights count for more, since an even fit would clip them."""
    fractions = np.abs(x)
    fractions += fractions.mean(axis=0)
    fractions *= _ratio(1, fractions.sum(axis=0))
    return fractions


def _in_steps(values: Floats, groups: int, most: int) -> tuple[NDArray[np.float16], Floats]:
    """Each group's values as a float16 factor and whole multiples of it. The factor rounds up, so none is clipped."""
    values = values.reshape(groups, -1)
    exact = np.abs(values).max(axis=1, keepdims=True) / most
    factor = exact.astype(np.float16)
    was_rounded_down = factor < exact
    factor.view(np.uint16)[was_rounded_down] += 1  # The next bit pattern is the next larger float16.
    return factor, _round(_ratio(values, factor.astype(np.float32)), -most, most)


def _pack(values: NDArray[np.integer], bits: int, run: int) -> Bytes:
    """The inverse of `bit_planes`."""
    planes = values.astype(np.uint8, copy=False).reshape(len(values), -1, 8 // bits, run)
    packed = planes[:, :, 0].copy()
    for plane in range(1, 8 // bits):
        packed |= planes[:, :, plane] * np.uint8(1 << plane * bits)
    return packed.reshape(len(values), -1)


def _round(values: Floats, least: int, most: int) -> Floats:
    """In place."""
    return np.rint(values, out=values).clip(np.float32(least), np.float32(most), out=values)


def _dot(scratch: Floats, other: Floats) -> Floats:
    """Overwrites its first argument."""
    return np.multiply(scratch, other, out=scratch).sum(axis=0)


def _ratio(dividend: Floats | int, divisor: Floats) -> Floats:
    """Zero where the divisor is next to nothing."""
    zeros = np.zeros(np.broadcast(dividend, divisor).shape, np.float32)
    return np.divide(dividend, divisor, out=zeros, where=abs(divisor) > 1e-30)


def _best(candidates: Floats, merits: Floats) -> Floats:
    return np.take_along_axis(candidates, merits.argmax(axis=0)[None], axis=0)[0]


QUANTIZERS: dict[str, Callable[[Floats], Bytes]] = {"q4_k": _q4_k, "q5_k": _q5_k, "q6_k": _q6_k}
