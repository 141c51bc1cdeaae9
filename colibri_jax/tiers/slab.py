"""One array of equally sized blocks, whose rows cost memory only while they are filled."""

import heapq
import mmap
import sys
from collections.abc import Container
from contextlib import suppress
from functools import cached_property

import jax
import numpy as np

from colibri_jax.machine.cuda import Pinner
from colibri_jax.machine.locking import unlock_memory
from colibri_jax.notation.sizes import round_up

# Python names this flag only from 3.13 on. Without it, Linux refuses a mapping larger than its memory.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


class Slab:
    """`array` and `rows` are the same memory: the disk writes into `rows`, and jitted functions read `array`.

    With a `pinner`, a GPU can read the filled slots directly.

    Its pool commits and releases slots with `Tiers.lock` held. A slot's bytes belong to whoever has pinned it.
    """

    def __init__(self, slots: int, block_bytes: int, cpu: jax.Device, pinner: Pinner | None = None) -> None:
        self.block_bytes, self._cpu, self._pinner = block_bytes, cpu, pinner
        self._stride = round_up(block_bytes, mmap.PAGESIZE)
        self._memory = mmap.mmap(-1, slots * self._stride, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
        self._advise("MADV_NOHUGEPAGE", 0, slots)
        self._whole = np.frombuffer(self._memory, np.uint8).reshape(slots, self._stride)
        self.rows = self._whole[:, :block_bytes]
        self._empty = list(range(slots))  # A heap: filled slots stay together, which lets huge pages form.

    @cached_property
    def array(self) -> jax.Array:
        array = jax.device_put(self._whole, self._cpu, may_alias=True)
        if array.unsafe_buffer_pointer() != self._whole.ctypes.data:
            raise RuntimeError(f"JAX {jax.__version__} copied a slab that it must share with the readers.")
        return array

    def commit(self) -> int:
        """Take an empty slot, which the caller is to fill."""
        slot = heapq.heappop(self._empty)
        # The advice is given slot by slot, so that a huge page never covers memory that the ledger does not know of.
        self._advise("MADV_HUGEPAGE", slot, 1)
        if self._pinner:
            self._pinner.pin(self.rows[slot].ctypes.data, self._stride)
        return slot

    def release(self, slot: int) -> None:
        """Give a slot's memory back to the system."""
        self._unpin(slot)
        self._advise("MADV_NOHUGEPAGE", slot, 1)
        self._memory.madvise(mmap.MADV_DONTNEED, slot * self._stride, self._stride)
        heapq.heappush(self._empty, slot)

    def keep_only(self, slots: Container[int]) -> None:
        self._empty = []
        for slot in range(len(self.rows)):
            if slot not in slots:
                self.release(slot)

    def unlock(self) -> None:
        unlock_memory(self.rows.ctypes.data, len(self._memory))

    def release_all(self) -> None:
        self.unlock()
        if self._pinner:
            for slot in range(len(self.rows)):
                self._unpin(slot)
        self._memory.madvise(mmap.MADV_DONTNEED)

    def _unpin(self, slot: int) -> None:
        """A slot that stayed pinned would have the GPU go on reading the pages that it has given up."""
        if self._pinner:
            self._pinner.unpin(self.rows[slot].ctypes.data)

    def _advise(self, advice: str, slot: int, slots: int) -> None:
        with suppress(AttributeError, OSError):  # A system without huge pages has no use for the advice.
            self._memory.madvise(getattr(mmap, advice), slot * self._stride, slots * self._stride)
