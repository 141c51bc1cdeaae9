"""Which pages of a set of paged arrays are in use, and what they cost."""

import heapq
import mmap
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from jax import Array
from numpy.typing import NDArray

from colibri_jax.machine.memory import discard_memory

# So many free pages keep their memory, so that drafts that are rolled back across a page's edge cost no system call.
SPARE_PAGES = 1


class PagePool:
    """A page is *committed* while it may cost memory. It then belongs to one sequence, or is *spare*.

    `part_bytes` has the size of a page in each of the arrays. `draw` is told of memory before it is touched. With
    `lazy`, that is page by page, and `repay` is told of memory that has gone back to the system.
    """

    def __init__(
        self,
        pages: int,
        part_bytes: Iterable[int],
        draw: Callable[[int], None],
        repay: Callable[[int], None],
        lazy: bool,
    ) -> None:
        self.size, self.committed_bytes = pages, 0
        self._arrays_by_part_bytes = Counter(part_bytes)
        self.page_bytes = sum(self._arrays_by_part_bytes.elements())
        self._draw, self._repay, self._is_lazy = draw, repay, lazy
        self._spare = [] if lazy else list(range(pages))  # A heap, to keep the pages together.
        self._set_committed(np.full(pages, not lazy))

    @property
    def has_memory_to_return(self) -> bool:
        return self._is_lazy and len(self._spare) > SPARE_PAGES

    def take(self) -> int:
        """The lowest spare page, or else the lowest that is not committed."""
        if self._spare:
            return heapq.heappop(self._spare)
        is_committed, page = self._is_committed.copy(), int(self._is_committed.argmin())
        assert not is_committed[page], "A step has more tokens than the pool was made for."
        is_committed[page] = True
        self._set_committed(is_committed)
        return page

    def give_back(self, page: int) -> None:
        heapq.heappush(self._spare, page)

    def return_memory(self, arrays: Sequence[Array]) -> None:
        """Of all spare pages but the lowest few. If the system refuses, they stay spare and paid for.

        No call may be running on `arrays`: it could write to these pages, and would commit them again.
        """
        spare, is_committed = sorted(self._spare), self._is_committed.copy()
        is_committed[spare[SPARE_PAGES:]] = False
        # Whole gaps, since a page that was returned earlier may share a page of the system with one of these.
        gaps = [gap for gap in _gaps(is_committed) if self._is_committed[gap.start : gap.stop].any()]
        if all(_discard(array, gaps) for array in arrays if not array.is_deleted()):
            self._spare = spare[:SPARE_PAGES]
            self._set_committed(is_committed)

    def _set_committed(self, is_committed: NDArray[np.bool_]) -> None:
        """Draw or repay the difference. If there is no room for it, nothing changes."""
        nbytes = int(is_committed.sum()) * self.page_bytes + self._edge_bytes(is_committed)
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


def _discard(array: Array, gaps: Sequence[range]) -> bool:
    address, part_bytes = array.unsafe_buffer_pointer(), array.nbytes // len(array)
    return all(discard_memory(address + gap.start * part_bytes, len(gap) * part_bytes) for gap in gaps)


def _gaps(is_committed: NDArray[np.bool_]) -> list[range]:
    """The runs of pages that are not committed."""
    edges = np.flatnonzero(np.diff(is_committed, prepend=True, append=True))
    return [range(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]
