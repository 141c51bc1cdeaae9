"""Measure how fast a disk reads, the way the engine reads it."""

import itertools
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np

from colibri_jax.errors import MachineError
from colibri_jax.sizes import MIB
from colibri_jax.store.direct_reader import PIECE_BYTES, DirectReader
from colibri_jax.store.extents import Extent, aligned_zeros, lay_out
from colibri_jax.store.files import forget
from colibri_jax.store.store import Store

FILE_BYTES = 192 * MIB
SLOT_BYTES = 64 * MIB  # A few slots that stay in the processor's cache would flatter the disk.
DEPTHS, USUAL_DEPTH = (1, 2, 4, 8, 16), 4  # Reads in flight.
FLYING_BYTES = 2 * PIECE_BYTES  # More in flight makes no disk faster, and delays an urgent read.
CLEAR_GAIN = 1.15  # Less may be noise.
ROUNDS, ROUND_S = 3, 0.04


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
        probe = _Probe([Extent(path, 0, path.stat().st_size)], SLOT_BYTES)
        return median(probe.bytes_s(FLYING_BYTES // PIECE_BYTES, seconds / 5) for _ in range(5))
    except OSError as error:
        raise MachineError(f"Cannot measure the disk under {path}: {error.strerror}. Pass --disk-rate.") from error


def usual_piece_bytes(store: Store) -> int:
    return min(int(np.median(store.outline.sizes)), PIECE_BYTES)


def useful_depths(store: Store) -> list[int]:
    return [depth for depth in DEPTHS if depth * usual_piece_bytes(store) <= FLYING_BYTES]


def rates_by_depth(
    store: Store, depths: Sequence[int] = DEPTHS, round_s: float = ROUND_S, most_bytes: int = SLOT_BYTES
) -> dict[int, float]:
    """Bytes a second at each queue depth, over the store's own blocks in no order. It may raise an OSError."""
    blocks = np.random.default_rng(0).permutation(len(store.outline.blocks))[:4096].tolist()
    probe = _Probe([extent for block in blocks for extent in store.extents(block)], most_bytes)
    rounds = [[probe.bytes_s(depth, round_s) for depth in depths] for _ in range(ROUNDS)]
    return dict(zip(depths, np.median(rounds, axis=0).tolist(), strict=True))


def best_depth(rates: dict[int, float]) -> int:
    """The usual one, unless another is clearly faster. More threads cost the processor."""
    best, usual = max(rates.values()), min(USUAL_DEPTH, max(rates))
    if best < CLEAR_GAIN * rates[usual]:
        return usual
    return min(depth for depth, rate in rates.items() if rate >= 0.95 * best)


class _Probe:
    """Goes round and round the extents, a piece at a time."""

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
        self._slots[:, ::4096] = 0

    def bytes_s(self, depth: int, seconds: float) -> float:
        with ThreadPoolExecutor(depth) as pool:
            started = time.perf_counter()
            nbytes = sum(pool.map(sum, [self._reads(started + seconds) for _ in range(depth)]))
            return nbytes / (time.perf_counter() - started)

    def _reads(self, deadline: float) -> Iterator[int]:
        for turn in self._turns:
            (piece,) = self._reader.pieces(turn % self._count, self._slots[turn % len(self._slots)])
            piece.read()
            yield piece.nbytes
            if time.perf_counter() > deadline:
                return
