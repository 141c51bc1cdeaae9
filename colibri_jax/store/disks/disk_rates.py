"""Measure how fast a disk reads, the way the engine reads it."""

import itertools
import logging
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from colibri_jax.errors import MachineError
from colibri_jax.machine.disk import nearest_folder
from colibri_jax.machine.rate_file import disk_name, read_rates, write_rates
from colibri_jax.notation.sizes import MIB
from colibri_jax.store.extents import Extent, aligned_zeros, lay_out
from colibri_jax.store.files import forget
from colibri_jax.store.readers.direct_reader import PIECE_BYTES, DirectReader

log = logging.getLogger(__name__)

FILE_BYTES = 192 * MIB
SLOT_BYTES = 64 * MIB  # A few slots that stay in the processor's cache would flatter the disk.
FLYING_BYTES = 2 * PIECE_BYTES  # More in flight makes no disk faster, and delays an urgent read.


def known_rates(stores: Sequence[Path]) -> list[float]:
    """What each of these stores can expect of its disk, which is measured once. Those on one disk divide its rate."""
    try:
        names, rates = list(map(disk_name, stores)), read_rates()
        if len(set(names)) == 1:
            return [1.0] * len(stores)
        for name, store in zip(names, stores, strict=True):
            if name not in rates:
                rates[name] = disk_rate(nearest_folder(store.parent))
                write_rates(rates)
        return [rates[name] / names.count(name) for name in names]
    except MachineError as error:
        log.warning("The disks get equal shares, since one cannot be measured: %s.", error.__cause__)
        return [1.0] * len(stores)


def disk_rate(folder: Path, seconds: float = 0.3) -> float:
    """Bytes a second, from a temporary file in `folder`."""
    try:
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".colibri-probe-") as file:
            noise, deadline = os.urandom(PIECE_BYTES), time.perf_counter() + 2 * seconds
            while file.tell() < FILE_BYTES and time.perf_counter() < deadline:
                file.write(noise)
                file.flush()
                forget(Path(file.name), sync=True)
            return file_rate(Path(file.name), seconds)
    except OSError as error:
        raise MachineError(f"Cannot measure the disk under {folder}: {error.strerror}. Pass --disk-rate.") from error


def file_rate(path: Path, seconds: float = 0.3) -> float:
    try:
        probe = Probe([Extent(path, 0, path.stat().st_size)], SLOT_BYTES)
        return median(probe.bytes_s(FLYING_BYTES // PIECE_BYTES, seconds / 5) for _ in range(5))
    except OSError as error:
        raise MachineError(f"Cannot measure the disk under {path}: {error.strerror}. Pass --disk-rate.") from error


class Probe:
    """Reads the extents in a loop, a piece at a time, into slots that take about `most_bytes` at most."""

    def __init__(self, extents: list[Extent], most_bytes: int) -> None:
        spans = (
            Extent(extent.path, extent.offset + start, min(PIECE_BYTES, extent.length - start))
            for extent in extents
            for start in range(0, extent.length, PIECE_BYTES)
        )
        pieces = list(itertools.islice(spans, 1 << 14))
        reader = DirectReader(lambda index: [pieces[index]])
        self._reader, self._count, self._turns = reader, len(pieces), itertools.count()
        slot_bytes = max(lay_out([piece]).nbytes for piece in pieces)
        slots = max(min(most_bytes, SLOT_BYTES) // slot_bytes, 1)
        self._slots = aligned_zeros(slots * slot_bytes).reshape(slots, slot_bytes)
        self._slots[:, ::4096] = 0  # Touch each page now, so that page faults are not timed.

    def bytes_s(self, depth: int, seconds: float) -> float:
        """The rate with `depth` reads in flight."""
        with ThreadPoolExecutor(depth) as pool:
            started = time.perf_counter()
            nbytes = sum(pool.map(sum, [self._reads(started + seconds) for _ in range(depth)]))
            return nbytes / (time.perf_counter() - started)

    def _reads(self, deadline: float) -> Iterator[int]:
        for turn in self._turns:
            # Rounded outward, an extent of a GGUF may be two pieces.
            for piece in self._reader.pieces(turn % self._count, self._slots[turn % len(self._slots)]):
                piece.read()
                yield piece.nbytes
            if time.perf_counter() > deadline:
                return
