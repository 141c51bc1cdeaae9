"""Blocks on their way from the host tier to the device tier."""

from collections.abc import Callable, Iterable

from jax import Array

from colibri_jax.tiers.device_pool import DevicePool
from colibri_jax.tiers.pool import Pool


class Uploads:
    """Each holds a pin in both tiers. It starts without waiting, so that it runs beside compute, and lands later."""

    def __init__(self, host: Pool, device: DevicePool, sizes: list[int], on_land: Callable[[int], None]) -> None:
        self._host, self._device, self._sizes, self._on_land = host, device, sizes, on_land
        self.running: dict[int, Array] = {}

    def start(self, block: int) -> bool:
        """False if there is no room for it now."""
        nbytes = sum(self._sizes[each] for each in (block, *self.running))
        self._host.pin(block)  # First, since a block that the device evicts looks for a slot in the host tier.
        if nbytes > self._device.placement.upload_bytes or not self._device.claim(block):
            self._host.unpin(block)
            return False
        self.running[block] = self._device.start_upload(self._host.memory(block))
        return True

    def land(self, blocks: Iterable[int]) -> None:
        """They are then on the device, and not pinned."""
        self._device.land(landing := {block: self.running.pop(block) for block in list(blocks)})
        for block in landing:
            self._host.unpin(block)
            self._device.unpin(block)
            self._on_land(block)

    def forget(self) -> None:
        """Before the tiers start again."""
        for upload in self.running.values():
            upload.block_until_ready()
        self.running = {}
