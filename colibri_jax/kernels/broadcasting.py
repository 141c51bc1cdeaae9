"""How a kernel walks a formula's operands, which broadcast against each other as NumPy's do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jax import Array
from numpy.typing import NDArray

from colibri_jax.kernels.formulas import MOST_OPERANDS, Formula

MOST_AXES = 4  # Of a result, once those that lie end to end in every operand are one. As in cpu/formula.h.


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # For each operand, in values.


@dataclass(frozen=True)
class Broadcast:
    shape: tuple[int, ...]  # Of the result.
    axes: tuple[Axis, ...]  # The result's, outermost first.
    summed: Axis | None
    sums_last_axis: bool  # Its terms then go into 16 partial sums in turn. Those of any other are added in order.

    def words(self) -> NDArray[np.int64]:
        """The struct `Broadcast` of cpu/formula.h."""
        axes = *[Axis(1, ())] * (MOST_AXES - len(self.axes)), *self.axes, self.summed or Axis(0, ())
        rows = [[size, *strides, *[0] * (MOST_OPERANDS - len(strides))] for size, strides in axes]
        return np.append(np.array(rows, np.int64), self.sums_last_axis)


def broadcast(formula: Formula, operands: Sequence[Array], summed_axis: int | None) -> Broadcast:
    if len(operands) != formula.operand_count or any(operand.dtype != np.float32 for operand in operands):
        found = ", ".join(str(operand.dtype) for operand in operands)
        raise TypeError(f"This formula takes {formula.operand_count} arrays of float32, and got {found}.")
    shapes = [operand.shape for operand in operands]
    whole = np.broadcast_shapes(*shapes)
    padded = [(1,) * (len(whole) - len(shape)) + shape for shape in shapes]
    axes = [
        Axis(size, tuple(math.prod(shape[index + 1 :]) if shape[index] > 1 else 0 for shape in padded))
        for index, size in enumerate(whole)
    ]
    summed = None if summed_axis is None else axes.pop(summed_axis)
    merged: list[Axis] = []
    for axis in axes:
        if merged and merged[-1].strides == tuple(stride * axis.size for stride in axis.strides):
            merged[-1] = Axis(merged[-1].size * axis.size, axis.strides)
        elif axis.size != 1:
            merged.append(axis)
    if len(merged) > MOST_AXES:
        raise ValueError(f"Operands of the shapes {shapes} broadcast along more than {MOST_AXES} axes.")
    return Broadcast(tuple(axis.size for axis in axes), tuple(merged), summed, summed_axis in (-1, len(whole) - 1))
