"""The threads that fill slots from disk: what is needed now first, and the rest only while the disk is idle."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from enum import IntEnum

from colibri_jax.store.extents import Bytes
from colibri_jax.store.readers.failover import Recovery
from colibri_jax.store.readers.registry import Piece, Reader
from colibri_jax.store.store import Store

KEPT_LATENCIES = 8192


class Need(IntEnum):
    """How urgent a read is. Each level has its own queue, and the lowest number is served first."""

    NOW = 0  # Compute waits for it.
    PREFETCH = 1  # A prefetch.
    IDLE = 2  # Fills the cache while the disk is idle.
    IF_HURRIED = 3  # Waits for `hurry`: a prefetch never fetches a block from a server.


class Read:
    """One block on its way into its slot. Until `done`, a reading thread may be writing there.

    The queue's lock guards its progress. Once it is `done`, it belongs to the thread that started it.
    """

    def __init__(self, block: int, slot: Bytes, disk: int, pieces: Iterable[Piece], need: Need) -> None:
        self.block, self.slot, self.disk, self.need = block, slot, disk, need
        self.pending = deque(pieces)
        self.running = 0
        self.cancelled = False
        self.error: Exception | None = None
        self.done = False
        self.is_early = need != Need.NOW
        self.nbytes = 0  # How many have arrived.
        self.started_at = self.ended_at = 0.0
        self.wait_s = 0.0  # How long compute waited for it.

    @property
    def read_s(self) -> float:
        return self.ended_at - self.started_at

    @property
    def whole(self) -> bool:
        return self.done and not self.cancelled and self.error is None


class ReadQueue:
    """The engine's thread calls the public methods, and the queue's own threads read.

    `_lock` guards the queues and the counters. It is never held during a read or a checksum.
    """

    def __init__(self, store: Store, reader: Reader, threads: int) -> None:
        self.read_bytes = self.read_count = 0
        self.latencies_s: deque[float] = deque(maxlen=KEPT_LATENCIES)
        self._store, self._reader = store, reader
        self._recovery = Recovery(store, reader)
        self._queues: list[deque[Read]] = [deque() for _ in Need]  # Of the reads that have pending pieces.
        self._lock = threading.Lock()
        self._work, self._finished = threading.Condition(self._lock), threading.Condition(self._lock)
        self._closed = False
        self._busy = 0
        self._threads = [threading.Thread(target=self._serve, name="colibri-read", daemon=True) for _ in range(threads)]
        for thread in self._threads:
            thread.start()

    def start(self, slots: Mapping[int, Bytes], need: Need) -> list[Read]:
        """Read each block into its slot. Together, because a thread that is woken competes for the GIL."""
        disks, pieces = self._store.arrays.disks, self._reader.pieces
        reads = [Read(block, slot, disks[block], pieces(block, slot), need) for block, slot in slots.items()]
        if need != Need.NOW and self._store.caches_url:
            for read in reads:
                if self._store.is_unfetched(read.block):
                    read.need = Need.IF_HURRIED
                    if need == Need.IDLE:  # Its caller waits for it, and would never hurry it.
                        read.pending.clear()
                        read.cancelled = read.done = True
        if reads:
            with self._lock:
                for read in reads:
                    if read.pending:
                        self._queues[read.need].append(read)
                self._work.notify(sum(len(read.pending) for read in reads))
        return reads

    def hurry(self, read: Read) -> None:
        with self._lock:
            if read.pending and read.need != Need.NOW:
                self._queues[read.need].remove(read)
                self._queues[Need.NOW].append(read)
                if read.need == Need.IF_HURRIED:
                    self._work.notify()
                read.need = Need.NOW

    def cancel(self, read: Read) -> None:
        """Drop the pieces that have not started. If there are none, the read completes."""
        with self._lock:
            if read.pending:
                read.cancelled = True
                self._abandon(read)
                read.done = not read.running

    def wait(self, reads: Iterable[Read], until: Callable[[Iterable[bool]], bool] = any) -> None:
        with self._lock:
            self._finished.wait_for(lambda: until(read.done for read in reads))

    def drain(self) -> None:
        """Drop every read, and wait until no thread touches a slot."""
        with self._lock:
            for queue in self._queues:
                for read in queue:
                    read.cancelled, read.done = True, not read.running
                    read.pending.clear()
                queue.clear()
            self._finished.wait_for(lambda: not self._busy)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._work.notify_all()
        for thread in self._threads:
            thread.join()

    def _abandon(self, read: Read) -> None:
        if read.pending:
            self._queues[read.need].remove(read)
            read.pending.clear()

    def _serve(self) -> None:
        while job := self._next_piece():
            read, piece = job
            error = self._recovery.attempt(read.block, piece.read)
            with self._lock:
                read.running -= 1
                read.ended_at = time.perf_counter()
                if error:
                    read.error = error
                    self._abandon(read)
                else:
                    self.read_bytes += piece.nbytes
                    read.nbytes += piece.nbytes
                if read.running or read.pending:
                    self._busy -= 1
                    continue
            if not read.cancelled:
                read.error = self._finish(read)
            with self._lock:
                read.done = True
                if read.whole:
                    self.read_count += 1
                    self.latencies_s.append(read.read_s)
                self._busy -= 1
                self._finished.notify_all()

    def _next_piece(self) -> tuple[Read, Piece] | None:
        with self._lock:
            self._work.wait_for(lambda: self._closed or any(self._queues[: Need.IF_HURRIED]))
            if self._closed:
                return None
            queue = next(filter(None, self._queues))
            read = queue[0]
            piece = read.pending.popleft()
            read.running += 1
            read.started_at = read.started_at or time.perf_counter()
            self._busy += 1
            if not read.pending:
                queue.popleft()
            return read, piece

    def _finish(self, read: Read) -> Exception | None:
        """After the last piece. An error is returned, for the thread that waits on this read to raise."""
        try:
            used_another_copy = self._recovery.finish(read.block, read.slot, read.disk, read.error)
        except Exception as error:
            return error
        if used_another_copy:
            with self._lock:
                nbytes = self._store.outline.blocks[read.block].nbytes
                self.read_bytes += nbytes - read.nbytes
                read.nbytes, read.ended_at = nbytes, time.perf_counter()
        return None
