"""The state of every sequence: paged KV, and whatever else the layers declare."""

from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from colibri_jax.engine.pictures import Illustrations
from colibri_jax.engine.pool import PagePool
from colibri_jax.errors import PromptError
from colibri_jax.kernels.operands import PAGE_TOKENS
from colibri_jax.models.family import StateArrays
from colibri_jax.models.state import SNAPSHOTS, Paged, State
from colibri_jax.models.windows import ROLLBACK_TOKENS, kept_pages, longest_window, pages_for, pool_pages, window_span

Zeros = Callable[[tuple[int, ...], type], Array]


class Snapshot(IntEnum):
    """Points that a sequence can go back to. It keeps a copy of its recurrent state at each, and its window's pages."""

    ROUND = 0  # After the user's last question, from where the template will write an agent's steps anew.
    FORK = 1  # Where its prompt parted from another sequence's, or where its system prompt ends.
    PROMPT = 2  # Near the end of its prompt.
    DRAFT = 3  # Before its latest draft tokens.


assert len(Snapshot) == SNAPSHOTS


@dataclass(eq=False)
class CachedSequence:
    row: int  # In the page table, and in each recurrent array.
    index: int = 0  # Its place in the batch of whoever uses it now, for taps.
    tokens: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    window_pages: dict[int, int] = field(default_factory=dict)  # As `pages`, by index, for the arrays with a window.
    has_recurrent_state: bool = True  # False while its pages are being filled from elsewhere.
    snapshots_due: dict[Snapshot, int] = field(default_factory=dict)  # The length at which each is to be taken.
    snapshots: dict[Snapshot, int] = field(default_factory=dict)  # The length at which each was taken.
    illustrations: Illustrations | None = None  # Set by whoever uses it now.

    @property
    def lasting_snapshots(self) -> set[int]:
        """The lengths of those that a later prompt may go on from."""
        return {length for snapshot, length in self.snapshots.items() if snapshot != Snapshot.DRAFT}


class StateCache:
    """`arrays[layer]` is donated to each step, so nothing may keep a reference to it or a view of it.

    Only the thread that holds `lock`, which is the engine's turn, may touch `arrays`: the memory watcher waits on them.
    `draw` is told of memory before it is touched. With `lazy`, that is page by page, as tokens arrive, and the
    memory of pages that are forgotten goes back to the system, after which `repay` is told.

    The arrays with a window have a small pool of pages to themselves, with room for steps of `chunk_tokens`. After a
    step, each sequence gives up what it has of these beyond `kept_pages`.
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
        chunk_tokens: int,
    ) -> None:
        self.states, self.context, self.dtype = states, context, dtype
        self.is_recurrent = any(state.recurrent for state in states)
        self.window = longest_window(states)
        # Otherwise a sequence can go on from any of its tokens.
        self.needs_snapshots = self.is_recurrent or (self.window > 0 and kept_pages(self.window) < pages_for(context))
        self.page_table: NDArray[np.int32] = np.zeros((sequences, pages_for(context)), np.int32)
        self._window_table = np.zeros_like(self.page_table)  # An entry is stale once its page is given up.
        self.page_bytes = sum(state.page_bytes(dtype) for state in states)
        self._zeros, self._copy_row, self._lock = zeros, copy_row, lock
        self._sequences: dict[int, CachedSequence] = {}
        self._recurrent_bytes = sequences * sum(state.sequence_bytes for state in states)
        if self._recurrent_bytes:
            draw(self._recurrent_bytes)
        kinds = [kind for state in states for kind in state.paged]
        full_parts = [kind.page_bytes(dtype) for kind in kinds if not kind.is_windowed]
        window_parts = [kind.page_bytes(dtype) for kind in kinds if kind.is_windowed]
        window_pool_pages = pool_pages(self.window, context, sequences, chunk_tokens)
        self._full_pool = PagePool(self.page_table.size, full_parts, draw, repay, lazy)
        self._window_pool = PagePool(window_pool_pages, window_parts, draw, repay, lazy)
        self.arrays = [self._allocate(state) for state in states]

    @property
    def committed_bytes(self) -> int:
        return self._recurrent_bytes + self._full_pool.committed_bytes + self._window_pool.committed_bytes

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

    def reserve(self, sequence: CachedSequence, length: int, with_window: bool = True) -> None:
        if length > self.context:
            raise PromptError(f"The sequence would have {length} tokens, but the context is {self.context}.")
        for index in range(len(sequence.pages), pages_for(length)):
            if self.window and with_window and index not in sequence.window_pages:
                self._window_table[sequence.row, index] = sequence.window_pages[index] = self._window_pool.take()
            self.page_table[sequence.row, index] = page = self._full_pool.take()
            sequence.pages.append(page)

    def tables(self) -> tuple[NDArray[np.int32], NDArray[np.int32] | None]:
        """`Batch.pages` and `Batch.window_pages`, as they are now."""
        return self.page_table.copy(), self._window_table.copy() if self.window else None

    def saves(self, sequence: CachedSequence, count: int) -> NDArray[np.int32]:
        """`Batch.saves` for its next `count` tokens. The snapshots that they overwrite are void until `commit`."""
        rows, start = np.full(count, -1, np.int32), len(sequence.tokens)
        for snapshot, length in self._due(sequence, start, start + count).items():
            sequence.snapshots.pop(snapshot, None)
            rows[length - start - 1] = self._row_of(sequence, snapshot)
        return rows

    def commit(self, lengths_before: dict[CachedSequence, int]) -> None:
        """After a step: note the snapshots that it has taken, and let the windows move on."""
        if not self.needs_snapshots:
            return
        for sequence, before in lengths_before.items():
            if self.is_recurrent:
                sequence.snapshots |= self._due(sequence, before, len(sequence.tokens))
            else:  # Any window that is still there will do, whichever step wrote it.
                for snapshot, length in sequence.snapshots_due.items():
                    if 0 < length <= len(sequence.tokens) and self._has_window(length, sequence.window_pages):
                        sequence.snapshots[snapshot] = length
            self.trim_windows(sequence)

    def trim_windows(self, sequence: CachedSequence) -> None:
        """Of the pages that it does not need, the earliest stay longest, since other prompts most often share them."""
        excess = len(sequence.window_pages) - kept_pages(self.window)
        if excess <= 0:
            return
        first_recent = window_span(len(sequence.tokens) - ROLLBACK_TOKENS, self.window).start
        at_snapshots = {index for length in sequence.lasting_snapshots for index in window_span(length, self.window)}
        unneeded = sorted(index for index in sequence.window_pages.keys() - at_snapshots if index < first_recent)
        for index in unneeded[-excess:]:
            self._window_pool.give_back(sequence.window_pages.pop(index))
        self._return_spare_pages()

    def resumable_length(self, sequence: CachedSequence, length: int) -> int:
        """The most of its first `length` tokens that the sequence can go on from."""
        length = min(length, len(sequence.tokens))
        return self.resumable_from(length, sequence.window_pages, self.recurrent_rows(sequence))

    def resumable_from(self, length: int, window_pages: Container[int], state_lengths: Iterable[int]) -> int:
        """Likewise for any `length` tokens, of which these pages have their windows and these lengths their state."""
        if self.is_recurrent:
            candidates = sorted((each for each in state_lengths if each <= length), reverse=True)
        else:  # Within a page, going back only adds to the pages that are needed.
            candidates = [length, *range(length // PAGE_TOKENS * PAGE_TOKENS, 0, -PAGE_TOKENS)]
        return next((each for each in candidates if self._has_window(each, window_pages)), 0)

    def recurrent_rows(self, sequence: CachedSequence) -> dict[int, int]:
        """By length, the row that has the state after so many of its tokens."""
        rows = {taken_at: self._row_of(sequence, snapshot) for snapshot, taken_at in sequence.snapshots.items()}
        return rows | {len(sequence.tokens): sequence.row} if sequence.has_recurrent_state else rows

    def rollback(self, sequence: CachedSequence, length: int) -> int:
        """Forget the tokens after `length`, and more if no snapshot is there. Gives the length that is left."""
        length = self._rollback(sequence, length)
        self._return_spare_pages()
        return length

    def truncate(self, sequence: CachedSequence, length: int) -> None:
        """Forget the tokens after `length` in the paged state alone."""
        sequence.has_recurrent_state = False
        self._truncate(sequence, length)
        self._return_spare_pages()

    def copy_recurrent(self, source: CachedSequence, length: int, target: CachedSequence) -> None:
        """Give `target` the recurrent state that `source` had at one of its resumable lengths."""
        source_row, target_row = np.int32(self.recurrent_rows(source)[length]), np.int32(target.row)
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
        target.has_recurrent_state = True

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
        if self.is_recurrent and length and self.recurrent_rows(sequence)[length] != sequence.row:
            self.copy_recurrent(sequence, length, sequence)
        self._truncate(sequence, length)
        sequence.has_recurrent_state = True
        return length

    def _truncate(self, sequence: CachedSequence, length: int) -> None:
        del sequence.tokens[length:]
        sequence.snapshots = {name: taken_at for name, taken_at in sequence.snapshots.items() if taken_at <= length}
        while len(sequence.pages) > pages_for(length):
            self._full_pool.give_back(sequence.pages.pop())
        for index in [index for index in sequence.window_pages if index >= pages_for(length)]:
            self._window_pool.give_back(sequence.window_pages.pop(index))

    def _has_window(self, length: int, window_pages: Container[int]) -> bool:
        return all(index in window_pages for index in window_span(length, self.window))

    def _return_spare_pages(self) -> None:
        for pool in self._full_pool, self._window_pool:
            if pool.has_memory_to_return:
                with self._lock:
                    if self.arrays:
                        self.wait_for_compute()
                        pool.return_memory(self._arrays_of(pool))

    def _arrays_of(self, pool: PagePool) -> list[Array]:
        return [
            array
            for state, arrays in zip(self.states, self.arrays, strict=True)
            for kind, array in zip(state.paged, arrays, strict=False)
            if self._pool_of(kind) is pool
        ]

    def _pool_of(self, kind: Paged) -> PagePool:
        return self._window_pool if kind.is_windowed else self._full_pool

    def _due(self, sequence: CachedSequence, start: int, stop: int) -> dict[Snapshot, int]:
        """One token saves to one row, so of two snapshots that are due at one length only the first is taken."""
        by_length = {length: snapshot for snapshot, length in sorted(sequence.snapshots_due.items(), reverse=True)}
        return {snapshot: length for length, snapshot in by_length.items() if start < length <= stop}

    def _row_of(self, sequence: CachedSequence, snapshot: Snapshot) -> int:
        return sequence.row + (1 + snapshot) * len(self.page_table)

    def _allocate(self, state: State) -> StateArrays:
        rows = len(self.page_table) * (1 + SNAPSHOTS)
        shapes = [(self._pool_of(kind).size, *kind.shape_in(self.dtype)) for kind in state.paged]
        paged = [self._zeros(shape, self.dtype) for shape in shapes]
        recurrent = [self._zeros((rows, *shape), np.float32) for shape in state.recurrent]
        return (*paged, *recurrent)
