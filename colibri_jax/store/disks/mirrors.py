"""Whole copies of a store on several disks, and which of them each block is read from."""

import logging
import shlex
import threading
from collections.abc import Sequence
from pathlib import Path

from colibri_jax.store.blocks import Block
from colibri_jax.store.disks.spread import deal

log = logging.getLogger(__name__)

MOST_FAULTS = 4  # A mirror with this many is left alone, since a dying disk can take seconds over each.


class Mirrors:
    """A block keeps to one mirror until that fails, so that it is cached once.

    `disks` gives each block's mirror, and is the same list as the store's `arrays.disks`. Any thread may read it. The
    thread that recovers a block writes that block's entry, and `_retire` writes many, under the lock that guards the
    fault counts. A race between them is harmless: each mirror has every block, and every read is verified.
    """

    def __init__(self, paths: Sequence[Path], rates: Sequence[float], blocks: Sequence[Block]) -> None:
        self.paths, self.disks = list(paths), deal(blocks, rates)
        self._rates, self._blocks = rates, blocks
        self._faults = [0] * len(paths)
        self._lock = threading.Lock()

    def in_turn(self, failed: int | None = None) -> list[int]:
        """The mirrors to try, the most promising first."""
        return sorted(range(len(self.paths)), key=lambda disk: (disk == failed, self._faults[disk]))

    def blame(self, disk: int, problem: str, instead: int) -> None:
        """Count a fault against `disk`, for a read that succeeded on the mirror `instead`."""
        with self._lock:
            self._faults[disk] += 1
            if self._faults[disk] <= MOST_FAULTS:
                log.warning("%s. The mirror %s was read instead.", problem, self.paths[instead])
            if self._faults[disk] == MOST_FAULTS:
                self._retire(disk)

    def _retire(self, failed: int) -> None:
        if sound := [disk for disk, faults in enumerate(self._faults) if faults < MOST_FAULTS]:
            moved = [block for block in self._blocks if self.disks[block.index] == failed]
            choices = deal(moved, [self._rates[disk] for disk in sound])
            for block, choice in zip(moved, choices, strict=True):
                self.disks[block.index] = sound[choice]
            log.warning(
                "The mirror %s keeps failing, and is read no more. Check its disk, then run `colibri doctor --repair "
                "%s` with the same --cold-dir and --mirror.",
                self.paths[failed],
                shlex.quote(str(self.paths[sound[0]])),
            )
