"""Read single rows of a store's tables.

The kernel is told of a window of reads before the first is awaited, so the disk works on all at once and no thread is
needed. Their pages leave the page cache before the next window starts, which bounds what they take of the budget.
"""

import errno
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from colibri_jax.formats.registry import ENCODINGS
from colibri_jax.machine.disk import drop_cached
from colibri_jax.machine.regular_files import require_regular
from colibri_jax.notation.sizes import KIB, round_up
from colibri_jax.store.extents import Extent
from colibri_jax.store.files import no_read_ahead
from colibri_jax.store.readers.direct_reader import COMPRESSED_BYTES
from colibri_jax.store.readers.failover import ATTEMPTS
from colibri_jax.store.sources.source import FLOATS
from colibri_jax.store.store import Store
from colibri_jax.store.tables import PAGE_BYTES, PAGE_DATA_BYTES, Table, unseal

# Of one window. Each read holds a file open.
WINDOW_READS, WINDOW_BYTES = 32, 512 * KIB


class _Read(NamedTuple):
    block: int  # The segment's index.
    extent: Extent  # Whole pages, unless the table is in place.
    start: int  # Of the row, in their data.


class TableReader:
    """One thread at a time may use it."""

    def __init__(self, store: Store, table: Table) -> None:
        self._store, self._table = store, table
        self._first_index = next(each.index for each in store.outline.segments if each.parts[0].name == table.name)
        self._window = max(min(WINDOW_READS, WINDOW_BYTES // table.row_bytes), 1)
        self._dequantize = jax.jit(ENCODINGS[table.encoding].dequantize)

    def read_into(self, target: NDArray[np.float32], rows: NDArray[np.int64]) -> None:
        """Fill `target[i]` with the row `rows[i]`. Each distinct row is read once."""
        distinct, first_places, sources = np.unique(rows, return_index=True, return_inverse=True)
        if len(distinct) and not 0 <= distinct[0] <= distinct[-1] < self._table.rows:
            raise IndexError(f"{self._table.name} has {self._table.rows} rows, not {distinct[0]} to {distinct[-1]}.")
        for start in range(0, len(distinct), self._window):
            window = slice(start, start + self._window)
            reads = [self._locate(row) for row in distinct[window].tolist()]
            target[first_places[window]] = self._decode(self._read_together(reads))
        originals = first_places[sources]
        for place in np.flatnonzero(originals != np.arange(len(rows))):
            target[place] = target[originals[place]]

    def _locate(self, row: int) -> _Read:
        table = self._table
        segment, row_in_segment = divmod(row, table.segment_rows)
        index, offset = self._first_index + segment, row_in_segment * table.row_bytes
        (whole,) = self._store.extents(index)
        if table.in_place:
            return _Read(index, Extent(whole.path, whole.offset + offset, table.row_bytes, whole.state), 0)
        page, start = divmod(offset, PAGE_DATA_BYTES)
        pages = -(-(start + table.row_bytes) // PAGE_DATA_BYTES)
        return _Read(index, Extent(whole.path, page * PAGE_BYTES, pages * PAGE_BYTES), start)

    def _read_together(self, reads: Sequence[_Read]) -> list[bytes]:
        files: dict[int, int] = {}
        rows: dict[int, bytes] = {}
        with ExitStack() as closing:
            for number, read in enumerate(reads):
                with suppress(OSError):  # What fails here or below is tried again, and then reported.
                    files[number] = _begin(read.extent, closing)
            for number, fd in files.items():
                with suppress(OSError):
                    rows[number] = self._finish(reads[number], fd)
        return [rows.get(number) or self._read_again(read) for number, read in enumerate(reads)]

    def _finish(self, read: _Read, fd: int) -> bytes:
        extent = read.extent
        found = os.pread(fd, extent.length, extent.offset)
        extent.require_unchanged(fd)
        if len(found) < extent.length:
            raise OSError(errno.EIO, f"The file ends before byte {extent.offset + extent.length}")
        data = found if self._table.in_place else unseal(found, read.block, extent.offset // PAGE_BYTES)
        if data is None:
            raise OSError(errno.EIO, f"The checksum of a page from byte {extent.offset} on does not match")
        return data[read.start : read.start + self._table.row_bytes]

    def _read_again(self, read: _Read) -> bytes:
        """From each mirror in turn, or again from the only copy."""
        store, first_disk = self._store, self._store.arrays.disks[read.block]
        mirrors, failures = None if self._table.in_place else store.mirrors, []
        for disk in mirrors.in_turn(first_disk) if mirrors else [first_disk] * (ATTEMPTS - 1):
            store.arrays.disks[read.block] = disk
            extent = Extent(
                store.extents(read.block)[0].path, read.extent.offset, read.extent.length, read.extent.state
            )
            try:
                with ExitStack() as closing:
                    row = self._finish(read._replace(extent=extent), _begin(extent, closing))
            except OSError as error:
                failures.append(OSError(error.errno, error.strerror, str(extent.path)))
                continue
            if mirrors and disk != first_disk:
                mirrors.blame(first_disk, f"{read.extent.path} has no sound copy of a row", disk)
            return row
        raise store.unreadable(read.block, failures[-1]) from failures[-1]

    def _decode(self, rows: Sequence[bytes]) -> NDArray[np.float32]:
        table, data = self._table, b"".join(rows)
        if table.encoding in FLOATS:
            return np.frombuffer(data, FLOATS[table.encoding]).reshape(len(rows), -1).astype(np.float32)
        # Always a whole window, so that one shape is compiled and a row has the same bits in any step.
        groups = np.frombuffer(data.ljust(self._window * table.row_bytes, b"\0"), np.uint8)
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            values = self._dequantize(groups.reshape(self._window, -1, ENCODINGS[table.encoding].group_bytes))
        return np.asarray(values).reshape(self._window, -1)[: len(rows)]


def _begin(extent: Extent, closing: ExitStack) -> int:
    """Open the extent's file, and have the kernel start on it."""
    require_regular(extent.path)
    fd = os.open(extent.path, os.O_RDONLY)
    closing.callback(_end, extent, fd)
    no_read_ahead(fd)
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(fd, extent.offset, extent.length, os.POSIX_FADV_WILLNEED)
    return fd


def _end(extent: Extent, fd: int) -> None:
    start = extent.offset - extent.offset % COMPRESSED_BYTES
    try:
        drop_cached(fd, start, round_up(extent.offset + extent.length, COMPRESSED_BYTES) - start)
    finally:
        os.close(fd)
