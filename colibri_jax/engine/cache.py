"""The state of every sequence: paged KV, and whatever else the layers declare."""

import heapq
import math
import mmap
from collections import Counter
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
from colibri_jax.machine.memory import discard_memory
from colibri_jax.models.family import StateArrays
from colibri_jax.models.state import SNAPSHOTS, State

Zeros = Callable[[tuple[int, ...], type], Array]

# So many free pages keep their memory, so that drafts that are rolled back across a page's edge cost no system call.
SPARE_PAGES = 1


class Snapshot(IntEnum):
    """Recurrent state cannot forget tokens, so a sequence keeps these copies of it to go back to."""

    ROUND = 0  # After the user's last question, from where the template will write an agent's steps anew.
    FORK = 1  # Where its prompt parted from another sequence's, or where its system prompt ends.
    PROMPT = 2  # Near the end of its prompt.
    DRAFT = 3  # Before its latest draft tokens.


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
    `draw` is told of memory before it is touched. With `lazy`, that is page by page, as tokens arrive, and the
    memory of pages that are forgotten goes back to the system, after which `repay` is told.

    A page is *committed* while it may cost memory. It then belongs to one sequence, or is *spare*.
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
        repay: Callable[[int], None],
        lazy: bool,
        lock: AbstractContextManager[Any],
    ) -> None:
        self.states, self.context, self.dtype = states, context, dtype
        self.is_recurrent = any(state.recurrent for state in states)
        self.page_table: NDArray[np.int32] = np.zeros((sequences, _pages_for(context)), np.int32)
        self.page_bytes = sum(state.page_bytes(dtype) for state in states)
        self.committed_bytes = 0
        self._zeros, self._copy_row, self._lock = zeros, copy_row, lock
        self._draw, self._repay, self._is_lazy = draw, repay, lazy
        self._recurrent_bytes = sequences * sum(state.sequence_bytes for state in states)
        self._arrays_by_part_bytes = Counter(
            math.prod(paged.shape_in(dtype)) * np.dtype(dtype).itemsize for state in states for paged in state.paged
        )
        self._spare_pages = [] if lazy else list(range(self.page_table.size))  # A heap, to keep the pages together.
        self._sequences: dict[int, CachedSequence] = {}
        self._set_committed(np.full(self.page_table.size, not lazy))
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
            sequence.pages.append(heapq.heappop(self._spare_pages) if self._spare_pages else self._commit_page())
            self.page_table[sequence.row, len(sequence.pages) - 1] = sequence.pages[-1]

    def tables(self) -> tuple[NDArray[np.int32], NDArray[np.int32] | None]:
        """`Batch.pages` and `Batch.window_pages`, as they are now."""
        return self.page_table.copy(), None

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
        length = self._rollback(sequence, length)
        self._return_spare_pages()
        return length

    def truncate(self, sequence: CachedSequence, length: int) -> None:
        """Forget the tokens after `length` in the paged state alone."""
        self._truncate(sequence, length)
        self._return_spare_pages()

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
                self._rollback(sequence, length)  # The step may still be running, so the next rollback returns pages.

    def wait_for_compute(self) -> None:
        """Until no call that was dispatched is running. One that was interrupted may still be reading the slabs."""
        with self._lock:
            jax.block_until_ready([array for arrays in self.arrays for array in arrays if not array.is_deleted()])

    def release(self) -> None:
        with self._lock:
            self.arrays.clear()

    def _rollback(self, sequence: CachedSequence, length: int) -> int:
        length = self.resumable_length(sequence, length)
        if self.is_recurrent and 0 < length < len(sequence.tokens):
            self.copy_recurrent(sequence, length, sequence)
        self._truncate(sequence, length)
        return length

    def _truncate(self, sequence: CachedSequence, length: int) -> None:
        del sequence.tokens[length:]
        sequence.snapshots = {name: taken_at for name, taken_at in sequence.snapshots.items() if taken_at <= length}
        while len(sequence.pages) > _pages_for(length):
            heapq.heappush(self._spare_pages, sequence.pages.pop())

    def _commit_page(self) -> int:
        """The lowest that is not committed."""
        is_committed, page = self._is_committed.copy(), int(self._is_committed.argmin())
        is_committed[page] = True
        self._set_committed(is_committed)
        return page

    def _return_spare_pages(self) -> None:
        """Give back the memory of all but the lowest few. If the system refuses, they stay spare and paid for."""
        if not self._is_lazy or len(self._spare_pages) <= SPARE_PAGES:
            return
        spare, is_committed = sorted(self._spare_pages), self._is_committed.copy()
        is_committed[spare[SPARE_PAGES:]] = False
        # Whole gaps, since a page that was returned earlier may share a page of the system with one of these.
        gaps = [gap for gap in _gaps(is_committed) if self._is_committed[gap.start : gap.stop].any()]
        with self._lock:
            if self.arrays and self._discard(gaps):
                self._spare_pages = spare[:SPARE_PAGES]
                self._set_committed(is_committed)

    def _discard(self, gaps: Sequence[range]) -> bool:
        self.wait_for_compute()  # A call in flight may write to these pages, and would commit them again.
        for state, arrays in zip(self.states, self.arrays, strict=True):
            for array in arrays[: len(state.paged)]:
                if array.is_deleted():
                    continue
                address, part_bytes = array.unsafe_buffer_pointer(), array.nbytes // len(array)
                if not all(discard_memory(address + gap.start * part_bytes, len(gap) * part_bytes) for gap in gaps):
                    return False
        return True

    def _set_committed(self, is_committed: NDArray[np.bool_]) -> None:
        """Draw or repay the difference. If there is no room for it, nothing changes."""
        nbytes = self._recurrent_bytes + int(is_committed.sum()) * self.page_bytes + self._edge_bytes(is_committed)
        added_bytes = nbytes - self.committed_bytes
        if added_bytes > 0:
            self._draw(added_bytes)
        self._is_committed, self.committed_bytes = is_committed, nbytes
        if added_bytes < 0:
            self._repay(-added_bytes)

    def _edge_bytes(self, is_committed: NDArray[np.bool_]) -> int:
        """The most that gaps below a committed page still cost: in each array, a page of the system at either end."""
        return sum(
            arrays * min(len(gap) * part_bytes, 2 * mmap.PAGESIZE)
            for gap in _gaps(is_committed)
            if gap.stop < len(is_committed)
            for part_bytes, arrays in self._arrays_by_part_bytes.items()
        )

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


def _gaps(is_committed: NDArray[np.bool_]) -> list[range]:
    """The runs of pages that are not committed."""
    edges = np.flatnonzero(np.diff(is_committed, prepend=True, append=True))
    return [range(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
