"""The blocks in a GPU's memory: Python's side of the native tier."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from numpy.typing import NDArray

from colibri_jax.errors import ColibriError
from colibri_jax.tiers.device.pool import HYSTERESIS_FACTOR, HYSTERESIS_MARGIN
from colibri_jax.tiers.native.gpu.library import DeviceLayout, DeviceSlab
from colibri_jax.tiers.native.library import NO_SLOT, Taken, c_array, c_blocks
from colibri_jax.tiers.placement import DevicePlacement
from colibri_jax.tiers.policies import Heat
from colibri_jax.tiers.pool import WAIT_S, Pool, Slots
from colibri_jax.tiers.walk import Walk

T = TypeVar("T")


class GpuTier(ABC):
    """The tier and its pool in one.

    Only the driving thread calls it. Any thread may read `slots`, `present` and `committed_bytes`.
    """

    def __init__(self, sizes: Sequence[int], host: Pool, walk: Walk | None) -> None:
        self.heat, self.slots, self.is_kept = Heat(len(sizes)), Slots(len(sizes)), np.zeros(len(sizes), bool)
        self._sizes, self._host, self._walk = np.asarray(sizes), host, walk
        self._slab_of = np.full(len(sizes), -1, np.int32)
        self._tier, self._taken = ctypes.c_void_p(), (ctypes.c_int32 * len(sizes))()

    @property
    def present(self) -> NDArray[np.bool_]:
        return self.slots.table != NO_SLOT

    @property
    def committed_bytes(self) -> int:
        return int(self._sizes[self.present].sum())

    @abstractmethod
    def adopt(self, placement: DevicePlacement) -> None:
        """Take on a placement, with every slot empty."""

    @abstractmethod
    def close(self) -> None: ...

    def rerank(self, blocks: slice) -> None:
        """When their heat has changed."""
        self._on_tier("gpu_rerank", blocks.start, len(self._sizes[blocks]))

    def fold(
        self,
        blocks: Sequence[int],
        step: Callable[[T, Sequence[int]], T],
        state: T,
        together: bool,
        ahead: Sequence[int],
    ) -> T:
        """As `Tiers.fold`."""
        arrived: list[int] = []
        try:
            self._on_tier("gpu_begin_lease", *c_blocks(blocks), *c_blocks(ahead))
            while arrived := self._take(together):
                state = jax.block_until_ready(step(state, arrived))
                used, arrived = arrived, []
                self._on_tier("gpu_unpin", *c_blocks(used))
            return state
        finally:
            self._on_tier("gpu_unpin", *c_blocks(arrived))
            self._on_tier("gpu_end_lease")

    def land_uploads(self) -> None:
        self._on_tier("gpu_land_all")

    def keep_only(self, hot: Sequence[int]) -> None:
        self._on_tier("gpu_keep_only", *c_blocks(hot))

    def _layout(self, slabs: Sequence[DeviceSlab]) -> DeviceLayout:
        arrays = self._slab_of, self.slots.table, self.is_kept, self.heat.worth
        return DeviceLayout(
            *c_array(DeviceSlab, slabs),
            len(self._sizes),
            *(array.ctypes.data for array in arrays),
            *(Heat.HALF_LIFE_TOKENS, HYSTERESIS_FACTOR, HYSTERESIS_MARGIN),
        )

    def _take(self, together: bool) -> list[int]:
        count, outcome = ctypes.c_int32(), ctypes.c_int32(Taken.NOT_YET)
        while outcome.value == Taken.NOT_YET:
            self._on_tier("gpu_take", self._taken, count, outcome, together, WAIT_S)
        if outcome.value != Taken.BLOCKS:
            raise self._host.error_for(Taken(outcome.value))
        return self._taken[: count.value]

    def _on_tier(self, name: str, *arguments: Any) -> None:
        if not self._tier:
            raise ColibriError("This model is closed.")
        self._call(name, self._tier, *arguments)

    @abstractmethod
    def _call(self, name: str, *arguments: Any) -> None:
        """A function of the library, whose failure is raised."""
