"""Parts of a tower's first layer, which makes a row of each patch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array
from numpy.typing import NDArray

from colibri_jax.kernels.operands import Activations, Matrix
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.family import Params
from colibri_jax.models.stacks.chunks import Chunk, cut, padded, rows_of
from colibri_jax.models.stacks.stack import Floats, Runner
from colibri_jax.models.stacks.towers.tower import CHANNELS, Patches, TowerConfig, channels_first

FRAMES = 2  # Some patch embeddings take so many frames of a video. A picture fills both.
Taps = tuple[NDArray[np.int32], Floats]  # For each patch, some entries of a table and their shares.


class Filter(NamedTuple):
    reach: int  # In entries, to either side.
    share: Callable[[Floats], Floats]  # Of an entry at this distance.


def _cubic(distance: Floats) -> Floats:
    """Keys' cubic convolution with a = -3/4, as PyTorch has it."""
    inner = (distance - 1) * (1.25 * distance**2 - distance - 1)
    outer = -0.75 * (distance - 1) * (distance - 2) ** 2
    return np.where(distance <= 1, inner, outer)


LINEAR, CUBIC = Filter(1, lambda distance: 1 - distance), Filter(2, _cubic)


def table_taps(patches: Patches, side: int, kind: Filter) -> Taps:
    """In a square table whose edges lie on the picture's."""

    def along(places: NDArray[np.int32]) -> Taps:
        centres = ((places + 0.5) * side / (places.max() + 1) - 0.5)[:, None]
        entries = np.floor(centres) + np.arange(1 - kind.reach, 1 + kind.reach)
        return entries.clip(0, side - 1).astype(np.int32), kind.share(np.abs(centres - entries).astype(np.float32))

    return crossed(along(patches.rows), along(patches.columns), side)


def crossed(by_row: Taps, by_column: Taps, side: int) -> Taps:
    """The taps in a square table, from those along each of its axes."""
    (rows, row_shares), (columns, column_shares) = by_row, by_column
    entries, shares = rows[:, :, None] * side + columns[:, None], row_shares[:, :, None] * column_shares[:, None]
    return entries.reshape(len(rows), -1), shares.reshape(len(rows), -1)


def with_table(ops: Ops, x: Activations, table: Matrix, entries: Array, shares: Array) -> Activations:
    for tap in range(entries.shape[1]):
        learned = rows_of(ops, table, entries[:, tap])
        x = ops.map(lambda x, row, share: x + row * share, x, learned, shares[:, tap, None])
    return x


def in_each_frame(x: Activations) -> Activations:
    """From `[patches, channels * pixels]` to `[patches, channels * frames * pixels]`."""
    return x.reshape(len(x), CHANNELS, 1, -1).repeat(FRAMES, axis=2).reshape(len(x), -1)


def embedded(
    run: Runner, config: TowerConfig, embed: Callable[..., Array], patches: Patches, rotation: Floats | None, *more: Any
) -> list[Chunk]:
    """Layer 0. `embed` gets flat patches with their channels first, and their rows of each array in `more`."""

    def compute(params: Params) -> list[Chunk]:
        chunks = []
        for _, batch, own in cut(len(patches.rows), rotation):
            x = padded(channels_first(patches.normalized(config, own)))
            chunks.append(Chunk(run.call(embed, params, x, batch, *(padded(each[own]) for each in more)), batch, own))
        return chunks

    return run.layer(0, compute)
