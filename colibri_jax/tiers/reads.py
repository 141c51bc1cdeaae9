"""The threads that fill slots from disk.

They wait and read in C++, without the GIL. They come back to Python to learn where a block lies, to verify it after
each read, after a failure, and for a reader that has no spans.
"""

import ctypes
import os
import threading

import numpy as np
from numpy.typing import NDArray

from colibri_jax.store.readers.direct_reader import PIECE_BYTES, Span
from colibri_jax.store.readers.failover import Recovery
from colibri_jax.store.readers.registry import Reader
from colibri_jax.store.store import Store
from colibri_jax.tiers.native import library as native
from colibri_jax.tiers.native.library import KEPT_LATENCIES, Errand, Task, c_array
from colibri_jax.tiers.pool import Pool

_ANY_FILE = -1, 0  # In place of the state of a file that may change.


class Readers:
    """A block is with one thread at a time while it is in Python, so its entries here need no lock."""

    def __init__(self, pool: Pool, store: Store, reader: Reader, threads: int) -> None:
        self._pool, self._store, self._reader, self._library = pool, store, reader, native.library()
        self._recovery = Recovery(store, reader)
        self._located_on = [0] * len(store.outline.blocks)  # The disk of each block's spans.
        self.read_counts = np.zeros(len(store.outline.blocks), np.int64)  # Whole reads. Any thread may look.
        self._threads = [threading.Thread(target=self._serve, name="colibri-read", daemon=True) for _ in range(threads)]
        for thread in self._threads:
            thread.start()

    def latencies_s(self, count: int) -> NDArray[np.float32]:
        """Of the latest `count` reads, or of as many as are kept."""
        totals = self._pool.totals
        numbers = totals.read_count - 1 - np.arange(min(count, KEPT_LATENCIES))
        return np.array(totals.latencies_s, np.float32)[numbers % KEPT_LATENCIES]

    def close(self) -> None:
        self._library.tier_close(self._pool.handle)
        for thread in self._threads:
            thread.join()

    def _serve(self) -> None:
        errand, handle = Errand(), self._pool.handle
        while True:
            self._library.tier_serve(handle, errand)
            if errand.task == Task.QUIT:
                return
            try:
                self._run(errand)
            except Exception as error:  # The thread that needs the block raises it.
                self._pool.read_errors[errand.block] = error
                self._library.tier_finish(handle, errand.block, False, 0)

    def _run(self, errand: Errand) -> None:
        block, handle = errand.block, self._pool.handle
        if errand.task == Task.VERIFY:
            self._finish(block, self._located_on[block], None, 0)
        elif errand.task == Task.RECOVER:
            self._library.tier_forget_sources(handle)  # The file system or the mirrors may be about to change.
            self._read_in_python(block, errand.error)
        elif not errand.is_needed_now and self._store.is_unfetched(block):
            self._library.tier_decline(handle, block)  # A prefetch never fetches a block from a server.
        else:
            self._located_on[block] = self._store.arrays.disks[block]
            if spans := self._reader.spans(block):
                self._locate(block, spans)
            else:
                self._read_in_python(block)

    def _locate(self, block: int, spans: list[Span]) -> None:
        paths, _ = c_array(ctypes.c_char_p, (os.fsencode(span.extent.path) for span in spans))
        described = (
            native.Span(s.file_offset, s.slot_offset, s.needed_bytes, *(s.extent.state or _ANY_FILE), s.is_direct)
            for s in spans
        )
        self._library.tier_locate(self._pool.handle, block, paths, *c_array(native.Span, described), PIECE_BYTES)

    def _read_in_python(self, block: int, errno: int = 0) -> None:
        """A positive `errno` is that of an attempt in C++, which counts as the first."""
        disk, nbytes, error = self._store.arrays.disks[block], 0, None
        failure = None
        if errno > 0 and disk == self._located_on[block]:
            failure = OSError(errno, os.strerror(errno), str(self._store.extents(block)[0].path))
        for piece in self._reader.pieces(block, self._pool.memory(block)):
            if error := self._recovery.attempt(block, piece.read, failure):
                break
            nbytes, failure = nbytes + piece.nbytes, None
        self._finish(block, disk, error, nbytes)

    def _finish(self, block: int, disk: int, error: Exception | None, nbytes: int) -> None:
        """`nbytes` is what Python has read, if it was not C++ that did."""
        if self._recovery.finish(block, self._pool.memory(block), disk, error):
            self._library.tier_forget_sources(self._pool.handle)  # A mirror may have been given up.
            nbytes = self._store.outline.blocks[block].nbytes
        self.read_counts[block] += 1
        self._library.tier_finish(self._pool.handle, block, True, nbytes)
