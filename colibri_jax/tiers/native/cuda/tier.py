"""The blocks in a GPU's memory: Python's side of the native tier."""

import ctypes
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np
from numpy.typing import NDArray

from colibri_jax.errors import MachineError
from colibri_jax.gpu.card import Card
from colibri_jax.kernels.cpu import library as cpu_kernels
from colibri_jax.kernels.cpu.packings import packing_words
from colibri_jax.kernels.formulas import Formula
from colibri_jax.kernels.operands import Experts
from colibri_jax.tiers.device.pool import HYSTERESIS_FACTOR, HYSTERESIS_MARGIN, DeviceSlab, NewSlab, copy_of_slot
from colibri_jax.tiers.native.cuda import library as native
from colibri_jax.tiers.native.cuda.staging import SHORT_TOKENS, Staging
from colibri_jax.tiers.native.library import NO_SLOT, Taken, c_array, c_blocks
from colibri_jax.tiers.placement import DevicePlacement
from colibri_jax.tiers.policies import Heat
from colibri_jax.tiers.pool import WAIT_S, Pool, Slots
from colibri_jax.tiers.walk import Walk

T = TypeVar("T")


@dataclass(frozen=True)
class CardUse:
    """How one model uses a card."""

    card: Card
    staging: Staging
    threads: int  # With which the host computes experts.
    prefers_host: bool  # Whether it computes every one that it may, whatever the rates.


class CardTier:
    """The tier and its pool in one. The C++ writes into the slabs' arrays, which are therefore never replaced.

    Only the driving thread calls it. Any thread may read `slots`, `present` and `committed_bytes`.
    """

    def __init__(
        self,
        use: CardUse,
        device: jax.Device,
        new_slab: NewSlab,
        sizes: Sequence[int],
        placement: DevicePlacement,
        host: Pool,
        walk: Walk | None,
    ) -> None:
        self.heat, self.slots, self.is_kept = Heat(len(sizes)), Slots(len(sizes)), np.zeros(len(sizes), bool)
        self.rates = native.Rates()
        self._use, self._device, self._new_slab, self._sizes = use, device, new_slab, np.asarray(sizes)
        self._host, self._walk, self._library = host, walk, native.library()
        self._number, self._taken = ctypes.c_int32(-1), (ctypes.c_int32 * len(sizes))()
        self._slabs: list[DeviceSlab] = []
        self._experts: list[tuple[native.HostExperts, list[int], object]] = []  # With what each points into.
        self.adopt(placement)

    @property
    def number(self) -> int:
        """By which jitted functions name it."""
        return self._number.value

    @property
    def present(self) -> NDArray[np.bool_]:
        return self.slots.table != NO_SLOT

    @property
    def committed_bytes(self) -> int:
        return int(self._sizes[self.present].sum())

    def slab(self, block: int) -> DeviceSlab:
        return self._slabs[self._slab_of[block]]

    def memory(self, block: int) -> NDArray[np.uint8]:
        """A copy of the block's bytes, once its upload has landed."""
        return copy_of_slot(self.slab(block).array, self.slots[block])

    def adopt(self, placement: DevicePlacement) -> None:
        """Take on a placement, with every slot empty."""
        self._free_slabs()
        self.placement = placement
        hot_counts = Counter(self._sizes[list(placement.hot)].tolist())
        shapes = [(size, count, count) for size, count in hot_counts.items()]
        shapes += [(size, ring + (kept := placement.cache_slots[size]), kept) for size, ring in placement.ring.items()]
        is_hot = np.isin(np.arange(len(self._sizes)), placement.hot)
        self._slab_of = np.full(len(self._sizes), -1, np.int32)
        described = []
        for index, (size, slots, cache_slots) in enumerate(shapes):
            self._slab_of[(self._sizes == size) & (is_hot == (index < len(hot_counts)))] = index
            array = self._new_slab(slots, size, self._device).block_until_ready()
            self._slabs.append(DeviceSlab(array))
            described.append(native.DeviceSlab(array.unsafe_buffer_pointer(), size, slots, cache_slots))
        self._open(described)

    def add_experts(self, experts: Experts, activation: Formula) -> None:
        """Let the host compute these. Their places name blocks, and their biases are NumPy's."""
        arrays: list[Any] = [packing_words(experts.packings), experts.places, activation.words(), *experts.biases]
        packings, places, formula, *biases = (array.ctypes.data for array in arrays)
        described = native.HostExperts(packings, places, tuple(biases), formula)
        blocks = [block for block in arrays[1][:, 0].tolist() if block != NO_SLOT]
        self._experts.append((described, blocks, arrays))
        self._call("add_experts", described, *c_blocks(blocks))

    def pin(self, block: int) -> None:
        """A hot block's slab has a cache slot for each, so nothing can evict it."""

    def rerank(self, blocks: slice) -> None:
        """When their heat has changed."""
        self._call("rerank", blocks.start, len(self._sizes[blocks]))

    def fold(
        self,
        blocks: Sequence[int],
        step: Callable[[T, Sequence[int]], T],
        state: T,
        together: bool,
        ahead: Sequence[int],
    ) -> T:
        """As `Tiers.fold`. Every block is uploaded."""
        arrived: list[int] = []
        try:
            self._call("begin_lease", *c_blocks(blocks), *c_blocks(ahead))
            while arrived := self._take(together):
                state = jax.block_until_ready(step(state, arrived))
                used, arrived = arrived, []
                self._call("unpin", *c_blocks(used))
            return state
        finally:
            self._call("unpin", *c_blocks(arrived))
            self._call("end_lease")

    def land_uploads(self) -> None:
        self._call("land_all")

    def keep_only(self, hot: Sequence[int]) -> None:
        self._call("keep_only", *c_blocks(hot))

    def close(self) -> None:
        self._free_slabs()
        if self.number >= 0:
            self._call("close")
            self._number = ctypes.c_int32(-1)

    def _open(self, slabs: Sequence[native.DeviceSlab]) -> None:
        card, arrays = self._use.card, (self._slab_of, self.slots.table, self.is_kept, self.heat.worth)
        layout = native.DeviceLayout(
            *c_array(native.DeviceSlab, slabs),
            len(self._sizes),
            *(array.ctypes.data for array in arrays),
            *(Heat.HALF_LIFE_TOKENS, HYSTERESIS_FACTOR, HYSTERESIS_MARGIN),
        )
        self._setup = native.DeviceSetup(
            *(card.launcher, card.cuda.context, card.modules.common.name.encode(), cpu_kernels.experts_function()),
            *(cpu_kernels.INSTRUCTION_SETS.index(card.modules.instruction_set), self._use.threads, SHORT_TOKENS),
            max(max(self.placement.ring.values(), default=0) // 2, 1),
            *self._use.staging,
            ctypes.pointer(self.rates),
        )
        self._call("open", self._host.handle, self._setup, layout)
        if self._walk:
            self._call("lend_to", self._walk.handle)
        for described, blocks, _ in self._experts:
            self._call("add_experts", described, *c_blocks(blocks))
        if not slabs:  # Between an image model's turns.
            return
        largest, rate = max(slabs, key=lambda slab: slab.block_bytes), ctypes.c_double()
        self._call("measure_link", largest.address, largest.block_bytes, rate)
        # The host's rate is found as it computes. This one has it try.
        self.rates.upload_bytes_s = 0 if self._use.prefers_host else rate.value
        self.rates.host_bytes_s = 2 * rate.value

    def _free_slabs(self) -> None:
        if self.number >= 0:
            self.keep_only(())
        for slab in self._slabs:
            slab.array.delete()
        self._slabs = []

    def _take(self, together: bool) -> list[int]:
        count, outcome = ctypes.c_int32(), ctypes.c_int32(Taken.NOT_YET)
        while outcome.value == Taken.NOT_YET:
            self._call("take", self._taken, count, outcome, together, WAIT_S)
        if outcome.value != Taken.BLOCKS:
            raise self._host.error_for(Taken(outcome.value))
        return self._taken[: count.value]

    def _call(self, name: str, *arguments: Any) -> None:
        with self._use.card.cuda.current():
            failure = getattr(self._library, f"device_{name}")(self._number, *arguments)
        if failure:
            is_short = b"OUT_OF_MEMORY" in failure
            cure = "Lower --memory and --gpu-memory" if is_short else "Start again, and see what nvidia-smi says"
            raise MachineError(f"The GPU's driver failed: {failure.decode()}. {cure}.")
