"""The blocks in the host's memory."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from colibri_jax.tiers.ledger import Ledger
from colibri_jax.tiers.policies import Vector
from colibri_jax.tiers.slab import Slab

# Reusing a slot is cheaper than freeing one and faulting another in. So a victim of the wanted size is preferred if
# it is among the unpinned blocks of least worth: the first 1 / SAME_SIZE_VICTIM_DIVISOR of them.
SAME_SIZE_VICTIM_DIVISOR = 8
_ACCOUNT = "a block"
_MOST_WORTH = np.finfo(np.float64).max


class Pool:
    """A slab for each block size, under one limit. A pinned block keeps its slot; any other may be evicted.

    Whichever thread holds `Tiers.lock` may change it, and `worth` and `on_evict` are called on that thread. Without
    the lock, the driving thread may look up a block that is pinned, and any thread may read `present` and
    `committed_bytes`.
    """

    def __init__(
        self,
        new_slab: Callable[[int, int], Slab],
        block_bytes: Sequence[int],
        ledger: Ledger,
        limit_bytes: int,
        worth: Callable[[], Vector],
        on_evict: Callable[[int], None],
    ) -> None:
        self.committed_bytes = 0
        self.slabs = {size: new_slab(count, size) for size, count in Counter(block_bytes).items() if size}
        self.slots: dict[int, int] = {}
        self.present = np.zeros(len(block_bytes), bool)
        self._block_bytes = block_bytes
        self._pins = [0] * len(block_bytes)
        self._of_size = {size: np.flatnonzero(np.asarray(block_bytes) == size) for size in self.slabs}
        # A block's floor is +inf if it is pinned or absent, and -inf if it may be evicted.
        self._floors = np.full(len(block_bytes), np.inf)
        # Its rank is the higher of its floor and its worth, so one `argmin` finds the victim, with no sorting.
        self._ranks, self._is_ranked = self._floors.copy(), False
        self._pinned_count = 0
        # These slots hold no block and are still committed. Reusing one saves faulting its pages in again.
        self._spare: dict[int, list[int]] = {size: [] for size in self.slabs}
        self._pinned_bytes = 0
        self._ledger, self._limit_bytes, self._worth, self._on_evict = ledger, limit_bytes, worth, on_evict

    def slab(self, block: int) -> Slab:
        return self.slabs[self._block_bytes[block]]

    def memory(self, block: int) -> NDArray[np.uint8]:
        return self.slab(block).rows[self.slots[block]]

    def pin(self, block: int) -> None:
        if not self._pins[block]:
            self._floors[block] = self._ranks[block] = np.inf
            self._pinned_count += 1
            self._pinned_bytes += self._block_bytes[block]
        self._pins[block] += 1

    def unpin(self, block: int) -> None:
        self._pins[block] -= 1
        if not self._pins[block]:
            self._floors[block] = -np.inf
            self.rerank()
            self._pinned_count -= 1
            self._pinned_bytes -= self._block_bytes[block]

    def rerank(self) -> None:
        """Note that the blocks' worth has changed. The next eviction ranks them again."""
        self._is_ranked = False

    def claim(self, block: int, below: float = np.inf) -> bool:
        """Give `block` a slot and pin it, if evicting blocks worth at most `below` makes the room."""
        size = self._block_bytes[block]
        if self._pinned_bytes + size > self.committed_bytes + self.free_bytes():
            return False
        while not self._spare[size] and self.free_bytes() < size:
            if not (self._release_spare() or self._evict(size, below)):
                return False
        if self._spare[size]:
            self.slots[block] = self._spare[size].pop()
        else:
            self._ledger.draw(_ACCOUNT, size)
            self.committed_bytes += size
            self.slots[block] = self.slabs[size].commit()
        self.present[block] = True
        self.pin(block)
        return True

    def drop(self, block: int) -> None:
        """Forget a block that is not pinned."""
        assert not self._pins[block]
        self.present[block] = False
        self._floors[block] = self._ranks[block] = np.inf
        self._spare[self._block_bytes[block]].append(self.slots.pop(block))

    def give_back(self, nbytes: int) -> bool:
        """Release memory until the ledger has `nbytes` free, if that is possible."""
        while self._ledger.free_bytes < nbytes:
            if not (self._release_spare() or self._evict(0, np.inf)):
                return False
        return True

    def set_limit(self, nbytes: int) -> None:
        """Set the limit, and release what is over it and not pinned."""
        self._limit_bytes = nbytes
        while self.committed_bytes > nbytes and (self._release_spare() or self._evict(0, np.inf)):
            pass

    def keep_only(self, hot: Sequence[int]) -> None:
        """Start again with these blocks, each pinned once, trusting nothing else that was noted."""
        self.slots = {block: self.slots[block] for block in hot}
        for size, slab in self.slabs.items():
            slab.keep_only({slot for block, slot in self.slots.items() if self._block_bytes[block] == size})
            self._spare[size] = []
        self._pins = [int(block in self.slots) for block in range(len(self._pins))]
        self.present[:], self._floors[:], self._pinned_count = self._pins, np.inf, len(self.slots)
        self.rerank()
        self.committed_bytes = self._pinned_bytes = sum(self._block_bytes[block] for block in hot)
        self._ledger.settle(_ACCOUNT, self.committed_bytes)

    def close(self) -> None:
        for slab in self.slabs.values():
            slab.release_all()

    def free_bytes(self) -> int:
        return min(self._ledger.free_bytes, self._limit_bytes - self.committed_bytes)

    def _release_spare(self) -> bool:
        for size, slots in self._spare.items():
            if slots:
                self.slabs[size].release(slots.pop())
                self._ledger.repay(_ACCOUNT, size)
                self.committed_bytes -= size
                return True
        return False

    def _evict(self, size: int, below: float) -> bool:
        """Evict the block of least worth, or one close to it in rank that has the wanted size. Zero wants no size."""
        ranks = self._ranks
        if not self._is_ranked:
            np.maximum(np.fmin(self._worth(), _MOST_WORTH, out=ranks), self._floors, out=ranks)
            self._is_ranked = True
        victim = int(ranks.argmin())
        if size and self._block_bytes[victim] != size:
            same_size = int(self._of_size[size][ranks.take(self._of_size[size]).argmin()])
            rank = ranks[same_size]
            # Among blocks of equal rank, the one with the lower index comes first.
            lower_count = np.count_nonzero(ranks[:same_size] <= rank) + np.count_nonzero(ranks[same_size:] < rank)
            if rank < np.inf and lower_count <= (len(self.slots) - self._pinned_count) // SAME_SIZE_VICTIM_DIVISOR:
                victim = same_size
        if ranks[victim] > min(below, _MOST_WORTH):
            return False
        self._on_evict(victim)
        self.drop(victim)
        return True
