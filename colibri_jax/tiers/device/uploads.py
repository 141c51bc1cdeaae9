"""Blocks on their way from the host tier to the device tier."""

from collections.abc import Callable, Iterable, Sequence

from jax import Array

from colibri_jax.tiers.device.pool import DevicePool
from colibri_jax.tiers.pool import Pool


class Uploads:
    """An upload starts without waiting, so that it runs beside compute, and holds a pin in both tiers until it lands.

    Only the driving thread calls it, with `Tiers.lock` held.
    """

    def __init__(self, host: Pool, device: DevicePool, sizes: Sequence[int], on_land: Callable[[int], None]) -> None:
        self._host, self._device, self._sizes, self._on_land = host, device, sizes, on_land
        self.running: dict[int, Array] = {}

    def start(self, block: int) -> bool:
        """Start uploading a block that the host has whole. False if there is no room for it now."""
        nbytes = sum(self._sizes[each] for each in (block, *self.running))
        # The pin comes first, because a block that the device evicts may in turn evict one from the host.
        if not self._host.pin_if_whole(block):
            return False
        if nbytes > self._device.placement.upload_bytes or not self._device.claim(block):
            self._host.unpin([block])
            return False
        self.running[block] = self._device.start_upload(self._host.memory(block))
        return True

    def land(self, blocks: Iterable[int]) -> None:
        """Wait for these uploads. Their blocks are then on the device, and not pinned."""
        landing = {block: self.running.pop(block) for block in list(blocks)}
        self._device.land(landing)
        for block in landing:
            self._host.unpin([block])
            self._device.unpin(block)
            self._on_land(block)

    def land_all(self) -> bool:
        """Uploads hold slots in both tiers, so this makes room. False if none was running."""
        has_any = bool(self.running)
        self.land(self.running)
        return has_any

    def forget(self) -> None:
        """Drop every upload, and leave the pins to the caller, which is about to reset the pools."""
        for upload in self.running.values():
            upload.block_until_ready()
        self.running = {}
