"""How blocks, and so reads, are divided among disks."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from colibri_jax.machine.rate_file import disk_name
from colibri_jax.store.blocks import Block


@dataclass(frozen=True)
class Stripes:
    """Which disk holds each block. Disk 0 is the store's own folder."""

    folders: Sequence[str]  # Of the other disks: absolute, or from the store's folder.
    disks: Sequence[int]


@dataclass(frozen=True)
class Spread:
    """The places that a store's reads go to. Those on one disk share its rate."""

    paths: tuple[Path, ...]
    nbytes: tuple[int, ...] | None = None  # In each stripe. Mirrors have none: their reads follow their rates.

    @cached_property
    def disks(self) -> dict[str, Path]:
        """A path on each disk, by the disk's name."""
        return {disk_name(path): path for path in reversed(self.paths)}

    def bytes_s(self, rates: Mapping[str, float]) -> float:
        """All disks together, from the rate of each. Stripes wait for the one that takes longest over its bytes."""
        if self.nbytes is None:
            return sum(rates[name] for name in self.disks)
        seconds: dict[str, float] = defaultdict(float)
        for name, nbytes in zip(map(disk_name, self.paths), self.nbytes, strict=True):
            seconds[name] += nbytes / rates[name]
        return sum(self.nbytes) / max(seconds.values())


def deal(blocks: Sequence[Block], rates: Sequence[float]) -> list[int]:
    """A disk for each block: the one that would finish it first. So any run of blocks is divided by the rates.

    Each role is balanced separately, or a disk that took a large dense block would get none of the experts after it.
    """
    loads: dict[str, list[int]] = defaultdict(lambda: [0] * len(rates))
    disks = []
    for block in blocks:
        finish = [(load + block.nbytes) / rate for load, rate in zip(loads[block.role], rates, strict=True)]
        disk = finish.index(min(finish))
        disks.append(disk)
        loads[block.role][disk] += block.nbytes
    return disks


def bytes_by_disk(blocks: Sequence[Block], disks: Sequence[int], count: int) -> tuple[int, ...]:
    totals = Counter[int]()
    for block, disk in zip(blocks, disks, strict=True):
        totals[disk] += block.nbytes
    return tuple(totals[disk] for disk in range(count))
