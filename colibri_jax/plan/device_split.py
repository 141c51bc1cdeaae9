"""Divide a device's memory into hot blocks, a ring that the others pass through, and a cache of the hottest."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from colibri_jax.errors import SettingsError
from colibri_jax.kernels.backend import Backend
from colibri_jax.notation.sizes import format_size, whole_mib
from colibri_jax.plan import footprint
from colibri_jax.plan.devices import Gpu, for_gpu
from colibri_jax.plan.split import Splitter, Stages
from colibri_jax.settings.schema import Settings
from colibri_jax.store.outline import Outline
from colibri_jax.tiers.placement import DevicePlacement


@dataclass(frozen=True)
class DeviceSplit:
    """The defaults stand for a device that is one pool with the host."""

    hot: Stages = ()
    placement: DevicePlacement | None = None
    hot_bytes: int = 0
    cache_slot_bytes: int = 0
    slab_bytes: int = 0
    passing_bytes: int = 0  # What the host needs to load the hot blocks.
    gpu_bytes: int = 0  # All that it takes of a GPU's own memory.
    gpu_budget_bytes: int = 0
    charge_bytes: int = 0  # All that it takes of the host's budget, but for the KV cache.


def plan_device(
    outline: Outline,
    backend: Backend,
    gpu: Gpu | None,
    settings: Settings,
    context: int,
    kv_bytes: int,
    host_room_bytes: int,
) -> DeviceSplit:
    if not (gpu or settings.device_memory):
        return DeviceSplit()
    splitter = _DeviceSplitter(outline, settings)
    least = splitter.least_bytes()
    if not gpu:
        if (room := settings.device_memory or 0) < least:
            raise SettingsError(
                f"device_memory is {format_size(room)}, but the read ring and what is placed there need "
                f"{format_size(least)}. Raise it to {whole_mib(least)}."
            )
        return replace(split := splitter.split(room), charge_bytes=split.slab_bytes)
    gpu_settings = for_gpu(settings, gpu)
    scratch = footprint.scratch_bytes(outline, backend, gpu_settings, context, gpu_settings.chunk_tokens or 1)
    working = outline.trunk_bytes + scratch + splitter.upload_bytes
    if gpu.is_unified:  # The host keeps a ring to read into, and the rest is the device's.
        room = host_room_bytes - Splitter(outline, Settings()).full_ring(())
        split = splitter.split(max(min(room, settings.gpu_memory or room) - kv_bytes - working, least))
        return replace(split, charge_bytes=working + split.slab_bytes)
    budget = settings.gpu_memory or gpu.free_bytes
    split = splitter.split(max(budget - kv_bytes - working, least))
    return replace(split, gpu_bytes=kv_bytes + working + split.slab_bytes, gpu_budget_bytes=budget)


class _DeviceSplitter:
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
        if self._with_least_ring(hot) > room_bytes:
            hot = splitter.requested()
        left = room_bytes - splitter.size(hot)
        # Room to upload the next lease during this one, if that leaves as much again for the cache.
        ring = self._ring(hot, 2)
        if _bytes(ring) * (1 if splitter.is_capped else 2) > left:
            ring = self._ring(hot, 1)
        rest = {size: count - ring[size] for size, count in _counts(splitter.cold_sizes(hot)).items()}
        spare = 0 if splitter.is_capped else max(min(left - _bytes(ring), _bytes(rest)), 0)
        cache_slots = {size: count * spare // max(_bytes(rest), 1) for size, count in rest.items()}
        placement, hot_bytes = (
            DevicePlacement(splitter.blocks(hot), ring, cache_slots, self.upload_bytes),
            splitter.size(hot),
        )
        slab_bytes = hot_bytes + _bytes(cache_slots) + _bytes(ring)
        return DeviceSplit(hot, placement, hot_bytes, _bytes(cache_slots), slab_bytes, int(self._outline.sizes.max()))

    def _with_least_ring(self, hot: Stages) -> int:
        return self._splitter.size(hot) + _bytes(self._ring(hot, 1))

    def _ring(self, hot: Stages, leases: int) -> dict[int, int]:
        """With two leases, a token's experts come at once, and with one, singly."""
        sizes, stages = self._splitter.cold_sizes(hot), self._outline.stages
        counts = _counts(sizes)
        needed = Counter(dict.fromkeys(counts, 1))
        for stage in stages.dense:
            needed |= Counter(sizes[stage.start : stage.stop].tolist())
        for stage in stages.experts if leases > 1 else ():
            needed |= Counter({int(sizes[stage.start : stage.stop].max(initial=0)): self._outline.config.top_k})
        return {size: min(leases * needed[size], count) for size, count in counts.items()}


def _counts(sizes: NDArray[np.int64]) -> dict[int, int]:
    """How many blocks there are of each size but zero."""
    distinct, counts = np.unique(sizes[sizes > 0], return_counts=True)
    return dict(zip(distinct.tolist(), counts.tolist(), strict=True))


def _bytes(slots: Mapping[int, int]) -> int:
    return sum(size * count for size, count in slots.items())
