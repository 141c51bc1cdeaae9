"""Divide a device's memory into hot blocks, a ring that the others pass through, and seats for the hottest of those."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain

import numpy as np

from colibri_jax.plan.split import Splitter, Stages
from colibri_jax.settings import Settings
from colibri_jax.store.outline import Outline
from colibri_jax.tiers.placement import DevicePlacement


@dataclass(frozen=True)
class DeviceSplit:
    hot: Stages
    hot_bytes: int
    placement: DevicePlacement

    @property
    def seat_bytes(self) -> int:
        return _bytes(self.placement.seats)

    @property
    def slab_bytes(self) -> int:
        return self.hot_bytes + self.seat_bytes + _bytes(self.placement.ring)


class DeviceSplitter:
    """A device's slabs cannot lend each other memory, so each size of block needs a ring of its own."""

    def __init__(self, outline: Outline, settings: Settings) -> None:
        placement = settings.placement and tuple(tier if tier == "device" else "disk" for tier in settings.placement)
        self._outline = outline
        self._splitter = Splitter(outline, Settings(hot_layers=settings.gpu_layers, placement=placement))
        self.upload_bytes = max(self._splitter.full_ring(()) // 2, int(outline.sizes.max()))

    def least_bytes(self) -> int:
        return self._with_least_ring(self._splitter.requested())

    def split(self, room_bytes: int) -> DeviceSplit:
        splitter = self._splitter
        hot = splitter.split(room_bytes).hot
        if self._with_least_ring(hot) > room_bytes:
            hot = splitter.split(room_bytes - _bytes(self._ring((), 1))).hot
        counts = Counter(filter(None, splitter.cold_sizes(hot).tolist()))
        left = room_bytes - splitter.size(hot)
        # Room to upload the next lease during this one, if that leaves as much again for seats.
        ring = full if 2 * _bytes(full := self._ring(hot, 2)) <= left or splitter.is_capped else self._ring(hot, 1)
        ring = ring if _bytes(ring) <= left else self._ring(hot, 1)
        rest = {size: count - ring[size] for size, count in counts.items()}
        spare = 0 if splitter.is_capped else max(min(left - _bytes(ring), _bytes(rest)), 0)
        seats = {size: count * spare // max(_bytes(rest), 1) for size, count in rest.items()}
        blocks = tuple(block for block in chain(*hot) if self._outline.sizes[block])
        return DeviceSplit(hot, splitter.size(hot), DevicePlacement(blocks, ring, seats, self.upload_bytes))

    def _with_least_ring(self, hot: Stages) -> int:
        return self._splitter.size(hot) + _bytes(self._ring(hot, 1))

    def _ring(self, hot: Stages, leases: int) -> dict[int, int]:
        """With two leases, a token's experts come at once, and with one, singly."""
        sizes, stages = self._splitter.cold_sizes(hot), self._outline.stages
        counts = dict(zip(*(each.tolist() for each in np.unique(sizes[sizes > 0], return_counts=True)), strict=True))
        needed = Counter(dict.fromkeys(counts, 1))
        for stage in stages.dense:
            needed |= Counter(sizes[stage.start : stage.stop].tolist())
        for stage in stages.experts if leases > 1 else ():
            needed |= Counter({int(sizes[stage.start : stage.stop].max(initial=0)): self._outline.config.top_k})
        return {size: min(leases * needed[size], count) for size, count in counts.items()}


def _bytes(slots: Mapping[int, int]) -> int:
    return sum(size * count for size, count in slots.items())
