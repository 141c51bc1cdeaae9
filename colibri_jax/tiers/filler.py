"""Fill the cache in the background."""

import threading
from collections.abc import Iterable

from colibri_jax.tiers.tiers import Tiers


class Filler:
    """A thread that reads these blocks one by one, while the disk has nothing else to do, until the cache is full.

    It reaches the tiers through `Tiers.offer` alone.
    """

    def __init__(self, tiers: Tiers, blocks: Iterable[int]) -> None:
        self._is_stopped = False
        self.thread = threading.Thread(target=self._fill, args=(tiers, blocks), name="colibri-fill", daemon=True)
        self.thread.start()

    def stop(self) -> None:
        self._is_stopped = True
        self.thread.join()

    def _fill(self, tiers: Tiers, blocks: Iterable[int]) -> None:
        for block in blocks:
            if self._is_stopped or not tiers.offer(block):
                return
