"""Disk, host and device as one source of blocks."""

import threading
from collections.abc import Callable, Sequence
from itertools import compress
from typing import TypeVar

import jax
import numpy as np
from numpy.typing import NDArray

from colibri_jax.machine.cuda import Pinner
from colibri_jax.store.readers.registry import Reader
from colibri_jax.store.store import Store
from colibri_jax.tiers.accounts import Accounts, Traffic
from colibri_jax.tiers.clock import PassClock
from colibri_jax.tiers.device.lease import DeviceLease
from colibri_jax.tiers.device.pool import DevicePool, NewSlab
from colibri_jax.tiers.device.tier import DeviceTier
from colibri_jax.tiers.ledger import Ledger
from colibri_jax.tiers.native.cuda.tier import CardTier, CardUse
from colibri_jax.tiers.native.gpu.tier import GpuTier
from colibri_jax.tiers.native.vulkan.tier import VulkanTier, VulkanUse
from colibri_jax.tiers.placement import Placement
from colibri_jax.tiers.policies import Policy, Vector, is_built_in
from colibri_jax.tiers.pool import Pool
from colibri_jax.tiers.reads import Readers
from colibri_jax.tiers.trace import Tracer
from colibri_jax.tiers.walk import Walk

T = TypeVar("T")


class Tiers:
    """Compute reads the `device` pool and the disk fills the `host` pool. On a CPU they are the same one, also
    beside a Vulkan device, which is the `device_pool` and which only the experts' own calls read.

    A block of size zero belongs to another expert shard, and every method passes over it.

    The methods are for the driving thread, except that the filler calls `offer`, and any thread may read `traffic`,
    `read_bytes` and `totals`. `lock` guards the ledger and the device tier.
    """

    def __init__(
        self,
        sizes: list[int],
        placement: Placement,
        budget_bytes: int,
        policy: Policy,
        device: jax.Device,
        new_device_slab: NewSlab,
        pinner: Pinner | None = None,
        card_use: CardUse | None = None,
        vulkan_use: VulkanUse | None = None,
    ) -> None:
        self.sizes, self.lock = sizes, threading.RLock()
        self.resident: frozenset[int] = frozenset()  # These are hot where compute reads them, and need no lease.
        self._read_elsewhere_bytes = 0
        self._policy, self._clock = policy, PassClock()

        self.cpu = device if device.platform == "cpu" else jax.local_devices(backend="cpu")[0]
        self.host = Pool(sizes, self.cpu, pinner)
        self.ledger = Ledger(self.host, budget_bytes, placement.host_limit_bytes)
        self.accounts = Accounts(sizes, self.host)
        # With it, a jitted function can lease for itself.
        can_walk = is_built_in(policy) and (card_use or vulkan_use or not placement.device)
        self.walk = Walk(self.host, policy, self._clock) if can_walk else None
        self.card_tier: CardTier | None = None
        self.vulkan_tier: VulkanTier | None = None
        self._device_tier: GpuTier | DeviceTier | None = None
        self.device_pool: GpuTier | DevicePool | None = None
        self.device: CardTier | DevicePool | Pool = self.host
        if placement.device and vulkan_use:
            self.vulkan_tier = VulkanTier(vulkan_use, sizes, placement.device, self.host, self.walk)
            self._device_tier = self.device_pool = self.vulkan_tier
        elif placement.device and card_use:
            self.card_tier = CardTier(card_use, device, new_device_slab, sizes, placement.device, self.host, self.walk)
            self._device_tier = self.device_pool = self.device = self.card_tier
        elif placement.device:
            plain = DeviceTier(device, new_device_slab, sizes, placement.device, self.host, policy, self.accounts)
            self._device_tier, self.device_pool, self.device = plain, plain.pool, plain.pool
        self.compute_tier = "host" if self.device is self.host else "device"
        self.rerank()

    def start_reading(self, store: Store, reader: Reader, threads: int) -> None:
        """Before any block is asked for."""
        self.readers = Readers(self.host, store, reader, threads)

    def record(self, stage: range, place: float, shares: Vector, tokens: int) -> None:
        """Tell the policy what fraction of `tokens` uses each block. `place` is how far the pass is, below 1."""
        blocks, now = slice(stage.start, stage.stop), self._clock.advance(place)
        self._policy.record(blocks, shares, tokens, now)
        if self.device_pool:
            self.device_pool.heat.record(blocks, shares, tokens, now)
        self.rerank(stage if is_built_in(self._policy) else None)

    def rerank(self, stage: range | None = None) -> None:
        """The policy's worth has changed, in one stage or anywhere. A second copy of what a device keeps has none."""
        blocks = slice(stage.start, stage.stop) if stage else slice(0, None)
        worth = self._policy.worth[blocks]
        if self.device_pool:
            worth = np.where(self.device_pool.is_kept[blocks], -np.inf, worth)
        if isinstance(self._device_tier, GpuTier):
            self._device_tier.rerank(blocks)
        self.host.set_worth(blocks.start, worth)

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
        blocks = [block for block in blocks if self.sizes[block]]
        ahead = [block for block in ahead if self.sizes[block]]
        if isinstance(self._device_tier, GpuTier):
            return self._device_tier.fold(blocks, step, state, together, ahead)
        if isinstance(self._device_tier, DeviceTier):
            return self._fold_on_device(self._device_tier, blocks, step, state, together, ahead, on_host)
        arrived: list[int] = []
        try:
            self.host.begin_lease(blocks, ahead)
            while arrived := self.host.take(together=together):
                state = jax.block_until_ready(step(state, arrived))
                used, arrived = arrived, []
                self.host.unpin(used)
            return state
        finally:
            self.host.unpin(arrived)
            self.host.end_lease()

    def fetch(self, blocks: Sequence[int], report: Callable[[int], None]) -> None:
        """Bring blocks into the host tier and leave them pinned there, reporting each. There must be room."""
        pinned: list[int] = []
        try:
            self.rest()
            self.host.begin_lease(blocks, only_loads=True)
            while arrived := self.host.take():
                pinned += arrived
                for block in arrived:
                    report(block)
        except BaseException:
            self.host.end_lease()
            self.host.unpin(pinned)
            raise

    def offer(self, block: int) -> bool:
        """Have a block in the cache, read when the disk is idle. False if that fails, or would evict another."""
        return not self.sizes[block] or block in (self.device_pool or self.host).slots or self.host.fill(block)

    def missing(self, blocks: Sequence[int]) -> list[int]:
        """The blocks that would have to come from disk. That includes those that are being prefetched."""
        on_device = self.device_pool.slots if self.device_pool else ()
        not_on_host = compress(blocks, self.host.is_missing(blocks))
        return [block for block in not_on_host if self.sizes[block] and block not in on_device]

    def prefetching(self, stage: range) -> list[int]:
        return list(compress(stage, self.host.is_prefetching(stage)))

    def are_at_hand(self, stage: range) -> NDArray[np.bool_]:
        """Whether each block is in memory, or on its way there."""
        return ~np.isin(stage, self.missing(stage)) | self.host.is_prefetching(stage)

    @property
    def tracer(self) -> Tracer | None:
        return self.accounts.tracer

    @tracer.setter
    def tracer(self, tracer: Tracer | None) -> None:
        self.accounts.trace_to(tracer)

    @property
    def traffic(self) -> Traffic:
        return self.accounts.traffic

    @property
    def read_bytes(self) -> int:
        """The bytes read from disk so far, by the other expert shards too."""
        return self.host.totals.read_bytes + self._read_elsewhere_bytes

    @property
    def totals(self) -> tuple[int, int, int]:
        """The bytes read, used and missed so far."""
        traffic = self.traffic
        return self.read_bytes, traffic.used_bytes, traffic.missed_bytes

    def count_elsewhere(self, read_bytes: int, used_bytes: int, missed_bytes: int) -> None:
        """Add another expert shard's traffic to the totals."""
        self._read_elsewhere_bytes += read_bytes
        self.accounts.count(used_bytes, missed_bytes)

    def draw(self, account: str, nbytes: int) -> None:
        """Enter memory other than blocks in the ledger, evicting cached blocks to make the room."""
        with self.lock:
            self._land_uploads()
            self.ledger.draw(account, nbytes)

    def repay(self, account: str, nbytes: int) -> None:
        with self.lock:
            self.ledger.repay(account, nbytes)

    def rest(self) -> None:
        """Stop prefetching, and wait until the disk is quiet."""
        with self.lock:
            self._land_uploads()
        self.host.rest()

    def keep_only(self, device_hot: Sequence[int], host_hot: Sequence[int]) -> None:
        """Forget every cached block and lease. An interrupt may have left a slot that was claimed and never filled."""
        if self.walk:
            self.walk.end()
        with self.lock:
            if self._device_tier:
                self._device_tier.keep_only(device_hot)
            self.host.keep_only(host_hot)
            self.accounts.set_counting(True)
            self.rerank()

    def close(self) -> None:
        """The filler and the watcher must have stopped."""
        self.readers.close()
        with self.lock:
            if self._device_tier:
                self._device_tier.close()
            self.host.close()

    def _land_uploads(self) -> None:
        """Early uploads hold pins in the host tier."""
        if self._device_tier:
            self._device_tier.land_uploads()

    def _fold_on_device(
        self,
        tier: DeviceTier,
        blocks: Sequence[int],
        step: Callable[[T, Sequence[int]], T],
        state: T,
        together: bool,
        ahead: Sequence[int],
        on_host: Callable[[Sequence[int]], None] | None,
    ) -> T:
        lease, remaining_count = DeviceLease(tier, self.host, on_host is not None), len(blocks)
        try:
            with self.lock:
                from_host = lease.begin(blocks, ahead, self.accounts)
            self.host.begin_lease(from_host, [block for block in ahead if block not in tier.pool.slots])
            while True:
                with self.lock:
                    lease.advance()
                    arrived_count = len(lease.ready) + len(lease.for_host)
                    if arrived_count == remaining_count:
                        lease.upload_early(ahead)
                    if not remaining_count:
                        return state
                    can_compute = arrived_count >= (remaining_count if together else 1)
                    if not can_compute and lease.land():
                        continue
                if can_compute:
                    if lease.ready:
                        state = step(state, lease.ready)
                    if on_host and lease.for_host:
                        on_host(lease.for_host)
                    jax.block_until_ready(state)
                    remaining_count -= arrived_count
                    with self.lock:
                        lease.release()
                        self.rerank()
                elif not lease.wait():
                    with self.lock:
                        lease.make_room()
        finally:
            self.host.end_lease()
            with self.lock:
                lease.end()
