"""Measure how many reads a store's disks like in flight."""

from collections.abc import Sequence

import numpy as np

from colibri_jax.store.disks import disk_rates
from colibri_jax.store.disks.disk_rates import FLYING_BYTES, SLOT_BYTES, Probe
from colibri_jax.store.readers.direct_reader import PIECE_BYTES
from colibri_jax.store.store import Store

FILE_BYTES = disk_rates.FILE_BYTES  # A smaller store could not tell.
DEPTHS, USUAL_DEPTH = (1, 2, 4, 8, 16), 4  # Reads in flight.
CLEAR_GAIN = 1.15  # Less may be noise.
ROUNDS, ROUND_S = 3, 0.04


def usual_piece_bytes(store: Store) -> int:
    return min(int(np.median(store.outline.sizes)), PIECE_BYTES)


def useful_depths(store: Store, disks: int = 1) -> list[int]:
    return [depth for depth in DEPTHS if depth * usual_piece_bytes(store) <= disks * FLYING_BYTES]


def rates_by_depth(
    store: Store, depths: Sequence[int] = DEPTHS, round_s: float = ROUND_S, most_bytes: int = SLOT_BYTES
) -> dict[int, float]:
    """Bytes a second at each queue depth, over the store's own blocks in no order. It may raise an OSError."""
    blocks = np.random.default_rng(0).permutation(len(store.outline.blocks))[:4096].tolist()
    blocks = [block for block in blocks if not store.is_unfetched(block)] or blocks
    probe = Probe([extent for block in blocks for extent in store.extents(block)], most_bytes)
    rounds = [[probe.bytes_s(depth, round_s) for depth in depths] for _ in range(ROUNDS)]
    return dict(zip(depths, np.median(rounds, axis=0).tolist(), strict=True))


def best_depth(rates: dict[int, float]) -> int:
    """The usual one, unless another is clearly faster. More threads cost the processor."""
    best, usual = max(rates.values()), min(USUAL_DEPTH, max(rates))
    if best < CLEAR_GAIN * rates[usual]:
        return usual
    return min(depth for depth, rate in rates.items() if rate >= 0.95 * best)
