"""The blocks in an NVIDIA GPU's memory."""

import ctypes
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from colibri_jax.errors import MachineError
from colibri_jax.gpu.card import Card
from colibri_jax.kernels.cpu import library as cpu_kernels
from colibri_jax.kernels.cpu.host_experts import describe_experts
from colibri_jax.kernels.formulas import Formula
from colibri_jax.kernels.operands import Experts
from colibri_jax.tiers.device.pool import DeviceSlab, NewSlab, copy_of_slot
from colibri_jax.tiers.native.cuda import library as native
from colibri_jax.tiers.native.cuda.staging import SHORT_TOKENS, Staging
from colibri_jax.tiers.native.gpu import library as gpu
from colibri_jax.tiers.native.gpu.tier import GpuTier
from colibri_jax.tiers.native.library import NO_SLOT, c_blocks
from colibri_jax.tiers.placement import DevicePlacement
from colibri_jax.tiers.pool import Pool
from colibri_jax.tiers.walk import Walk


@dataclass(frozen=True)
class CardUse:
    """How one model uses a card."""

    card: Card
    staging: Staging
    threads: int  # With which the host computes experts.
    prefers_host: bool  # Whether it computes every one that it may, whatever the rates.


class CardTier(GpuTier):
    """`fold` uploads every block. The C++ writes into the slabs' arrays, which are therefore never replaced."""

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
        super().__init__(sizes, host, walk)
        self.rates = native.Rates()
        self._use, self._device, self._new_slab, self._library = use, device, new_slab, native.library()
        self._number = ctypes.c_int32(-1)
        self._slabs: list[DeviceSlab] = []
        self._experts: list[tuple[cpu_kernels.HostExperts, list[int]]] = []
        self.adopt(placement)

    @property
    def number(self) -> int:
        """By which jitted functions name it."""
        return self._number.value

    def slab(self, block: int) -> DeviceSlab:
        return self._slabs[self._slab_of[block]]

    def memory(self, block: int) -> NDArray[np.uint8]:
        """A copy of the block's bytes, once its upload has landed."""
        return copy_of_slot(self.slab(block).array, self.slots[block])

    def adopt(self, placement: DevicePlacement) -> None:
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
            described.append(gpu.DeviceSlab(array.unsafe_buffer_pointer(), size, slots, cache_slots))
        self._open(described)

    def add_experts(self, experts: Experts, activation: Formula) -> None:
        """Let the host compute these. Their places name blocks, and their biases are NumPy's."""
        described = describe_experts(experts.packings, experts.places, activation, experts.biases)
        blocks = [block for block in experts.places[:, 0].tolist() if block != NO_SLOT]
        self._experts.append((described, blocks))
        self._call("device_add_experts", self._number, described, *c_blocks(blocks))

    def pin(self, block: int) -> None:
        """A hot block's slab has a cache slot for each, so nothing can evict it."""

    def close(self) -> None:
        self._free_slabs()
        if self.number >= 0:
            self._call("device_close", self._number)
            self._number, self._tier = ctypes.c_int32(-1), ctypes.c_void_p()

    def _open(self, slabs: Sequence[gpu.DeviceSlab]) -> None:
        card = self._use.card
        self._setup = native.DeviceSetup(
            *(card.launcher, card.cuda.context, card.modules.common.name.encode(), cpu_kernels.experts_function()),
            *(cpu_kernels.INSTRUCTION_SETS.index(card.modules.instruction_set), self._use.threads, SHORT_TOKENS),
            max(max(self.placement.ring.values(), default=0) // 2, 1),
            *self._use.staging,
            ctypes.pointer(self.rates),
        )
        self._call("device_open", self._number, self._tier, self._host.handle, self._setup, self._layout(slabs))
        if self._walk:
            self._call("device_lend_to", self._number, self._walk.handle)
        for described, blocks in self._experts:
            self._call("device_add_experts", self._number, described, *c_blocks(blocks))
        if not slabs:  # Between an image model's turns.
            return
        largest, rate = max(slabs, key=lambda slab: slab.block_bytes), ctypes.c_double()
        self._call("device_measure_link", self._number, largest.address, largest.block_bytes, rate)
        # The host's rate is found as it computes. This one has it try.
        self.rates.upload_bytes_s = 0 if self._use.prefers_host else rate.value
        self.rates.host_bytes_s = 2 * rate.value

    def _free_slabs(self) -> None:
        if self._tier:
            self.keep_only(())
        for slab in self._slabs:
            slab.array.delete()
        self._slabs = []

    def _call(self, name: str, *arguments: Any) -> None:
        with self._use.card.cuda.current():
            failure = getattr(self._library, name)(*arguments)
        if failure:
            is_short = b"OUT_OF_MEMORY" in failure
            cure = "Lower --memory and --gpu-memory" if is_short else "Start again, and see what nvidia-smi says"
            raise MachineError(f"The GPU's driver failed: {failure.decode()}. {cure}.")
