"""The state of every sequence: paged KV, and whatever else the layers declare."""

import heapq
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from colibri_jax.errors import PromptError
from colibri_jax.kernels.operands import PAGE_TOKENS
from colibri_jax.models.family import StateArrays
from colibri_jax.models.state import SNAPSHOTS, State

Zeros = Callable[[tuple[int, ...], type], Array]


class Snapshot(IntEnum):
    """Recurrent state cannot forget tokens, so a sequence keeps these copies of it to go back to."""

    FORK = 0  # Where its prompt parted from another sequence's.
    PROMPT = 1  # Near the end of its prompt.
    DRAFT = 2  # Before its latest draft tokens.


assert len(Snapshot) == SNAPSHOTS


@dataclass(eq=False)
class CachedSequence:
    row: int  # In the page table, and in each recurrent array.
    tokens: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    snapshots_due: dict[Snapshot, int] = field(default_factory=dict)  # The length at which each is to be taken.
    snapshots: dict[Snapshot, int] = field(default_factory=dict)  # The length at which each was taken.


class StateCache:
    """`arrays[layer]` is donated to each step, so nothing may keep a reference to it or a view of it.

    Only the thread that holds `lock`, which is the engine's turn, may touch `arrays`: the memory watcher waits on them.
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
        lock: AbstractContextManager[Any],
    ) -> None:
        self.states, self.context, self.dtype = states, context, dtype
        self.is_recurrent = any(state.recurrent for state in states)
        self.page_table: NDArray[np.int32] = np.zeros((sequences, _pages_for(context)), np.int32)
        self.page_bytes = sum(state.page_bytes(dtype) for state in states)
        self.committed_bytes = 0
        self._zeros, self._copy_row, self._draw, self._lock = zeros, copy_row, draw, lock
        self._free_pages = list(range(self.page_table.size))  # A heap, so that touched pages are used again first.
        self._touched_pages = 0 if lazy else self.page_table.size
        self._sequences: dict[int, CachedSequence] = {}
        self._commit(self._touched_pages * self.page_bytes + sequences * sum(state.sequence_bytes for state in states))
        self.arrays = [self._allocate(state) for state in states]

    def open(self) -> CachedSequence:
        row = next((row for row in range(len(self.page_table)) if row not in self._sequences), None)
        if row is None:
            raise PromptError(f"All {len(self.page_table)} sequences are in use. Raise batch_size.")
        self._sequences[row] = CachedSequence(row)
        return self._sequences[row]

    def close(self, sequence: CachedSequence) -> None:
        self.rollback(sequence, 0)
        del self._sequences[sequence.row]

    def extend(self, sequence: CachedSequence, tokens: Sequence[int]) -> None:
        """Make room for `tokens`, which the caller is about to compute."""
        self.reserve(sequence, len(sequence.tokens) + len(tokens))
        sequence.tokens += tokens

    def reserve(self, sequence: CachedSequence, length: int) -> None:
        if length > self.context:
            raise PromptError(f"The sequence would have {length} tokens, but the context is {self.context}.")
        while len(sequence.pages) < _pages_for(length):
            if self._free_pages[0] >= self._touched_pages:
                self._commit(self.page_bytes)
                self._touched_pages += 1
            sequence.pages.append(heapq.heappop(self._free_pages))
            self.page_table[sequence.row, len(sequence.pages) - 1] = sequence.pages[-1]

    def saves(self, sequence: CachedSequence, count: int) -> NDArray[np.int32]:
        """`Batch.saves` for its next `count` tokens. The snapshots that they overwrite are void until `commit`."""
        rows, start = np.full(count, -1, np.int32), len(sequence.tokens)
        for snapshot, length in self._due(sequence, start, start + count).items():
            sequence.snapshots.pop(snapshot, None)
            rows[length - start - 1] = self._row_of(sequence, snapshot)
        return rows

    def commit(self, lengths_before: dict[CachedSequence, int]) -> None:
        """Note the snapshots that a step has taken."""
        if self.is_recurrent:
            for sequence, before in lengths_before.items():
                sequence.snapshots |= self._due(sequence, before, len(sequence.tokens))

    def resumable_length(self, sequence: CachedSequence, length: int) -> int:
        """The most of its first `length` tokens that the sequence can go on from."""
        if not self.is_recurrent or length >= len(sequence.tokens):
            return min(length, len(sequence.tokens))
        return max((taken_at for taken_at in sequence.snapshots.values() if taken_at <= length), default=0)

    def rollback(self, sequence: CachedSequence, length: int) -> int:
        """Forget the tokens after `length`, and more if no snapshot is there. Gives the length that is left."""
        length = self.resumable_length(sequence, length)
        if self.is_recurrent and 0 < length < len(sequence.tokens):
            self.copy_recurrent(sequence, length, sequence)
        self.truncate(sequence, length)
        return length

    def truncate(self, sequence: CachedSequence, length: int) -> None:
        """Forget the tokens after `length` in the paged state alone."""
        del sequence.tokens[length:]
        sequence.snapshots = {name: taken_at for name, taken_at in sequence.snapshots.items() if taken_at <= length}
        while len(sequence.pages) > _pages_for(length):
            heapq.heappush(self._free_pages, sequence.pages.pop())

    def copy_recurrent(self, source: CachedSequence, length: int, target: CachedSequence) -> None:
        """Give `target` the recurrent state that `source` had at one of its resumable lengths."""
        rows = {taken_at: self._row_of(source, snapshot) for snapshot, taken_at in source.snapshots.items()}
        source_row, target_row = np.int32(rows.get(length, source.row)), np.int32(target.row)
        with self._lock:
            try:
                for layer, state in enumerate(self.states):
                    if state.recurrent:
                        paged, recurrent = (
                            self.arrays[layer][: len(state.paged)],
                            self.arrays[layer][len(state.paged) :],
                        )
                        self.arrays[layer] = (*paged, *self._copy_row(recurrent, source_row, target_row))
            except BaseException:
                target.snapshots = {}
                self.recover({target: 0})
                raise

    def recover(self, lengths_before: dict[CachedSequence, int]) -> None:
        """After a step failed part of the way: take its sequences back to where they were, or further if need be."""
        with self._lock:
            lost = [layer for layer, arrays in enumerate(self.arrays) if any(array.is_deleted() for array in arrays)]
            for layer in lost:  # An interrupt came between donating these and receiving them back.
                self.arrays[layer] = self._allocate(self.states[layer])
            lengths = dict.fromkeys(self._sequences.values(), 0) if lost else lengths_before
            for sequence, length in lengths.items():
                self.rollback(sequence, length)

    def wait_for_compute(self) -> None:
        """Until no call that was dispatched is running. One that was interrupted may still be reading the slabs."""
        with self._lock:
            jax.block_until_ready([array for arrays in self.arrays for array in arrays if not array.is_deleted()])

    def release(self) -> None:
        with self._lock:
            self.arrays.clear()

    def _commit(self, nbytes: int) -> None:
        self._draw(nbytes)
        self.committed_bytes += nbytes

    def _due(self, sequence: CachedSequence, start: int, stop: int) -> dict[Snapshot, int]:
        """One token saves to one row, so of two snapshots that are due at one length only the first is taken."""
        by_length = {length: snapshot for snapshot, length in sorted(sequence.snapshots_due.items(), reverse=True)}
        return {snapshot: length for length, snapshot in by_length.items() if start < length <= stop}

    def _row_of(self, sequence: CachedSequence, snapshot: Snapshot) -> int:
        return sequence.row + (1 + snapshot) * len(self.page_table)

    def _allocate(self, state: State) -> StateArrays:
        pages, rows = self.page_table.size, len(self.page_table) * (1 + SNAPSHOTS)
        paged = [self._zeros((pages, *kind.shape_in(self.dtype)), self.dtype) for kind in state.paged]
        recurrent = [self._zeros((rows, *shape), np.float32) for shape in state.recurrent]
        return (*paged, *recurrent)


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
