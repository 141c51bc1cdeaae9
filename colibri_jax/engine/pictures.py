"""What pictures among a sequence's tokens change in a step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibri_jax.models.rope import LaggingRope, rotation
from colibri_jax.models.stacks.stack import Floats
from colibri_jax.models.stacks.towers.tower import TowerConfig, pair_positions
from colibri_jax.pictures.tokens import FIRST_ID, Placed, overlapping

Positions = NDArray[np.int32]


@dataclass(frozen=True)
class Illustrations:
    """The pictures of one prompt, whether or not its sequence has come to them yet."""

    pictures: Sequence[Placed]
    tower: TowerConfig
    stand_in: int  # The token whose rows of the embedding and of tables a picture's tokens take.

    def as_text(self, tokens: NDArray[Any]) -> NDArray[Any]:
        return np.where(tokens >= FIRST_ID, self.stand_in, tokens)

    def rotation(self, rope: LaggingRope, positions: Positions, context: int) -> Floats:
        if not self.tower.sections:
            return rope.rotation(positions, context)
        pairs, lagging = len(rope.rope.frequencies), positions - np.int32(rope.lag)
        return rotation(rope.rope, pair_positions(self.tower, pairs, lagging, self.pictures), context)

    def within(self, positions: Positions) -> Placed | None:
        """The picture that some of these tokens are of. They follow one another, and a step has one at most."""
        return next(overlapping(self.pictures, positions[0], positions[-1] + 1), None)


class Overlay(NamedTuple):
    """A picture's vectors, laid over some rows of a step."""

    vectors: Floats  # `[planes, rows, width]`
    rows: NDArray[np.intp]  # A separator within the picture keeps its own embedding.
    step_rows: int

    @classmethod
    def of(cls, seen: Floats, placed: Placed, positions: Positions, first_row: int, step_rows: int) -> "Overlay":
        """`positions` are those of the step's rows from `first_row` on, and `seen` is for the whole picture."""
        offsets = placed.vector_positions - int(positions[0])
        start, stop = np.searchsorted(offsets, [0, len(positions)])
        return cls(seen[:, start:stop], first_row + offsets[start:stop], step_rows)

    @property
    def is_picture(self) -> NDArray[np.bool_]:
        found = np.zeros(self.step_rows, np.bool_)
        found[self.rows] = True
        return found

    def plane(self, index: int) -> Floats:
        """With zeros in the other rows."""
        found = np.zeros((self.step_rows, self.vectors.shape[2]), np.float32)
        found[self.rows] = self.vectors[index]
        return found
