"""Measure how fast this machine reads its disk, and multiplies weights that are in its memory."""

import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np

from colibri_jax.errors import MachineError
from colibri_jax.formats.packing import PANEL_ROWS, Packing
from colibri_jax.kernels.cpu.ops import CpuOps
from colibri_jax.kernels.operands import Rows
from colibri_jax.kernels.ops import Ops
from colibri_jax.sizes import MIB
from colibri_jax.store.direct_reader import PIECE_BYTES, DirectReader
from colibri_jax.store.extents import Extent, aligned_zeros
from colibri_jax.store.files import forget

DISK_PROBE_BYTES = 192 * MIB
MEMORY_PROBE_BYTES = 128 * MIB  # Past the last-level cache of all but the largest servers.
COLUMNS, PROMPT_TOKENS = 2048, 64
READ_THREADS = 4
DISK_SLOTS = 32  # A few that stay in the processor's cache would flatter the disk.


def disk_rate(folder: Path, seconds: float = 0.3) -> float:
    """Bytes a second, read as the engine reads them, from a temporary file in `folder`."""
    try:
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".colibri-probe-") as file:
            noise, deadline = os.urandom(4 * PIECE_BYTES), time.perf_counter() + 2 * seconds
            while file.tell() < DISK_PROBE_BYTES and time.perf_counter() < deadline:
                file.write(noise)
                file.flush()
                forget(Path(file.name), sync=True)
            reader = DirectReader(lambda index: [Extent(Path(file.name), index * PIECE_BYTES, PIECE_BYTES)])
            slots = aligned_zeros(DISK_SLOTS * PIECE_BYTES).reshape(DISK_SLOTS, -1)
            count = file.tell() // PIECE_BYTES

            def read(thread: int) -> None:
                for index in range(thread, count, READ_THREADS):
                    reader.pieces(index, slots[index % DISK_SLOTS])[0].read()

            return file.tell() / median_s(read, READ_THREADS, seconds)
    except OSError as error:
        raise MachineError(f"Cannot measure the disk under {folder}: {error.strerror}. Pass --disk-rate.") from error


class KernelProbe:
    """Times the engine's own products on made-up weights, taking at most `most_bytes`."""

    def __init__(self, ops: Ops, most_bytes: int) -> None:
        self._linear = jax.jit(lambda x, rows, count: ops.linear(x, [(rows,)], count)[0])
        # Plain JAX widens all the weights first, and is slow wherever they are.
        self._nbytes = max(min(most_bytes, MEMORY_PROBE_BYTES), MIB) if isinstance(ops, CpuOps) else MIB

    def decode_bytes_s(self, encoding: str) -> float:
        packing = self._packing(encoding, self._nbytes)
        return packing.nbytes / self._product_s(packing, 1, seconds=0.08)

    def memory_bytes_s(self, threads: int) -> float:
        """The best that anything here gets out of the memory: a plain pass over it, or one of the lighter products."""
        shares = np.array_split(np.asarray(self._slab)[0], threads)
        plain = self._nbytes / median_s(lambda thread: shares[thread].max(), threads, seconds=0.2)
        return max(plain, *map(self.decode_bytes_s, ("f32", "q8_0")))

    def prompt_products_s(self, encoding: str) -> float:
        packing = self._packing(encoding, min(self._nbytes, 8 * MIB))
        return PROMPT_TOKENS * packing.rows * COLUMNS / self._product_s(packing, PROMPT_TOKENS, seconds=0.03)

    @cached_property
    def _slab(self) -> jax.Array:
        memory = aligned_zeros(self._nbytes)
        memory[:] = 0x31  # An ordinary number in every encoding.
        return jax.device_put(memory[None], jax.devices("cpu")[0], may_alias=True)

    def _packing(self, encoding: str, nbytes: int) -> Packing:
        panels = nbytes // Packing(encoding, "panels", PANEL_ROWS, COLUMNS).nbytes
        return Packing(encoding, "panels", panels * PANEL_ROWS, COLUMNS)

    def _product_s(self, packing: Packing, tokens: int, seconds: float) -> float:
        place: Any = np.zeros(2, np.int32)
        operands = np.ones((tokens, COLUMNS), np.float32), Rows(self._slab, place, packing), np.int32(tokens)
        self._linear(*operands).block_until_ready()
        return median_s(lambda _: self._linear(*operands).block_until_ready(), 1, seconds)


def median_s(work: Callable[[int], object], threads: int, seconds: float) -> float:
    """The time of one round of `work` on every thread, over as many rounds as fit into `seconds`."""
    times: list[float] = []
    with ThreadPoolExecutor(threads) as pool:
        while sum(times) < seconds:
            started = time.perf_counter()
            list(pool.map(work, range(threads)))
            times.append(time.perf_counter() - started)
    return float(np.median(times))
