"""Convolutional layers over a stream of rows, each `[width, channels]`.

A layer holds three rows at a time, so a picture of any height takes the same memory. No row is computed twice and no
seams are blended, so the result is that of the whole picture at once.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from colibri_jax.kernels.formulas import silu
from colibri_jax.kernels.operands import Matrix
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.family import Params
from colibri_jax.models.stacks.stack import Runner

Rows = Iterator[Any]

NORM_EPSILON = 1e-24  # It only keeps a row of zeros finite.


@jax.tree_util.register_static
@dataclass(frozen=True)
class Resampling:
    """How the shortcut around a level changes its size. The model was made for video, and a picture is one frame."""

    channels: int  # That come out.
    frames: int  # That become one, or that one becomes.
    side: int  # Likewise for rows and for columns.


class Layers:
    """Those whose weights are among `params`. Each takes rows, and computes its own as they are asked for."""

    def __init__(self, run: Runner, params: Params) -> None:
        self._run, self._params = run, params

    def pointwise(self, name: str, rows: Rows) -> Rows:
        return (self._run.call(_pointwise, *self._kernel(name), row) for row in rows)

    def activated(self, name: str, rows: Rows) -> Rows:
        return (self._run.call(_activated, self._params[name], row) for row in rows)

    def convolved(self, name: str, rows: Rows, added: Rows | None = None) -> Rows:
        """By 3 x 3, with zeros around the picture. A row of `added` is asked for after the convolution's input."""
        for window in self._windows(rows):
            yield self._run.call(_convolved, *self._kernel(name), window, next(added) if added else None)

    def residual(self, name: str, rows: Rows) -> Rows:
        rows, skipped = forked(rows)
        if f"{name}_shortcut" in self._params:
            skipped = self.pointwise(f"{name}_shortcut", skipped)
        hidden = self.convolved(f"{name}_conv1", self.activated(f"{name}_norm1", rows))
        return self.convolved(f"{name}_conv2", self.activated(f"{name}_norm2", hidden), skipped)

    def doubled(self, name: str, rows: Rows, skipped: Rows, how: Resampling) -> Rows:
        wide = (copy for row in rows for copy in [self._run.call(_widened, row)] * 2)
        return self.convolved(name, wide, (each for row in skipped for each in self._run.call(_spread, row, how)))

    def halved(self, name: str, rows: Rows, skipped: Rows, how: Resampling) -> Rows:
        for index, window in enumerate(self._windows(rows)):
            if index % 2:
                yield self._run.call(_halved, *self._kernel(name), window, (next(skipped), next(skipped)), how)

    def with_mean(self, rows: Rows, skipped: Rows, how: Resampling) -> Rows:
        """The shortcut of a level that keeps its size."""
        return (self._run.call(_with_mean, row, (next(skipped),), how) for row in rows)

    def _kernel(self, name: str) -> tuple[Matrix, Array]:
        return self._params[name], self._params[f"{name}_bias"]

    def _windows(self, rows: Rows) -> Iterator[tuple[Any, Any, Any]]:
        middle = next(rows)
        above = blank = self._run.zeros(*middle.shape)
        for below in rows:
            yield above, middle, below
            above, middle = middle, below
        yield above, middle, blank


def forked(rows: Iterable[Any]) -> tuple[Rows, Rows]:
    """The second must stay behind the first. `itertools.tee` would free its rows only 57 at a time."""
    waiting: deque[Any] = deque()

    def first() -> Rows:
        for row in rows:
            waiting.append(row)
            yield row

    def second() -> Rows:
        while True:
            yield waiting.popleft()

    return first(), second()


def _pointwise(ops: Ops, config: object, kernel: Matrix, bias: Array, row: Array) -> Array:
    return ops.linear(row, [kernel], np.int32(len(row)), biases=[bias])[0]  # type: ignore[arg-type]


def _activated(ops: Ops, config: object, norm: Array, row: Array) -> Array:
    return ops.map(silu, ops.rms_norm(row, norm, NORM_EPSILON))


def _convolved(
    ops: Ops, config: object, kernel: Matrix, bias: Array, window: tuple[Array, ...], added: Array | None
) -> Array:
    result = _pointwise(ops, config, kernel, bias, _neighbourhoods(window, first=0, stride=1))
    return result if added is None else ops.add_scaled(result, added, 1.0)


def _halved(
    ops: Ops,
    config: object,
    kernel: Matrix,
    bias: Array,
    window: tuple[Array, ...],
    skipped: tuple[Array, ...],
    how: Resampling,
) -> Array:
    result = _pointwise(ops, config, kernel, bias, _neighbourhoods(window, first=1, stride=2))
    return _with_mean(ops, config, result, skipped, how)


def _neighbourhoods(window: tuple[Array, ...], first: int, stride: int) -> Array:
    """The nine values of each channel around every `stride`th column from `first`, in a kernel's order."""
    width = len(window[0])
    framed = [jnp.pad(row, ((1, 1), (0, 0))) for row in window]
    shifted = [row[first + shift : width + shift : stride] for row in framed for shift in range(3)]
    return jnp.stack(shifted, axis=2).reshape(width // stride, -1)


def _widened(ops: Ops, config: object, row: Array) -> Array:
    return row.repeat(2, axis=0)


def _spread(ops: Ops, config: object, row: Array, how: Resampling) -> tuple[Array, ...]:
    """Channels are repeated, and dealt out over frames, rows and columns. Of the frames, a picture keeps the last."""
    shape = how.channels, how.frames, how.side, how.side
    sources = np.arange(np.prod(shape)).reshape(shape)[:, -1] * row.shape[1] // np.prod(shape)
    return tuple(row[:, sources[:, index].T].reshape(-1, how.channels) for index in range(how.side))


def _with_mean(ops: Ops, config: object, row: Array, skipped: tuple[Array, ...], how: Resampling) -> Array:
    """The reverse of `_spread`, by means. The frame before a picture is zeros."""
    squares = jnp.stack(skipped).reshape(how.side, len(row), how.side, -1).transpose(1, 3, 0, 2)
    frames = jnp.pad(squares[:, :, None], ((0, 0), (0, 0), (how.frames - 1, 0), (0, 0), (0, 0)))
    groups = frames.reshape(len(row), how.channels, -1)
    return ops.add_scaled(row, ops.sum(lambda value: value, groups, axis=2), 1 / groups.shape[2])
