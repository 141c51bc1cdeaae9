"""Tiers over a real store, with a disk that is slow or failing on request."""

import contextlib
from types import SimpleNamespace

import jax
import numpy as np

from colibri_jax.kernels.registry import choose_backend
from colibri_jax.store.progress import silent
from colibri_jax.store.readers.registry import open_reader
from colibri_jax.tiers.placement import DevicePlacement, Placement
from colibri_jax.tiers.policies import Lru
from colibri_jax.tiers.residence import Residence
from colibri_jax.tiers.tiers import Tiers

BLOCKS = 37


def hooked_reader(store, before_read):
    """It reads in Python, and spoils the slot first, as a slow disk may."""
    direct = open_reader("direct", store)

    def pieces(block, slot):
        def read():
            slot[:] = 0xAA
            before_read(block)
            for piece in direct.pieces(block, slot):
                piece.read()

        return [SimpleNamespace(nbytes=len(slot), read=read)]

    return SimpleNamespace(pieces=pieces, spans=lambda block: [], description="hooked")


@contextlib.contextmanager
def open_tiers(
    store, slots, device_slots=0, hot=(), before_read=None, policy=Lru, threads=3, cache_slots=1, pinner=None
):
    """Room for `slots` of the largest block beside the hot ones. Without `before_read`, the reads are in C++."""
    sizes = [block.nbytes for block in store.outline.blocks]
    host, ring = slots * max(sizes) + sum(sizes[block] for block in hot), dict.fromkeys(sizes, device_slots)
    device = DevicePlacement((), ring, dict.fromkeys(sizes, cache_slots), 2 * max(sizes)) if device_slots else None
    placement, cpu = Placement(tuple(hot), host, device), jax.devices("cpu")[0]
    tiers = Tiers(sizes, placement, host, policy(BLOCKS), cpu, choose_backend(None).device_slab, pinner)
    tiers.start_reading(
        store, hooked_reader(store, before_read) if before_read else open_reader("direct", store), threads
    )
    try:
        Residence(tiers, placement).load(silent)
        yield tiers
    finally:
        tiers.close()


def use(tiers, store, blocks, ahead=()):
    """The blocks in their order of arrival, each checked against its file."""

    def check(seen, arrived):
        for block in arrived:
            row = np.asarray(tiers.device.slab(block).array)[tiers.device.slots[block]]
            wanted = store.extents(block)[0].path.read_bytes()
            assert row[: len(wanted)].tobytes() == wanted
        return [*seen, *arrived]

    return tiers.fold(blocks, check, [], ahead=ahead)
