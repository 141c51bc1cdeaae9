"""Measure how fast this machine's disk and memory are."""

import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from colibri_jax.errors import MachineError
from colibri_jax.sizes import MIB
from colibri_jax.store.direct_reader import PIECE_BYTES, DirectReader
from colibri_jax.store.extents import Extent, aligned_zeros
from colibri_jax.store.files import forget

DISK_PROBE_BYTES = 256 * MIB
MEMORY_PROBE_BYTES = 512 * MIB  # Past the last-level cache of all but the largest servers.
READ_THREADS = 4


def disk_rate(folder: Path, seconds: float = 1.0) -> float:
    """Bytes a second, read as the engine reads them, from a temporary file in `folder`."""
    try:
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".colibri-probe-") as file:
            noise, deadline = os.urandom(4 * PIECE_BYTES), time.perf_counter() + 2 * seconds
            while file.tell() < DISK_PROBE_BYTES and time.perf_counter() < deadline:
                file.write(noise)
                file.flush()
                forget(Path(file.name), sync=True)
            reader = DirectReader(lambda index: [Extent(Path(file.name), index * PIECE_BYTES, PIECE_BYTES)])
            slots = aligned_zeros(READ_THREADS * PIECE_BYTES).reshape(READ_THREADS, -1)
            count = file.tell() // PIECE_BYTES

            def read(thread: int) -> None:
                for index in range(thread, count, READ_THREADS):
                    reader.pieces(index, slots[thread])[0].read()

            return file.tell() / _median_s(read, READ_THREADS, seconds)
    except OSError as error:
        raise MachineError(f"Cannot measure the disk under {folder}: {error.strerror}. Pass --disk-rate.") from error


def memory_rate(threads: int, seconds: float = 0.5, nbytes: int = MEMORY_PROBE_BYTES) -> float:
    """Bytes a second that `threads` threads read together."""
    memory = aligned_zeros(nbytes)
    memory[:] = 1
    shares = np.array_split(memory, threads)
    return nbytes / _median_s(lambda thread: shares[thread].max(), threads, seconds)


def _median_s(work: Callable[[int], object], threads: int, seconds: float) -> float:
    """The time of one round of `work` on every thread, over as many rounds as fit into `seconds`."""
    times: list[float] = []
    with ThreadPoolExecutor(threads) as pool:
        while sum(times) < seconds:
            started = time.perf_counter()
            list(pool.map(work, range(threads)))
            times.append(time.perf_counter() - started)
    return float(np.median(times))
