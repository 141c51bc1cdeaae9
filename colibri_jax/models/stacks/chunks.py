"""The rows of one picture or text, taken through a layer a chunk at a time."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpy.typing import NDArray

from colibri_jax.kernels.operands import Activations, Batch, Heads, Matrix
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.family import Params
from colibri_jax.models.stacks.stack import CHUNK_ROWS, Floats, Runner
from colibri_jax.notation.sizes import round_up

SHORT_ROWS = 64  # Fewer rows than this are padded to it, and any others to a whole chunk.

KeysAndValues = tuple[Activations, Activations]


class Chunk(NamedTuple):
    x: Any  # Padded.
    batch: Batch  # It has only the count, the rotation and the bounds.
    rows: slice  # Of the whole.


def padded_rows(count: int) -> int:
    return SHORT_ROWS if count <= SHORT_ROWS else round_up(count, CHUNK_ROWS)


def padded(array: NDArray[Any], value: int = 0) -> NDArray[Any]:
    """A chunk's part of any array."""
    lacking = padded_rows(len(array)) - len(array)
    return np.pad(array, [(0, lacking), *[(0, 0)] * (array.ndim - 1)], constant_values=value) if lacking else array


def cut(
    count: int,
    rotation: Floats | None = None,
    ends: NDArray[np.int32] | int | None = None,
    starts: NDArray[np.int32] | int = 0,
) -> Iterator[Chunk]:
    """Chunks that have no `x` yet. A row attends to the keys from its start to its end, and by default to all."""
    bounds = np.zeros((count, 2), np.int32)
    bounds[:, 0] = starts
    bounds[:, 1] = count if ends is None else ends
    for start in range(0, count, CHUNK_ROWS):
        rows = slice(start, min(start + CHUNK_ROWS, count))
        arrays: dict[str, Any] = dict.fromkeys(("sequences", "positions", "pages")) | {
            "real_tokens": np.int32(rows.stop - start),
            "rotation": None if rotation is None else padded(rotation[rows]),
            "bounds": padded(bounds[rows]),
        }
        yield Chunk(None, Batch(**arrays), rows)


def gathered(chunks: Sequence[Chunk]) -> Floats:
    whole = np.empty((chunks[-1].rows.stop, chunks[0].x.shape[1]), np.float32)
    for x, _, rows in chunks:
        whole[rows] = np.asarray(x)[: rows.stop - rows.start]
    return whole


def mapped(run: Runner, function: Callable[..., Array], params: Params, x: Floats, out: Floats) -> Floats:
    """Fill `out` with what a function of single rows makes of `x`."""
    for _, batch, rows in cut(len(x)):
        out[rows] = np.asarray(run.call(function, params, padded(x[rows]), batch))[: rows.stop - rows.start]
    return out


class Attention:
    """Holds one layer's keys and values for all rows. The rows of a prefix may come first."""

    def __init__(self, run: Runner, rows: int, width: int, prefix_rows: int = 0) -> None:
        self._run = run
        self.held = tuple(run.zeros(held_rows(rows, prefix_rows), width) for _ in range(2))

    def put(self, keys_and_values: Sequence[Any], first_row: int) -> None:
        self.held = self._run.call(_put, self.held, tuple(keys_and_values), np.int32(first_row), donates=True)

    def remember(
        self,
        project: Callable[..., KeysAndValues],
        params: Params,
        chunks: Sequence[Chunk],
        *more: Any,
        first_row: int = 0,
    ) -> None:
        for x, batch, rows in chunks:
            self.put(self._run.call(project, params, x, batch, *more), first_row + rows.start)

    def finish(self, function: Callable[..., Array], params: Params, chunks: list[Chunk], *more: Any) -> None:
        """Each chunk's `x` is replaced as it is done, so that no second copy of all is held."""
        for index, (x, batch, rows) in enumerate(chunks):
            chunks[index] = Chunk(self._run.call(function, params, x, batch, self.held, *more), batch, rows)

    def through(
        self, layer: int, project: Callable[..., KeysAndValues], finish: Callable[..., Array], chunks: list[Chunk]
    ) -> None:
        """A whole layer."""
        self._run.layer(layer, partial(self._both_halves, project, finish, chunks))

    def _both_halves(self, project: Any, finish: Any, chunks: list[Chunk], params: Params) -> None:
        self.remember(project, params, chunks)
        self.finish(finish, params, chunks)


def held_rows(rows: int, prefix_rows: int = 0) -> int:
    return padded_rows(prefix_rows + padded_rows(rows))


def attended(
    ops: Ops, queries: Activations, held: KeysAndValues, batch: Batch, head_width: int, scale: float, **options: Any
) -> Activations:
    assert batch.bounds is not None
    return ops.attend_within(queries, *held, batch.bounds, batch.real_tokens, head_width, scale, **options)


def turned(ops: Ops, x: Activations, rotation: Array, head_width: int, interleaved: bool = False) -> Activations:
    """Queries or keys alone."""
    return ops.rotate(x, x[:, :head_width], rotation, interleaved, Heads(head_width, head_width))[0]


def rows_of(ops: Ops, matrix: Matrix, indices: Array) -> Activations:
    found, first = jnp.zeros((len(indices), matrix[0].packing.columns), jnp.float32), 0
    for rows in matrix:
        found = ops.embed(found, rows, indices - first, 1.0)
        first += rows.packing.rows
    return found


def _put(ops: Ops, config: object, held: KeysAndValues, new: KeysAndValues, first_row: Array) -> tuple[Array, ...]:
    pairs = zip(held, new, strict=True)
    return tuple(jax.lax.dynamic_update_slice_in_dim(array, rows, first_row, 0) for array, rows in pairs)
