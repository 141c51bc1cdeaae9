"""Reads and uploads that no lease is waiting for."""

from collections.abc import Collection, Iterable, Sequence

from colibri_jax.tiers.accounts import Accounts
from colibri_jax.tiers.device.tier import DeviceTier
from colibri_jax.tiers.leasing.host_reads import HostReads
from colibri_jax.tiers.pool import Pool
from colibri_jax.tiers.reads import Need, Read


class Prefetches:
    """Starts moving blocks before they are asked for, and gives that up when their slots are needed.

    Each read here holds a pin on its host slot, until a lease takes the read over or `sweep` finds it ended.

    Every caller holds `Tiers.lock`. The filler calls `fill` and `sweep`, and the rest is for the driving thread. So
    only that thread changes `running`, and it may read `running` without the lock.
    """

    def __init__(self, host: Pool, device_tier: DeviceTier | None, reads: HostReads, accounts: Accounts) -> None:
        self._host, self._device_tier, self._reads, self._accounts = host, device_tier, reads, accounts
        self._compute_pool = device_tier.pool if device_tier else host
        self.running: dict[int, Read] = {}  # For blocks that are still expected, soonest first.
        self._unwanted: dict[int, Read] = {}  # No lease expects these, but a reader may still be writing.
        self._fill_read: Read | None = None  # The one of those that the filler started.

    def read(self, blocks: Sequence[int]) -> None:
        """Start reading those that are in no tier, in order, as far as there are slots."""
        host = self._host
        # The expected blocks that are cached already must not be the victims that make room for the others.
        cached = [block for block in blocks if block in host.slots]
        for block in cached:
            host.pin(block)
        claimed = []
        for block in blocks:
            if block in host.slots or block in self._compute_pool.slots:
                continue
            if not host.claim(block):
                break
            claimed.append(block)
        if claimed:
            self.running.update(zip(claimed, self._reads.start(claimed, Need.PREFETCH), strict=True))
        for block in cached:
            host.unpin(block)

    def upload(self, blocks: Sequence[int], computes_on_host: bool) -> None:
        """Start uploading those that the host has whole, as far as the device's ring has room."""
        if not self._device_tier:
            return
        pool, uploads = self._device_tier.pool, self._device_tier.uploads
        for block in blocks:
            is_whole = block in self._host.slots and block not in self.running and block not in self._unwanted
            if not is_whole or block in pool.slots:
                continue
            if computes_on_host and not pool.deserves_cache_slot(block):
                continue
            if not uploads.start(block):
                return

    def fill(self, block: int) -> Read:
        """Start reading a block into the slot that was claimed for it, behind every other read."""
        (read,) = self._reads.start([block], Need.IDLE)
        self._unwanted[block] = self._fill_read = read
        return read

    def narrow_to(self, expected: Collection[int]) -> None:
        """Cancel the prefetches of other blocks. Afterwards no expected block has an unwanted read."""
        for block in [block for block in self.running if block not in expected]:
            self.abandon(self.running.pop(block))
        if self._unwanted:
            self.sweep(wait_for=expected)

    def abandon(self, read: Read) -> None:
        """Cancel a read, and keep its slot pinned until no reader writes there."""
        self._unwanted[read.block] = read
        self._reads.queue.cancel(read)

    def sweep(self, wait_for: Iterable[int] = ()) -> None:
        """Unpin the slots of the unwanted reads that have ended. Whole blocks stay in the cache."""
        awaited = [self._unwanted[block] for block in wait_for if block in self._unwanted]
        if awaited:
            for read in awaited:
                self._reads.queue.hurry(read)
            self._reads.stall(awaited, all)
        for read in [read for read in self._unwanted.values() if read.done]:
            del self._unwanted[read.block]
            if read is self._fill_read:
                self._accounts.filled(read)
            else:
                self._accounts.wasted(read)
            self._host.unpin(read.block)
            if not read.whole:
                self._host.drop(read.block)

    def give_up_some(self) -> bool:
        """Unpin the early uploads, or else the unwanted reads, or else the read needed last. False if none is left."""
        if self._device_tier and self._device_tier.uploads.running:
            uploads = self._device_tier.uploads
            uploads.land(uploads.running)
            return True
        if not self._unwanted:
            if not self.running:
                return False
            _, needed_last = self.running.popitem()
            self.abandon(needed_last)
        self.sweep(wait_for=self._unwanted)
        return True

    def forget(self) -> None:
        """Drop every read, and leave the pins to the caller, which is about to reset the pools."""
        self._reads.queue.drain()
        self.running, self._unwanted = {}, {}
