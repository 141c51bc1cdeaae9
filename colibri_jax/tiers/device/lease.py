"""A lease on a device, and the steps that bring its blocks there.

    the host's lease -> staged -> uploading -> ready
                           `----> for_host

A block enters at the state that fits where it is.
"""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from colibri_jax.tiers.accounts import Accounts
from colibri_jax.tiers.device.tier import DeviceTier
from colibri_jax.tiers.pool import NoRoomError, Pool


class DeviceLease:
    """The blocks of one `Tiers.fold` that have not been used yet, by how far each has come.

    The driving thread owns it, and calls it with `Tiers.lock` held, except to `wait`.
    """

    def __init__(self, tier: DeviceTier, host: Pool, computes_on_host: bool) -> None:
        self._pool, self._uploads, self._host = tier.pool, tier.uploads, host
        self._computes_on_host = computes_on_host  # Whether the host computes those that earn no device cache slot.
        self._staged: deque[int] = deque()  # These are whole and pinned in the host tier.
        self.for_host: list[int] = []  # So are these, and the host is to compute them.
        self._uploading: list[int] = []
        self.ready: list[int] = []  # These are pinned on the device.

    def begin(self, blocks: Sequence[int], ahead: Sequence[int], accounts: Accounts) -> list[int]:
        """Gives the blocks to lease from the host."""
        uploads, from_host = self._uploads, []
        uploads.land(uploads.running.keys() - {*blocks, *ahead})
        for block in blocks:
            if block in uploads.running:
                self._uploading.append(block)
            elif block in self._pool.slots:
                self._pool.pin(block)
                self.ready.append(block)
            else:
                from_host.append(block)
        accounts.hit(self.ready, "device")
        accounts.hit(self._uploading, "host")
        return from_host

    def advance(self) -> None:
        """Move each block on as far as it can go without waiting."""
        self._staged += self._host.take(waits=False)
        while self._staged:
            block = self._staged[0]
            if self._stays_on_host(block):
                self.for_host.append(self._staged.popleft())
            elif self._uploads.start(block):
                self._host.unpin([block])  # The upload holds a pin of its own.
                self._uploading.append(self._staged.popleft())
            else:
                break

    def upload_early(self, blocks: Sequence[int]) -> None:
        """Those that the host has whole, as far as the device's ring has room."""
        for block, is_missing in zip(blocks, self._host.is_missing(blocks), strict=True):
            is_wanted = not (is_missing or block in self._pool.slots or self._stays_on_host(block))
            if is_wanted and not self._uploads.start(block):
                return

    def land(self) -> bool:
        """Wait for the lease's uploads, or for the early ones that keep those from starting. False if there is none."""
        if self._uploading:
            self._uploads.land(self._uploading)
            for block in self._uploading:
                self._pool.pin(block)
            self.ready, self._uploading = self.ready + self._uploading, []
            return True
        return bool(self._staged) and self._uploads.land_all()

    def wait(self) -> bool:
        """For a block from the disk. False if none can come."""
        with suppress(NoRoomError):
            if arrived := self._host.take():
                self._staged += arrived
                return True
        return False

    def make_room(self) -> None:
        """Early uploads hold slots in both tiers."""
        if not self._uploads.land_all():
            raise NoRoomError("The plan's read ring is too small for one lease.")

    def release(self) -> None:
        """Unpin the blocks that have been computed."""
        while self.ready:
            block = self.ready.pop()
            self._pool.unpin(block)
            self._pool.used(block)
        self._host.unpin(self.for_host)
        self.for_host = []

    def end(self) -> None:
        """Let go of whatever it still holds, which is nothing unless an error or an interrupt ended it."""
        for block in self.ready:
            self._pool.unpin(block)
        self._host.unpin([*self._staged, *self.for_host])

    def _stays_on_host(self, block: int) -> bool:
        return self._computes_on_host and not self._pool.deserves_cache_slot(block)
