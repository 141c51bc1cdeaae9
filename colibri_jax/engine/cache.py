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
from colibri_jax.models.state import State

Zeros = Callable[[tuple[int, ...], type], Array]


@dataclass(eq=False)
class Held:
    """One sequence in the cache."""

    row: int
    tokens: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Snapshot:
    """A point that a sequence can go back to. Paged state needs nothing but the length."""

    length: int
    recurrent: tuple[StateArrays, ...] = ()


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
        draw: Callable[[int], None],
        lazy: bool,
    ) -> None:
        self.states, self.context = states, context
        self.is_recurrent = any(state.recurrent for state in states)
        self.page_table: NDArray[np.int32] = np.zeros((sequences, _pages_for(context)), np.int32)
        self._dtype, self._zeros, self._draw = dtype, zeros, draw
        self.page_bytes = sum(state.page_bytes(dtype) for state in states)
        self._free_pages = list(range(self.page_table.size))  # A heap, so that touched pages are used again first.
        self._touched_pages = 0 if lazy else self.page_table.size
        self._held: dict[int, Held] = {}
        draw(self._touched_pages * self.page_bytes + sequences * sum(state.sequence_bytes for state in states))
        self.arrays = [self._allocate(state) for state in states]

    def open(self) -> Held:
        row = next((row for row in range(len(self.page_table)) if row not in self._held), None)
        if row is None:
            raise PromptError(f"All {len(self.page_table)} sequences are in use. Raise batch_size.")
        self._held[row] = Held(row)
        return self._held[row]

    def close(self, held: Held) -> None:
        self.rollback(held, Snapshot(0))
        del self._held[held.row]

    def extend(self, held: Held, tokens: Sequence[int]) -> None:
        """Make room for `tokens`, which the caller is about to compute."""
        self.reserve(held, len(held.tokens) + len(tokens))
        held.tokens += tokens

    def reserve(self, held: Held, length: int) -> None:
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

    def snapshot(self, held: Held) -> Snapshot:
        pairs = zip(self.states, self.arrays, strict=True)
        copies = tuple(tuple(array[held.row] for array in arrays[len(state.paged) :]) for state, arrays in pairs)
        return Snapshot(len(held.tokens), copies)

    def rollback(self, held: Held, snapshot: Snapshot) -> None:
        """Forget what came after `snapshot`. With recurrent state, it must be a real snapshot or the very start."""
        if self.is_recurrent:
            assert snapshot.recurrent or not snapshot.length
            for layer, state in enumerate(self.states):
                paged, recurrent = self.arrays[layer][: len(state.paged)], self.arrays[layer][len(state.paged) :]
                saved = snapshot.recurrent[layer] if snapshot.recurrent else [0.0] * len(recurrent)
                self.arrays[layer] = (*paged, *(a.at[held.row].set(s) for a, s in zip(recurrent, saved, strict=True)))
        del held.tokens[snapshot.length :]
        while len(held.pages) > _pages_for(snapshot.length):
            heapq.heappush(self._free_pages, held.pages.pop())

    def recover(self, lengths: dict[Held, int]) -> None:
        """After a step failed part of the way: take its sequences back to `lengths`, or to their start if need be."""
        lost = [layer for layer, arrays in enumerate(self.arrays) if any(array.is_deleted() for array in arrays)]
        for layer in lost:  # An interrupt came between donating these and receiving them back.
            self.arrays[layer] = self._allocate(self.states[layer])
        for held in self._held.values() if lost else lengths:
            self.rollback(held, Snapshot(0 if lost or self.is_recurrent else lengths[held]))

    def _allocate(self, state: State) -> StateArrays:
        paged = (self._zeros((self.page_table.size, *each.shape_in(self._dtype)), self._dtype) for each in state.paged)
        return (*paged, *(self._zeros((len(self.page_table), *shape), np.float32) for shape in state.recurrent))


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
