"""The hot blocks: load them, lock them, and let them go when the machine needs their memory."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from colibri_jax.machine.locking import lock_memory
from colibri_jax.notation.sizes import format_size
from colibri_jax.store.progress import Progress
from colibri_jax.tiers.placement import Placement
from colibri_jax.tiers.pool import Pool
from colibri_jax.tiers.tiers import Tiers

log = logging.getLogger(__name__)

PRELOAD_BLOCKS = 8


class _NoRoomError(Exception):
    pass


class Residence:
    """Keeps a placement's hot blocks pinned, and the host tier within what the machine can spare.

    Any thread may call `allow`. The other methods are for the driving thread, between steps, and it owns `is_loaded`.
    `placement` and the limits change with `Tiers.lock` held.
    """

    def __init__(self, tiers: Tiers, placement: Placement) -> None:
        self.tiers, self.placement = tiers, placement
        self.is_loaded = False
        self.allowed_bytes = placement.host_limit_bytes
        self._floor_bytes, self._lent_bytes = placement.needed_bytes, 0

    @property
    def has_room(self) -> bool:
        return self.allowed_bytes >= self.placement.needed_bytes

    def allow(self, nbytes: int) -> None:
        """Limit the host tier, as far as the plan permits. Hot blocks stay until `let_go`."""
        with self.tiers.lock:
            self.allowed_bytes = min(max(nbytes, self.placement.least_bytes), self.placement.host_limit_bytes)
            self.tiers.ledger.limit_blocks(max(self.allowed_bytes, self._floor_bytes + self._limit_imports()))

    @contextmanager
    def lending(self, nbytes: int) -> Iterator[None]:
        """Meanwhile, so much of the cache is kept free of imports, for the ledger to take."""
        try:
            self._lent_bytes += nbytes
            self._set_floor(self._floor_bytes)
            yield
        finally:
            self._lent_bytes -= nbytes
            self._set_floor(self._floor_bytes)

    def load(self, progress: Progress) -> None:
        """Load and pin the hot blocks. If the machine runs short meanwhile, they are left to be streamed."""
        tiers, placement = self.tiers, self.placement
        count = self._reporter(placement.device_hot + placement.host_hot, progress)

        def keep(_: None, blocks: Sequence[int]) -> None:
            assert not isinstance(tiers.device, Pool)
            for block in blocks:
                with tiers.lock:
                    tiers.device.pin(block)
                count(block)

        def report(block: int) -> None:
            if not self.has_room:
                raise _NoRoomError
            count(block)

        self._set_floor(placement.needed_bytes)
        if placement.device_hot:
            with tiers.accounts.suspended():  # Loading a block does not count as using it.
                tiers.fold(placement.device_hot, keep, None)
            with tiers.lock:  # The copies that passed through would keep other blocks out of the cache.
                tiers.ledger.limit_blocks(0)
                self.allow(self.allowed_bytes)
        try:
            tiers.fetch(placement.host_hot, report)
        except _NoRoomError:
            tiers.rest()
            self.let_go()
        else:
            hot = frozenset(placement.host_hot if tiers.device is tiers.host else placement.device_hot)
            tiers.resident = hot - tiers.vulkan_tier.use.experts if tiers.vulkan_tier else hot  # Those need a lease.
            self.is_loaded = True
        progress("load", 1, 1)

    def let_go(self) -> None:
        """Make the hot blocks ordinary cached ones."""
        pinned = self.placement.host_hot if self.is_loaded else ()
        before = self.tiers.host.committed_bytes
        self.is_loaded, self.tiers.resident = False, frozenset()
        self.tiers.host.unpin(pinned)
        self._set_floor(self.placement.least_bytes)
        given = format_size(before - self.tiers.host.committed_bytes)
        log.warning("The cache was not enough, so hot weights stream from disk for now; %s more went back.", given)

    def adopt(self, placement: Placement, budget_bytes: int) -> None:
        """Turn to another plan, which is then to be loaded. What is in memory stays as far as there is room."""
        tiers = self.tiers
        pinned = self.placement.host_hot if self.is_loaded else ()
        with tiers.lock:
            tiers.rest()
            self.is_loaded, tiers.resident = False, frozenset()
            for slab in tiers.host.slabs.values():
                slab.unlock()
            # The new plan's hot blocks must not be the victims when the limits come down.
            staying = [block for block in placement.host_hot if tiers.host.pin_if_whole(block)]
            if tiers.device_pool and placement.device:
                tiers.device_pool.adopt(placement.device)
            tiers.host.unpin(pinned)
            self.placement, self.allowed_bytes = placement, placement.host_limit_bytes
            tiers.ledger.set_budget(budget_bytes)
            self._set_floor(placement.needed_bytes)
            tiers.host.unpin(staying)

    def recover(self) -> None:
        """Reset the tiers after an interrupt, which may have come anywhere. Loaded hot blocks are whole, and stay."""
        if self.is_loaded:
            self.tiers.keep_only(self.placement.device_hot, self.placement.host_hot)
        else:
            self.tiers.resident = frozenset()
            self.tiers.keep_only((), ())

    def lock_in_ram(self) -> None:
        slots = list(map(self.tiers.host.memory, self.placement.host_hot))
        lock_memory([(slot.ctypes.data, len(slot)) for slot in slots])
        log.info("locked %s of hot weights in RAM", format_size(sum(map(len, slots))))

    def preload(self, order: Sequence[int], progress: Progress) -> None:
        """Fill the cache with as many of these as fit."""
        tiers, waiting, before = self.tiers, self.tiers.missing(order), self.tiers.host.committed_bytes
        total = min(tiers.ledger.free_block_bytes, sum(tiers.sizes[block] for block in waiting))
        for start in range(0, len(waiting), PRELOAD_BLOCKS):
            with tiers.lock:  # It is held for a few blocks at a time, so that the watcher gets its turn.
                room, blocks = tiers.ledger.free_block_bytes, []
                for block in waiting[start : start + PRELOAD_BLOCKS]:
                    if tiers.sizes[block] <= room:
                        blocks.append(block)
                        room -= tiers.sizes[block]
                tiers.fetch(blocks, lambda block: None)
                tiers.host.unpin(blocks)
            progress("preload", tiers.host.committed_bytes - before, total)
        progress("preload", total, total)
        log.info("preloaded %s", format_size(tiers.host.committed_bytes - before))

    def _limit_imports(self) -> int:
        """Cached blocks that a Vulkan device imports are pinned, so they must leave the ring room. Gives their size."""
        tier = self.tiers.vulkan_tier
        if not tier or not tier.imports:
            return 0
        if tier.use.experts.issubset(self.placement.host_hot):
            tier.limit_imports(tier.placement.slot_bytes)
            return 0
        room_bytes = min(self.allowed_bytes - self._floor_bytes, tier.placement.slot_bytes)
        return tier.limit_imports(room_bytes - self._lent_bytes)

    def _set_floor(self, nbytes: int) -> None:
        with self.tiers.lock:
            self._floor_bytes = nbytes
            self.allow(self.allowed_bytes)

    def _reporter(self, blocks: Sequence[int], progress: Progress) -> Callable[[int], None]:
        done, total = 0, sum(self.tiers.sizes[block] for block in blocks)

        def report(block: int) -> None:
            nonlocal done
            done += self.tiers.sizes[block]
            progress("load", done, total)

        return report
