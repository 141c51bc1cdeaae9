"""Disk, host and device as one source of blocks."""

import threading
import time
from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial
from itertools import takewhile
from typing import TypeVar

import jax
import numpy as np

from colibri_jax.machine.cuda import Pinner
from colibri_jax.tiers.device_pool import DevicePool
from colibri_jax.tiers.lease import Lease, Traffic
from colibri_jax.tiers.ledger import Ledger
from colibri_jax.tiers.placement import Placement
from colibri_jax.tiers.policies import Policy, Vector
from colibri_jax.tiers.pool import Pool
from colibri_jax.tiers.reads import Need, Read, ReadQueue
from colibri_jax.tiers.slab import Slab
from colibri_jax.tiers.trace import Tracer
from colibri_jax.tiers.uploads import Uploads

T = TypeVar("T")


class Tiers:
    """Compute reads the `device` pool and the disk fills the `host` pool. On a CPU they are the same one.

    A block of size zero belongs to another share of the model, and every method passes over it.

    One thread at a time may call it. The reading threads touch nothing but the slots they are given. Another
    thread may `offer` blocks, or shrink the host pool while it holds `lock`, which is never held while compute runs.
    """

    def __init__(
        self,
        sizes: list[int],
        reads: ReadQueue,
        placement: Placement,
        policy: Policy,
        ledger: Ledger,
        device: jax.Device,
        pinner: Pinner | None = None,
    ) -> None:
        self.ledger, self.traffic = ledger, Traffic()
        self.lock = threading.RLock()
        self._policy = policy
        self.sizes = sizes
        self.tracer: Tracer | None = None
        self.compute_tier = "device" if placement.device else "host"
        self.cpu = device if device.platform == "cpu" else jax.local_devices(backend="cpu")[0]
        new_slab, limit = partial(Slab, cpu=self.cpu, pinner=pinner), placement.host_limit_bytes
        self.host = Pool(new_slab, sizes, ledger, limit, self._worth_on_host, self._evicted)
        self.device_pool = DevicePool(device, sizes, placement.device, self._demote) if placement.device else None
        self._uploads = Uploads(self.host, self.device_pool, sizes, self._promoted) if self.device_pool else None
        self.device = self.device_pool or self.host
        self.resident: frozenset[int] = frozenset()  # Hot where compute reads them: these need no lease.
        self.reads = reads
        self._ahead: dict[int, Read] = {}  # Started before they were asked for. Each holds a pin.
        self._unwanted: dict[int, Read] = {}  # Not asked for, but a thread may still be writing.
        self._offered: Read | None = None
        self._awaited: Container[int] = ()  # Those that the current lease is about to read.
        self._now = 0.0
        self._read_elsewhere_bytes = 0

    def fetch(self, blocks: Sequence[int], report: Callable[[int], None]) -> None:
        """Bring blocks into the host tier and leave them pinned there, reporting each. There must be room."""
        lease = Lease()
        try:
            with self.lock:
                self.rest()
                lease.staged.extend(block for block in blocks if block in self.host.slots)
                for block in lease.staged:
                    self.host.pin(block)
                # Every slot is claimed before any is filled, so that huge pages span them.
                absent = [block for block in blocks if block not in self.host.slots]
                if not all(map(self.host.claim, absent)):
                    raise AssertionError("The plan's hot blocks do not fit its own limit.")
                lease.reading = self._start(absent, Need.NOW)
            for read in lease.reading:
                self.reads.wait([read])
                if read.error:
                    raise read.error
                self._trace_read("fill", read)
                report(read.block)
        except BaseException:
            self._end(lease)
            raise

    def record(self, stage: range, turn: float, shares: Vector, tokens: int) -> None:
        """Tell the policy which of a stage's blocks are being used. `turn` is the stage's place in a pass, below 1."""
        self._now = int(self._now) + turn + (turn <= self._now % 1 + 1e-6)
        self._policy.record(slice(stage.start, stage.stop), shares, tokens, self._now)
        with self.lock:
            self.host.rerank()
        if self.device_pool:
            self.device_pool.heat.record(slice(stage.start, stage.stop), shares, tokens, self._now)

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
        `ahead` are the blocks that are likely to be next, soonest first. They are read while the disk is idle.
        `on_host` takes the blocks that have no seat on the device, while the device computes the others.
        """
        lease = Lease(may_stay=bool(on_host))
        blocks, ahead = ([block for block in some if self.sizes[block]] for some in (blocks, ahead))
        try:
            with self.lock:
                self._begin(lease, blocks, ahead)
            remaining, to_upload = len(blocks), ahead
            while True:
                with self.lock:
                    self._advance(lease)
                    if ahead and not lease.waiting:
                        self._read_ahead(ahead)
                        ahead = ()
                    can_step = len(lease.ready) + len(lease.staying) >= (remaining if together else 1)
                    if to_upload and len(lease.ready) + len(lease.staying) == remaining:
                        self._upload_ahead(to_upload, lease.may_stay)
                    if not remaining:
                        return state
                    if not (can_step or self._land(lease) or lease.reading or self._give_up_reading_ahead()):
                        raise AssertionError("The plan's read ring is too small for one lease.")
                    must_wait = lease.reading and len(lease.ready) < (remaining if together else 1)
                if can_step:
                    state = step(state, lease.ready) if lease.ready else state
                    if on_host and lease.staying:
                        on_host(lease.staying)
                    jax.block_until_ready(state)
                    remaining -= len(lease.ready) + len(lease.staying)
                    self._release(lease)
                elif must_wait:
                    self._stall(lease.reading, any)
        finally:
            self._end(lease)

    def offer(self, block: int) -> bool:
        """Have a block in the cache, read when the disk is idle. False if that fails, or would evict another."""
        with self.lock:
            if block in self.host.slots or block in self.device.slots or block in self._awaited:
                return True
            if not self.sizes[block]:
                return True
            if self.host.free_bytes() < self.sizes[block] or not self.host.claim(block):
                return False
            (read,) = self._start([block], Need.MAYBE)
            self._unwanted[block] = read
            self._offered = read
        self.reads.wait([read])
        with self.lock:
            self._sweep()
        return read.whole

    def missing(self, blocks: Iterable[int]) -> list[int]:
        """Those that would have to come from disk."""
        slots = self.device.slots, self.host.slots
        own = (block for block in blocks if self.sizes[block])
        return [block for block in own if block in self._ahead or not (block in slots[0] or block in slots[1])]

    @property
    def read_bytes(self) -> int:
        """Of other shares too."""
        return self.reads.read_bytes + self._read_elsewhere_bytes

    @property
    def totals(self) -> tuple[int, int, int]:
        """The bytes read, used and missed so far."""
        return self.read_bytes, self.traffic.used_bytes, self.traffic.missed_bytes

    def count_elsewhere(self, read_bytes: int, used_bytes: int, missed_bytes: int) -> None:
        self._read_elsewhere_bytes += read_bytes
        self.traffic.used_bytes += used_bytes
        self.traffic.missed_bytes += missed_bytes

    def reading_ahead(self, stage: range) -> list[int]:
        return [block for block in self._ahead if block in stage]

    def draw(self, account: str, nbytes: int) -> None:
        """Enter memory other than blocks in the ledger, evicting cached blocks to make the room."""
        with self.lock:
            while not self.host.give_back(nbytes) and self._give_up_reading_ahead():
                pass
            self.ledger.draw(account, nbytes)

    def repay(self, account: str, nbytes: int) -> None:
        with self.lock:
            self.ledger.repay(account, nbytes)

    def rest(self) -> None:
        """Stop reading ahead, and wait until the disk is quiet."""
        with self.lock:
            while self._give_up_reading_ahead():
                pass

    def keep_only(self, device_hot: Sequence[int], host_hot: Sequence[int]) -> None:
        """Forget every cached block and lease. An interrupt may have left a slot that was claimed and never filled."""
        with self.lock:
            self.reads.drain()
            self._ahead, self._unwanted = {}, {}
            if self.device_pool and self._uploads:
                self._uploads.forget()
                self.device_pool.keep_only(device_hot)
            self.host.keep_only(host_hot)

    def close(self) -> None:
        self.reads.close()
        if self._uploads:
            self._uploads.forget()
        self.device.close()
        self.host.close()

    def _begin(self, lease: Lease, blocks: Sequence[int], ahead: Sequence[int]) -> None:
        expected, self._awaited = {*blocks, *ahead}, lease.waiting
        for block in [block for block in self._ahead if block not in expected]:
            self._unwant(block)
        self._sweep(wait_for=expected)
        uploading = self._uploads.running if self._uploads else {}
        if self._uploads:
            self._uploads.land(uploading.keys() - expected)
        for block in blocks:
            self.traffic.used_bytes += self.sizes[block]
            if read := self._ahead.pop(block, None):
                self.reads.hurry(read)
                lease.reading.append(read)
            elif block in uploading:
                lease.uploading.append(block)
                continue
            elif block in self.device.slots:
                self.device.pin(block)
                lease.ready.append(block)
                continue
            elif block in self.host.slots:
                self.host.pin(block)
                lease.staged.append(block)
                continue
            else:
                lease.waiting.append(block)
            self.traffic.missed_bytes += self.sizes[block]
        if self.tracer:
            self.tracer.resident(lease.ready, self.compute_tier)
            self.tracer.resident([*lease.uploading, *lease.staged], "host")

    def _advance(self, lease: Lease) -> None:
        """Move each block on as far as it can go without waiting."""
        for read in [read for read in lease.reading if read.done]:
            if read.error:
                raise read.error
            lease.reading.remove(read)
            if self.tracer:
                self.tracer.missed(read)
            (lease.ready if self.host is self.device else lease.staged).append(read.block)
        while lease.staged and self.device_pool and self._uploads:
            if lease.may_stay and not self.device_pool.deserves_seat(lease.staged[0]):
                lease.staying.append(lease.staged.popleft())
            elif self._uploads.start(lease.staged[0]):
                self.host.unpin(lease.staged[0])
                lease.uploading.append(lease.staged.popleft())
            else:
                break
        claimed = []
        while lease.waiting and self.host.claim(lease.waiting[0]):
            claimed.append(lease.waiting.popleft())
        lease.reading += self._start(claimed, Need.NOW)

    def _land(self, lease: Lease) -> bool:
        """Make the lease's uploads ready. False if it has none."""
        if not (self._uploads and (blocks := lease.uploading)):
            return False
        self._uploads.land(blocks)
        for block in blocks:
            self.device.pin(block)
        lease.ready, lease.uploading = lease.ready + blocks, []
        return True

    def _release(self, lease: Lease) -> None:
        with self.lock:
            while lease.ready:
                self.device.unpin(block := lease.ready.pop())
                if self.device_pool:
                    self.device_pool.used(block)
            while lease.staying:
                self.host.unpin(lease.staying.pop())
            if self.device_pool:
                self.host.rerank()

    def _end(self, lease: Lease) -> None:
        """After an error or an interrupt, let go of whatever the lease still holds."""
        with self.lock:
            self._awaited = ()
            for block in lease.ready:
                self.device.unpin(block)
            for block in (*lease.staged, *lease.staying):
                self.host.unpin(block)
            for read in lease.reading:
                self.reads.cancel(read)
                self._unwanted[read.block] = read

    def _stall(self, reads: list[Read], until: Callable[[Iterable[bool]], bool]) -> None:
        """Wait, and charge the time to the read that ended the wait."""
        started = time.perf_counter()
        self.reads.wait(reads, until)
        self.traffic.wait_s += (waited := time.perf_counter() - started)
        max((read for read in reads if read.done), key=lambda read: read.ended_at).wait_s += waited

    def _start(self, blocks: Iterable[int], need: Need) -> list[Read]:
        return self.reads.start({block: self.host.memory(block) for block in blocks}, need)

    def _read_ahead(self, blocks: Sequence[int]) -> None:
        # Those that are here already are better than any guess, so they are pinned while room is made.
        here = [block for block in blocks if block in self.host.slots]
        for block in here:
            self.host.pin(block)
        absent = (block for block in blocks if block not in self.host.slots and block not in self.device.slots)
        claimed = list(takewhile(self.host.claim, absent))
        self._ahead.update(zip(claimed, self._start(claimed, Need.SOON), strict=True))
        for block in here:
            self.host.unpin(block)

    def _upload_ahead(self, blocks: Sequence[int], may_stay: bool) -> None:
        """Those that the host has whole, as far as the ring has room."""
        if self.device_pool and self._uploads:
            for block in blocks:
                is_whole = block in self.host.slots and block not in self._ahead and block not in self._unwanted
                is_wanted = block not in self.device_pool.slots and (
                    not may_stay or self.device_pool.deserves_seat(block)
                )
                if is_whole and is_wanted and not self._uploads.start(block):
                    return

    def _unwant(self, block: int) -> None:
        self._unwanted[block] = read = self._ahead.pop(block)
        self.reads.cancel(read)

    def _sweep(self, wait_for: Iterable[int] = ()) -> None:
        """Unpin the unwanted reads that have ended. Whole blocks stay in the cache."""
        if awaited := [self._unwanted[block] for block in wait_for if block in self._unwanted]:
            for read in awaited:
                self.reads.hurry(read)
            self._stall(awaited, all)
        for read in [read for read in self._unwanted.values() if read.done]:
            del self._unwanted[read.block]
            self.traffic.wasted_bytes += read.nbytes * (read is not self._offered)
            self._trace_read("fill" if read is self._offered else "unused", read)
            self.host.unpin(read.block)
            if not read.whole:
                self.host.drop(read.block)

    def _give_up_reading_ahead(self) -> bool:
        """Free the slots of early uploads, unwanted reads, or the read that is needed last. False if there is none."""
        with self.lock:
            if self._uploads and self._uploads.running:
                self._uploads.land(self._uploads.running)
                return True
            if not self._unwanted:
                if not self._ahead:
                    return False
                self._unwant(next(reversed(self._ahead)))
            self._sweep(wait_for=self._unwanted)
            return True

    def _promoted(self, block: int) -> None:
        self.traffic.promoted_bytes += self.sizes[block]
        if self.tracer:
            self.tracer.moved("promote", block, "device")

    def _demote(self, block: int) -> None:
        self._evicted(block, "device")
        if block not in self.host.slots and self.host.claim(block, below=self._policy.worth[block]):
            np.copyto(self.host.memory(block), self.device.memory(block))
            self.host.unpin(block)
            self.traffic.demoted_bytes += self.sizes[block]
            if self.tracer:
                self.tracer.moved("demote", block, "host")

    def _evicted(self, block: int, tier: str = "host") -> None:
        self.traffic.evicted_bytes += self.sizes[block]
        if self.tracer:
            self.tracer.moved("evict", block, tier)

    def _trace_read(self, event: str, read: Read) -> None:
        if self.tracer and read.nbytes:
            self.tracer.read(event, read)

    def _worth_on_host(self) -> Vector:
        """A second copy of what the device keeps is worth nothing."""
        return (
            np.where(self.device_pool.seated, -np.inf, self._policy.worth) if self.device_pool else self._policy.worth
        )
