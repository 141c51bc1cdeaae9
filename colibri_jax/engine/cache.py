"""The state of every sequence: paged KV, and whatever else the layers declare."""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax import Array
from numpy.typing import NDArray

from colibri_jax.errors import PromptError
from colibri_jax.kernels.operands import PAGE_TOKENS
from colibri_jax.models.family import StateArrays
from colibri_jax.models.state import SNAPSHOTS, State

Zeros = Callable[[tuple[int, ...], type], Array]


# A sequence's snapshots: where its prompt left another's, near its prompt's end, and before its latest guesses.
FORK, PROMPT, GUESS = range(SNAPSHOTS)


@dataclass(eq=False)
class CachedSequence:
    """One sequence in the cache. Recurrent state cannot forget, so it goes back only to a snapshot."""

    row: int
    tokens: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    marks: dict[int, int] = field(default_factory=dict)  # For each snapshot, a length at which it is to be taken.
    saved: dict[int, int] = field(default_factory=dict)  # And the one at which it was.


class StateCache:
    """`arrays[layer]` is donated to each step, so nothing may keep a reference to it or a view of it.

    `draw` is told of memory before it is touched. With `lazy`, that is page by page, as tokens arrive.
    """

    def __init__(
        self,
        states: Sequence[State],
        sequences: int,
        context: int,
        dtype: type,
        zeros: Zeros,
        copy_row: Callable[[StateArrays, Any, Any], StateArrays],
        draw: Callable[[int], None],
        lazy: bool,
    ) -> None:
        self.states, self.context = states, context
        self.is_recurrent = any(state.recurrent for state in states)
        self.page_table: NDArray[np.int32] = np.zeros((sequences, _pages_for(context)), np.int32)
        self._dtype, self._zeros, self._copy_row, self._draw = dtype, zeros, copy_row, draw
        self.page_bytes = sum(state.page_bytes(dtype) for state in states)
        self._free_pages = list(range(self.page_table.size))  # A heap, so that touched pages are used again first.
        self._touched_pages = 0 if lazy else self.page_table.size
        self._held: dict[int, CachedSequence] = {}
        draw(self._touched_pages * self.page_bytes + sequences * sum(state.sequence_bytes for state in states))
        self.arrays = [self._allocate(state) for state in states]

    def open(self) -> CachedSequence:
        row = next((row for row in range(len(self.page_table)) if row not in self._held), None)
        if row is None:
            raise PromptError(f"All {len(self.page_table)} sequences are in use. Raise batch_size.")
        self._held[row] = CachedSequence(row)
        return self._held[row]

    def close(self, held: CachedSequence) -> None:
        self.rollback(held, 0)
        del self._held[held.row]

    def extend(self, held: CachedSequence, tokens: Sequence[int]) -> None:
        """Make room for `tokens`, which the caller is about to compute."""
        self.reserve(held, len(held.tokens) + len(tokens))
        held.tokens += tokens

    def reserve(self, held: CachedSequence, length: int) -> None:
        if length > self.context:
            raise PromptError(f"The sequence would have {length} tokens, but the context is {self.context}.")
        while len(held.pages) < _pages_for(length):
            if self._free_pages[0] >= self._touched_pages:
                self._draw(self.page_bytes)
                self._touched_pages += 1
            held.pages.append(heapq.heappop(self._free_pages))
            self.page_table[held.row, len(held.pages) - 1] = held.pages[-1]

    def parts_of(self, data: memoryview) -> Iterator[NDArray[Any]]:
        """A page's bytes, as what each paged array holds of it."""
        values: NDArray[Any] = np.frombuffer(data, self._dtype)
        for shape in (paged.shape_in(self._dtype) for state in self.states for paged in state.paged):
            part, values = np.split(values, [math.prod(shape)])
            yield part.reshape(shape)

    def saves(self, held: CachedSequence, count: int) -> NDArray[np.int32]:
        """`Batch.saves` for its next tokens. Those snapshots are void until `commit`."""
        rows = np.full(count, -1, np.int32)
        for snapshot, length in self._due(held, len(held.tokens), len(held.tokens) + count).items():
            held.saved.pop(snapshot, None)
            rows[length - len(held.tokens) - 1] = self._row_of(held, snapshot)
        return rows

    def commit(self, lengths: dict[CachedSequence, int]) -> None:
        """After a step that took these sequences on from `lengths`."""
        for held, before in lengths.items() if self.is_recurrent else ():
            held.saved |= self._due(held, before, len(held.tokens))

    def reach(self, held: CachedSequence, length: int) -> int:
        """The most of its first `length` tokens that the sequence can go on from."""
        if not self.is_recurrent or length >= len(held.tokens):
            return min(length, len(held.tokens))
        return max((each for each in held.saved.values() if each <= length), default=0)

    def rollback(self, held: CachedSequence, length: int) -> int:
        """Forget all after that, and give the length that is left."""
        length = self.reach(held, length)
        if self.is_recurrent and 0 < length < len(held.tokens):
            self.copy_recurrent(held, length, held)
        self.truncate(held, length)
        return length

    def truncate(self, held: CachedSequence, length: int) -> None:
        """The same for paged state alone."""
        del held.tokens[length:]
        held.saved = {snapshot: each for snapshot, each in held.saved.items() if each <= length}
        while len(held.pages) > _pages_for(length):
            heapq.heappush(self._free_pages, held.pages.pop())

    def copy_recurrent(self, source: CachedSequence, length: int, target: CachedSequence) -> None:
        """Give `target` the recurrent state that `source` had at a length that it can `reach`."""
        rows = {each: self._row_of(source, snapshot) for snapshot, each in source.saved.items()}
        ends = np.int32(rows.get(length, source.row)), np.int32(target.row)
        try:
            for layer, state in enumerate(self.states):
                if state.recurrent:
                    paged, recurrent = self.arrays[layer][: len(state.paged)], self.arrays[layer][len(state.paged) :]
                    self.arrays[layer] = (*paged, *self._copy_row(recurrent, *ends))
        except BaseException:
            target.saved = {}
            self.recover({target: 0})
            raise

    def recover(self, lengths: dict[CachedSequence, int]) -> None:
        """After a step failed part of the way: take its sequences back to `lengths`, or further if need be."""
        lost = [layer for layer, arrays in enumerate(self.arrays) if any(array.is_deleted() for array in arrays)]
        for layer in lost:  # An interrupt came between donating these and receiving them back.
            self.arrays[layer] = self._allocate(self.states[layer])
        for held in self._held.values() if lost else lengths:
            self.rollback(held, 0 if lost else lengths[held])

    def _due(self, held: CachedSequence, start: int, stop: int) -> dict[int, int]:
        """One token saves to one row, so of two marks at one length the earlier snapshot is taken."""
        by_length = {length: snapshot for snapshot, length in sorted(held.marks.items(), reverse=True)}
        return {snapshot: length for length, snapshot in by_length.items() if start < length <= stop}

    def _row_of(self, held: CachedSequence, snapshot: int) -> int:
        return held.row + (1 + snapshot) * len(self.page_table)

    def _allocate(self, state: State) -> StateArrays:
        paged = (self._zeros((self.page_table.size, *each.shape_in(self._dtype)), self._dtype) for each in state.paged)
        rows = len(self.page_table) * (1 + SNAPSHOTS)
        return (*paged, *(self._zeros((rows, *shape), np.float32) for shape in state.recurrent))


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
