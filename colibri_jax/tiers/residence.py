"""The hot blocks: load them, lock them, and let them go when the machine needs their memory."""

import logging
from collections.abc import Callable, Iterable, Sequence

from colibri_jax.machine.locking import lock_memory
from colibri_jax.sizes import format_size
from colibri_jax.store.progress import Progress
from colibri_jax.tiers.placement import Placement
from colibri_jax.tiers.tiers import Tiers, Traffic

log = logging.getLogger(__name__)


class Residence:
    """Any thread may call `allow`. The other methods are for the one that drives the tiers, between steps."""

    def __init__(self, tiers: Tiers, placement: Placement) -> None:
        self.tiers, self.placement = tiers, placement
        self.is_loaded = False
        self.allowed_bytes = placement.host_limit_bytes
        self._floor_bytes = placement.needed_bytes

    @property
    def has_room(self) -> bool:
        return self.allowed_bytes >= self.placement.needed_bytes

    def allow(self, nbytes: int) -> None:
        """Limit the host tier, as far as the plan permits. Hot blocks stay until `let_go`."""
        with self.tiers.lock:
            self.allowed_bytes = min(max(nbytes, self.placement.least_bytes), self.placement.host_limit_bytes)
            self.tiers.host.set_limit(max(self.allowed_bytes, self._floor_bytes))

    def load(self, progress: Progress) -> None:
        tiers, placement = self.tiers, self.placement
        report = self._reporter(placement.device_hot + placement.host_hot, progress)

        def keep(_: None, blocks: Sequence[int]) -> None:
            for block in blocks:
                tiers.device.pin(block)
                report(block)

        self._set_floor(placement.needed_bytes)
        traffic, tiers.traffic = tiers.traffic, Traffic()  # Loading is no use of a block.
        tiers.fold(placement.device_hot, keep, None)
        tiers.traffic = traffic
        tiers.fetch(placement.host_hot, report)
        progress("load", 1, 1)
        tiers.resident = frozenset(placement.device_hot if placement.device_limit_bytes else placement.host_hot)
        self.is_loaded = True

    def let_go(self) -> None:
        """Make the hot blocks ordinary cached ones."""
        before = self.tiers.host.committed_bytes
        self.tiers.resident, self.is_loaded = frozenset(), False
        self._unpin(self.placement.host_hot)
        self._set_floor(self.placement.least_bytes)
        given = format_size(before - self.tiers.host.committed_bytes)
        log.warning("The cache was not enough, so hot weights stream from disk for now; %s more went back.", given)

    def lock_in_ram(self) -> None:
        pools = (self.tiers.device, self.placement.device_hot), (self.tiers.host, self.placement.host_hot)
        slots = [pool.memory(block) for pool, blocks in pools for block in blocks]
        lock_memory([(slot.ctypes.data, len(slot)) for slot in slots])
        log.info("locked %s of hot weights in RAM", format_size(sum(map(len, slots))))

    def preload(self, order: Iterable[int], progress: Progress) -> None:
        """Fill the cache with as many of these as fit."""
        tiers, blocks = self.tiers, []
        with tiers.lock:  # No room may be taken back while the slots are pinned.
            room = tiers.host.free_bytes()
            for block in tiers.missing(order):
                if tiers.sizes[block] <= room:
                    blocks.append(block)
                    room -= tiers.sizes[block]
            tiers.fetch(blocks, self._reporter(blocks, progress))
            self._unpin(blocks)
        log.info("preloaded %s", format_size(sum(tiers.sizes[block] for block in blocks)))

    def _set_floor(self, nbytes: int) -> None:
        with self.tiers.lock:
            self._floor_bytes = nbytes
            self.allow(self.allowed_bytes)

    def _unpin(self, blocks: Iterable[int]) -> None:
        with self.tiers.lock:
            for block in blocks:
                self.tiers.host.unpin(block)

    def _reporter(self, blocks: Sequence[int], progress: Progress) -> Callable[[int], None]:
        done, total = 0, sum(self.tiers.sizes[block] for block in blocks)

        def report(block: int) -> None:
            nonlocal done
            done += self.tiers.sizes[block]
            progress("load", done, total)

        return report
