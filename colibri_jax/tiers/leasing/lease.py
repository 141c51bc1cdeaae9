"""A lease, and the steps that move its blocks from wherever they are to where compute reads them.

    waiting -> reading -> staged -> uploading -> ready
                             `----> for_host

A block enters at the state that fits where it is. With no device tier, it goes from `reading` straight to `ready`.
"""

from collections import deque
from collections.abc import Container, Sequence

from colibri_jax.tiers.accounts import Accounts
from colibri_jax.tiers.device.tier import DeviceTier
from colibri_jax.tiers.leasing.host_reads import HostReads
from colibri_jax.tiers.leasing.prefetches import Prefetches
from colibri_jax.tiers.pool import Pool
from colibri_jax.tiers.reads import Need, Read


class Lease:
    """The blocks of one `Tiers.fold` that have not been used yet, by how far each has come.

    The driving thread owns it, and changes it with `Tiers.lock` held, because the filler looks at `waiting`.
    """

    def __init__(self, computes_on_host: bool = False) -> None:
        self.computes_on_host = computes_on_host  # Whether the host computes those that earn no device cache slot.
        self.waiting: deque[int] = deque()  # These have no host slot yet.
        self.reading: list[Read] = []
        self.staged: deque[int] = deque()  # These are whole and pinned in the host tier.
        self.for_host: list[int] = []  # So are these, and the host is to compute them.
        self.uploading: list[int] = []
        self.ready: list[int] = []  # These are pinned in the tier that compute reads.


class Leasing:
    """The state machine of a lease, which runs for one lease at a time.

    The driving thread calls it with `Tiers.lock` held. The filler reads `awaited`, with that lock held too.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        host: Pool,
        device_tier: DeviceTier | None,
        reads: HostReads,
        prefetches: Prefetches,
        accounts: Accounts,
    ) -> None:
        self._sizes, self._host, self._device_tier = sizes, host, device_tier
        self._reads, self._prefetches, self._accounts = reads, prefetches, accounts
        self._compute_pool = device_tier.pool if device_tier else host
        self.awaited: Container[int] = ()  # The blocks that the current lease is about to read.

    def begin(self, lease: Lease, blocks: Sequence[int], ahead: Sequence[int]) -> None:
        """Enter each block in the lease, and give up the prefetches of blocks that are not expected any more."""
        self.awaited = lease.waiting
        expected = {*blocks, *ahead}
        self._prefetches.narrow_to(expected)
        uploading: Container[int] = ()
        if self._device_tier:
            uploads = self._device_tier.uploads
            uploads.land(uploads.running.keys() - expected)
            uploading = uploads.running
        traffic, prefetching = self._accounts.traffic, self._prefetches.running
        for block in blocks:
            traffic.used_bytes += self._sizes[block]
            if block in prefetching:
                read = prefetching.pop(block)
                self._reads.queue.hurry(read)
                lease.reading.append(read)
                traffic.missed_bytes += self._sizes[block]
            elif block in uploading:
                lease.uploading.append(block)
            elif block in self._compute_pool.slots:
                self._compute_pool.pin(block)
                lease.ready.append(block)
            elif block in self._host.slots:
                self._host.pin(block)
                lease.staged.append(block)
            else:
                lease.waiting.append(block)
                traffic.missed_bytes += self._sizes[block]
        if tracer := self._accounts.tracer:
            tracer.resident(lease.ready, "device" if self._device_tier else "host")
            tracer.resident([*lease.uploading, *lease.staged], "host")

    def begin_on_host(self, lease: Lease, blocks: Sequence[int]) -> None:
        """Pin all the blocks in the host tier, and start reading those that it lacks. This counts as no use."""
        lease.staged.extend(block for block in blocks if block in self._host.slots)
        for block in lease.staged:
            self._host.pin(block)
        # Every slot is claimed before any is filled, so that huge pages span them.
        absent = [block for block in blocks if block not in self._host.slots]
        for block in absent:
            if not self._host.claim(block):
                raise AssertionError("The plan's hot blocks do not fit its own limit.")
        lease.reading = self._reads.start(absent, Need.NOW)

    def advance(self, lease: Lease) -> None:
        """Move each block on as far as it can go without waiting."""
        for read in [read for read in lease.reading if read.done]:
            if read.error:
                raise read.error
            lease.reading.remove(read)
            if tracer := self._accounts.tracer:
                tracer.missed(read)
            if self._device_tier:
                lease.staged.append(read.block)
            else:
                lease.ready.append(read.block)
        while lease.staged and self._device_tier:
            block = lease.staged[0]
            if lease.computes_on_host and not self._device_tier.pool.deserves_cache_slot(block):
                lease.for_host.append(lease.staged.popleft())
            elif self._device_tier.uploads.start(block):
                self._host.unpin(block)  # The upload holds a pin of its own.
                lease.uploading.append(lease.staged.popleft())
            else:
                break
        claimed = []
        while lease.waiting and self._host.claim(lease.waiting[0]):
            claimed.append(lease.waiting.popleft())
        if claimed:
            lease.reading += self._reads.start(claimed, Need.NOW)

    def unblock(self, lease: Lease) -> None:
        """Make sure that a lease with too little to compute can go on: by an upload, a read, or slots set free."""
        if self._device_tier and lease.uploading:
            self._device_tier.uploads.land(lease.uploading)
            for block in lease.uploading:
                self._compute_pool.pin(block)
            lease.ready, lease.uploading = lease.ready + lease.uploading, []
        elif not lease.reading and not self._prefetches.give_up_some():
            raise AssertionError("The plan's read ring is too small for one lease.")

    def release(self, lease: Lease) -> None:
        """Unpin the blocks that have been computed."""
        while lease.ready:
            block = lease.ready.pop()
            self._compute_pool.unpin(block)
            if self._device_tier:
                self._device_tier.pool.used(block)
        while lease.for_host:
            self._host.unpin(lease.for_host.pop())
        if self._device_tier:  # A block's worth on the host depends on whether the device keeps it.
            self._host.rerank()

    def end(self, lease: Lease) -> None:
        """Let go of whatever the lease still holds, which is nothing unless an error or an interrupt ended it."""
        self.awaited = ()
        for block in lease.ready:
            self._compute_pool.unpin(block)
        for block in (*lease.staged, *lease.for_host):
            self._host.unpin(block)
        for read in lease.reading:
            self._prefetches.abandon(read)
