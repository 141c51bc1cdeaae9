"""Disk, host and device as one source of blocks."""

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

import jax
import numpy as np

from colibri_jax.machine.cuda import Pinner
from colibri_jax.tiers.accounts import Accounts, Traffic
from colibri_jax.tiers.clock import PassClock
from colibri_jax.tiers.device.pool import NewSlab
from colibri_jax.tiers.device.tier import DeviceTier
from colibri_jax.tiers.leasing.host_reads import HostReads
from colibri_jax.tiers.leasing.lease import Lease, Leasing
from colibri_jax.tiers.leasing.prefetches import Prefetches
from colibri_jax.tiers.ledger import Ledger
from colibri_jax.tiers.placement import Placement
from colibri_jax.tiers.policies import Policy, Vector
from colibri_jax.tiers.pool import Pool
from colibri_jax.tiers.reads import ReadQueue
from colibri_jax.tiers.slab import Slab
from colibri_jax.tiers.trace import Tracer

T = TypeVar("T")


class Tiers:
    """Compute reads the `device` pool and the disk fills the `host` pool. On a CPU they are the same one.

    A block of size zero belongs to another expert shard, and every method passes over it.

    The methods take `lock`, and the parts that they call rely on that. They are for the driving thread, except that
    the filler calls `offer`, and any thread may read `traffic`, `read_bytes` and `totals`.
    """

    def __init__(
        self,
        sizes: list[int],
        reads: ReadQueue,
        placement: Placement,
        policy: Policy,
        ledger: Ledger,
        device: jax.Device,
        new_device_slab: NewSlab,
        pinner: Pinner | None = None,
    ) -> None:
        self.sizes, self.reads, self.ledger = sizes, reads, ledger
        self.lock = threading.RLock()
        self.resident: frozenset[int] = frozenset()  # These are hot where compute reads them, and need no lease.
        self.traffic = Traffic()
        self.accounts = Accounts(sizes, self.traffic)
        self._read_elsewhere_bytes = 0
        self._policy, self._clock = policy, PassClock()

        self.cpu = device if device.platform == "cpu" else jax.local_devices(backend="cpu")[0]
        new_slab = partial(Slab, cpu=self.cpu, pinner=pinner)
        self.host = Pool(
            new_slab, sizes, ledger, placement.host_limit_bytes, self._worth_on_host, self.accounts.evicted
        )
        self._device_tier: DeviceTier | None = None
        if placement.device:
            self._device_tier = DeviceTier(
                device, new_device_slab, sizes, placement.device, self.host, policy, self.accounts
            )
        self.device_pool = self._device_tier.pool if self._device_tier else None
        self.device = self.device_pool or self.host
        self.compute_tier = "device" if self.device_pool else "host"

        self._host_reads = HostReads(reads, self.host, self.accounts)
        self._prefetches = Prefetches(self.host, self._device_tier, self._host_reads, self.accounts)
        self._leasing = Leasing(sizes, self.host, self._device_tier, self._host_reads, self._prefetches, self.accounts)

    def record(self, stage: range, place: float, shares: Vector, tokens: int) -> None:
        """Tell the policy what fraction of `tokens` uses each block. `place` is how far the pass is, below 1."""
        blocks, now = slice(stage.start, stage.stop), self._clock.advance(place)
        self._policy.record(blocks, shares, tokens, now)
        with self.lock:
            self.host.rerank()
        if self.device_pool:
            self.device_pool.heat.record(blocks, shares, tokens, now)

    def fold(
        self,
        blocks: Sequence[int],
        step: Callable[[T, Sequence[int]], T],
        state: T,
        *,
        together: bool = False,
        ahead: Sequence[int] = (),
        on_host: Callable[[Sequence[int]], None] | None = None,
    ) -> T:
        """Lease `blocks` and call `step` on them as they arrive, those in memory first; or once, if `together`.

        Each lease ends when the state that `step` returned is ready, so a slot is never refilled under a reader.
        `ahead` are the blocks that are likely to be next, soonest first. They are prefetched while the disk is idle.
        `on_host` takes the blocks that earn no device cache slot, while the device computes the others.
        """
        leasing, lease = self._leasing, Lease(on_host is not None)
        blocks = [block for block in blocks if self.sizes[block]]
        ahead = [block for block in ahead if self.sizes[block]]
        remaining_count, has_prefetched = len(blocks), False
        try:
            with self.lock:
                leasing.begin(lease, blocks, ahead)
            while True:
                with self.lock:
                    leasing.advance(lease)
                    arrived_count = len(lease.ready) + len(lease.for_host)
                    # Prefetches take slots only after the lease's own blocks have theirs.
                    if ahead and not has_prefetched and not lease.waiting:
                        self._prefetches.read(ahead)
                        has_prefetched = True
                    if ahead and arrived_count == remaining_count:
                        self._prefetches.upload(ahead, lease.computes_on_host)
                    if not remaining_count:
                        return state
                    needed_count = remaining_count if together else 1
                    if arrived_count < needed_count:
                        leasing.unblock(lease)
                if arrived_count >= needed_count:
                    if lease.ready:
                        state = step(state, lease.ready)
                    if on_host and lease.for_host:
                        on_host(lease.for_host)
                    jax.block_until_ready(state)
                    remaining_count -= arrived_count
                    with self.lock:
                        leasing.release(lease)
                elif lease.reading and len(lease.ready) < needed_count:
                    self._host_reads.stall(lease.reading, any)
        finally:
            with self.lock:
                leasing.end(lease)

    def fetch(self, blocks: Sequence[int], report: Callable[[int], None]) -> None:
        """Bring blocks into the host tier and leave them pinned there, reporting each read. There must be room."""
        lease = Lease()
        try:
            with self.lock:
                self.rest()
                self._leasing.begin_on_host(lease, blocks)
            for read in lease.reading:
                self.reads.wait([read])
                if read.error:
                    raise read.error
                self.accounts.filled(read)
                report(read.block)
        except BaseException:
            with self.lock:
                self._leasing.end(lease)
            raise

    def offer(self, block: int) -> bool:
        """Have a block in the cache, read when the disk is idle. False if that fails, or would evict another."""
        with self.lock:
            if block in self.host.slots or block in self.device.slots or block in self._leasing.awaited:
                return True
            if not self.sizes[block]:
                return True
            if self.host.free_bytes() < self.sizes[block] or not self.host.claim(block):
                return False
            read = self._prefetches.fill(block)
        self.reads.wait([read])
        with self.lock:
            self._prefetches.sweep()
        return read.whole

    def missing(self, blocks: Iterable[int]) -> list[int]:
        """The blocks that would have to come from disk. That includes those that are being prefetched."""
        prefetching, on_device, on_host = self._prefetches.running, self.device.slots, self.host.slots
        return [
            block
            for block in blocks
            if self.sizes[block] and (block in prefetching or not (block in on_device or block in on_host))
        ]

    def reading_ahead(self, stage: range) -> list[int]:
        """The stage's blocks that are being prefetched."""
        return [block for block in self._prefetches.running if block in stage]

    @property
    def tracer(self) -> Tracer | None:
        return self.accounts.tracer

    @tracer.setter
    def tracer(self, tracer: Tracer | None) -> None:
        self.accounts.tracer = tracer

    @property
    def read_bytes(self) -> int:
        """The bytes read from disk so far, by the other expert shards too."""
        return self.reads.read_bytes + self._read_elsewhere_bytes

    @property
    def totals(self) -> tuple[int, int, int]:
        """The bytes read, used and missed so far."""
        return self.read_bytes, self.traffic.used_bytes, self.traffic.missed_bytes

    def count_elsewhere(self, read_bytes: int, used_bytes: int, missed_bytes: int) -> None:
        """Add another expert shard's traffic to the totals."""
        self._read_elsewhere_bytes += read_bytes
        self.traffic.used_bytes += used_bytes
        self.traffic.missed_bytes += missed_bytes

    def draw(self, account: str, nbytes: int) -> None:
        """Enter memory other than blocks in the ledger, evicting cached blocks to make the room."""
        with self.lock:
            while not self.host.give_back(nbytes):
                if not self._prefetches.give_up_some():
                    break
            self.ledger.draw(account, nbytes)

    def repay(self, account: str, nbytes: int) -> None:
        with self.lock:
            self.ledger.repay(account, nbytes)

    def rest(self) -> None:
        """Stop prefetching, and wait until the disk is quiet."""
        with self.lock:
            while self._prefetches.give_up_some():
                pass

    def keep_only(self, device_hot: Sequence[int], host_hot: Sequence[int]) -> None:
        """Forget every cached block and lease. An interrupt may have left a slot that was claimed and never filled."""
        with self.lock:
            self._prefetches.forget()
            if self._device_tier:
                self._device_tier.keep_only(device_hot)
            self.host.keep_only(host_hot)

    def close(self) -> None:
        """The filler and the watcher must have stopped."""
        self.reads.close()
        with self.lock:
            if self._device_tier:
                self._device_tier.close()
            self.host.close()

    def _worth_on_host(self) -> Vector:
        """The policy's worth, except that a second copy of what the device keeps is worth nothing."""
        if self.device_pool:
            return np.where(self.device_pool.is_kept, -np.inf, self._policy.worth)
        return self._policy.worth
