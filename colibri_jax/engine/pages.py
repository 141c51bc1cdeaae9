"""Copy pages and recurrent state out of the cache and into it, for prefix reuse."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import DTypeLike, NDArray

from colibri_jax.engine.cache import CachedSequence, StateCache
from colibri_jax.engine.jit.functions import Functions
from colibri_jax.engine.turn import Turn
from colibri_jax.kernels.operands import PAGE_TOKENS
from colibri_jax.models.state import Shape

Parts = Iterable[NDArray[Any]]  # What each array holds of one page or row. They are read as they are asked for.


class Page(NamedTuple):
    parts: Parts  # Layer by layer: of its arrays without a window, and then of those with one.
    is_whole: bool  # Otherwise it lacks the parts of the arrays with a window.


class _Group(NamedTuple):
    """Arrays of one layer whose rows are numbered alike, so that one call copies a row of each."""

    layer: int
    indices: list[int]
    shapes: list[Shape]  # Of a row.
    is_windowed: bool = False


class Pages:
    def __init__(self, cache: StateCache, functions: Functions, turn: Turn) -> None:
        self._cache, self._functions, self._turn = cache, functions, turn
        self._paged: list[_Group] = []
        self._recurrent: list[_Group] = []
        for layer, state in enumerate(cache.states):
            for is_windowed in False, True:
                if indices := [index for index, kind in enumerate(state.paged) if kind.is_windowed == is_windowed]:
                    shapes = [state.paged[index].shape_in(cache.dtype) for index in indices]
                    self._paged.append(_Group(layer, indices, shapes, is_windowed))
            if state.recurrent:
                indices = [len(state.paged) + index for index in range(len(state.recurrent))]
                self._recurrent.append(_Group(layer, indices, list(state.recurrent)))

    def is_whole(self, sequence: CachedSequence, index: int) -> bool:
        return not self._cache.window or index in sequence.window_pages

    def read(self, sequence: CachedSequence, index: int) -> Page:
        return Page(self._read(self._rows_of_page(sequence, index)), self.is_whole(sequence, index))

    def decode(self, data: memoryview, is_whole: bool) -> Page:
        """From a page's bytes, as they lie on disk."""
        groups = [group for group in self._paged if is_whole or not group.is_windowed]
        return Page(_split(data, self._cache.dtype, groups), is_whole)

    def fill(self, sequence: CachedSequence, index: int, tokens: Sequence[int], page: Page) -> None:
        """Make this its last page, which holds `tokens`. It claims no token whose values are not there yet."""
        self._cache.truncate(sequence, index * PAGE_TOKENS)
        self._cache.reserve(sequence, index * PAGE_TOKENS + len(tokens), page.is_whole)
        self._write(self._rows_of_page(sequence, index), page.parts)
        sequence.tokens += tokens
        self._cache.trim_windows(sequence)

    def read_state(self, sequence: CachedSequence, length: int) -> Parts:
        """The recurrent state that it had at one of its resumable lengths."""
        row = self._cache.recurrent_rows(sequence)[length]
        return self._read([(group, row) for group in self._recurrent])

    def fill_state(self, sequence: CachedSequence, data: memoryview) -> None:
        """Give a sequence whose pages are filled the recurrent state after its tokens, from its bytes on disk."""
        self._write([(group, sequence.row) for group in self._recurrent], _split(data, np.float32, self._recurrent))
        sequence.has_recurrent_state = True

    def _rows_of_page(self, sequence: CachedSequence, index: int) -> list[tuple[_Group, int]]:
        return [
            (group, sequence.window_pages[index] if group.is_windowed else sequence.pages[index])
            for group in self._paged
            if self.is_whole(sequence, index) or not group.is_windowed
        ]

    def _read(self, rows: Sequence[tuple[_Group, int]]) -> Iterator[NDArray[Any]]:
        for group, row in rows:
            with self._turn.take():
                arrays = tuple(self._cache.arrays[group.layer][index] for index in group.indices)
                parts = jax.block_until_ready(self._functions.read_page(arrays, np.int32(row)))
            yield from map(np.asarray, parts)

    def _write(self, rows: Sequence[tuple[_Group, int]], parts: Parts) -> None:
        remaining = iter(parts)
        try:
            for group, row in rows:
                own_parts = tuple(islice(remaining, len(group.indices)))  # Outside the turn, which `_read` takes.
                with self._turn.take():
                    arrays = dict(enumerate(self._cache.arrays[group.layer]))
                    donated = tuple(arrays[index] for index in group.indices)
                    written = jax.block_until_ready(self._functions.write_page(donated, np.int32(row), own_parts))
                    arrays.update(zip(group.indices, written, strict=True))
                    self._cache.arrays[group.layer] = tuple(arrays.values())
        except BaseException:
            self._cache.recover({})
            raise


def _split(data: memoryview, dtype: DTypeLike, groups: Sequence[_Group]) -> Iterator[NDArray[Any]]:
    values: NDArray[Any] = np.frombuffer(data, dtype)
    for shape in (shape for group in groups for shape in group.shapes):
        part, values = np.split(values, [math.prod(shape)])
        yield part.reshape(shape)
