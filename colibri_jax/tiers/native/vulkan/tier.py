"""The experts on a Vulkan device. Every other block passes through this tier to the host's."""

import ctypes
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from colibri_jax.errors import MachineError
from colibri_jax.kernels.cpu import library as cpu_kernels
from colibri_jax.kernels.cpu.host_experts import describe_experts
from colibri_jax.kernels.formulas import Formula
from colibri_jax.kernels.operands import Experts
from colibri_jax.kernels.vulkan.library import Choices, VulkanError
from colibri_jax.kernels.vulkan.programs import ExpertKind
from colibri_jax.kernels.vulkan.queue import ExpertQueue
from colibri_jax.tiers.native.gpu.library import DeviceSlab, Placing
from colibri_jax.tiers.native.gpu.tier import GpuTier
from colibri_jax.tiers.native.library import NO_SLOT, Taken, c_blocks
from colibri_jax.tiers.native.vulkan import library as native
from colibri_jax.tiers.placement import DevicePlacement
from colibri_jax.tiers.pool import Pool
from colibri_jax.tiers.walk import Walk

log = logging.getLogger(__name__)

_NO_LIMIT = (1 << 63) - 1


@dataclass(frozen=True)
class VulkanUse:
    """How one model uses a device."""

    name: str  # Of the device.
    experts: frozenset[int]  # The blocks that it has shaders for.
    kinds: tuple[ExpertKind, ...]  # Theirs.
    instruction_set: str
    threads: int  # With which the host computes the others.


class VulkanTier(GpuTier):
    """Once the device has failed it is never opened again, and every lease is the host's."""

    def __init__(
        self, use: VulkanUse, sizes: Sequence[int], placement: DevicePlacement, host: Pool, walk: Walk | None
    ) -> None:
        super().__init__(sizes, host, walk)
        self.use, self._library = use, native.library()
        self.queue: ExpertQueue | None = None
        self._has_failed = False
        self._experts: list[tuple[cpu_kernels.HostExperts, ExpertKind, list[int]]] = []
        self._open(placement)

    @property
    def imports(self) -> bool:
        return bool(self.placement.vulkan and self.placement.vulkan.access.imports)

    @property
    def own_bytes(self) -> int:
        """Those of its blocks that are not the host's too."""
        return 0 if self.imports else self.committed_bytes

    def adopt(self, placement: DevicePlacement) -> None:
        """It keeps what it has if the placement is the same."""
        if placement != self.placement:
            self.close()
            self._open(placement)

    def add_experts(self, experts: Experts, activation: Formula) -> None:
        """Each expert must be added before it is picked. Their places name blocks, and their biases are NumPy's."""
        described = describe_experts(experts.packings, experts.places, activation, experts.biases)
        blocks = [block for block in experts.places[:, 0].tolist() if block != NO_SLOT]
        self._experts.append(
            group := (described, ExpertKind(experts.packings, activation, bool(experts.biases)), blocks)
        )
        self._add(*group)

    def fill(self, order: Iterable[int], report: Callable[[int, int], None]) -> None:
        """Upload the first of these blocks, until the cache slots are full. `report` is told the bytes done and due."""
        room = Counter(self.placement.cache_slots) - Counter(self._sizes[self.is_kept].tolist())
        blocks = []
        for block in order if self.queue else ():
            if self._slab_of[block] >= 0 and block not in self.slots and room[size := int(self._sizes[block])] > 0:
                room[size] -= 1
                blocks.append(block)
        total_bytes = int(self._sizes[blocks].sum())

        def count(done_bytes: int, arrived: Sequence[int]) -> int:
            report(done_bytes := done_bytes + int(self._sizes[list(arrived)].sum()), total_bytes)
            return done_bytes

        try:
            self._on_tier("gpu_set_placing", Placing.UPLOAD_ALL)
            self.fold(blocks, count, 0, together=False, ahead=())
        finally:
            self._on_tier("gpu_set_placing", Placing.MIGRATE_ONLY)
        self.land_uploads()

    def limit_imports(self, nbytes: int) -> int:
        """Pin no more of the host's slots. Gives the bytes still pinned. For any thread that has `Tiers.lock`."""
        held_bytes, limit_bytes = ctypes.c_int64(), max(nbytes, 0) if nbytes < self.placement.slot_bytes else _NO_LIMIT
        if self._tier:
            self._call("vulkan_tier_limit_imports", self._tier, limit_bytes, held_bytes)
        return held_bytes.value

    def compute(
        self,
        stage: range,
        blocks: Sequence[int],
        ahead: Sequence[int],
        x: NDArray[np.float32],
        picks: NDArray[np.int32],
        outputs: NDArray[np.float32],
    ) -> None:
        """As `in_step.compute_picked`, from Python. `picks` has a row for each real token, and `blocks` are theirs."""
        choices = Choices(x.ctypes.data, picks.ctypes.data, outputs.ctypes.data, *picks.shape)
        lease, outcome = (*c_blocks(blocks), *c_blocks(ahead)), ctypes.c_int32()
        self._on_tier("vulkan_tier_compute", stage.start, len(stage), *lease, choices, outcome)
        if outcome.value != Taken.BLOCKS:
            raise self._host.error_for(Taken(outcome.value))

    def warn_of_failure(self) -> None:
        """Between steps, with `Tiers.lock`. The device's memory goes back."""
        if self.queue and (failure := self._library.vulkan_tier_failure(self._tier)):
            self._give_up(failure.decode(errors="replace"))
            self.close()
            self._open(self.placement)

    def close(self) -> None:
        if self._tier:
            self.keep_only(())
            tier, self._tier = self._tier, ctypes.c_void_p()
            self._call("vulkan_tier_close", tier, self._host.handle, self._walk and self._walk.handle)
        self._close_queue()

    def _open(self, placement: DevicePlacement) -> None:
        self.placement = placement
        slots = {size: ring + placement.cache_slots[size] for size, ring in placement.ring.items()}
        if placement.vulkan and slots and not self._has_failed:
            try:
                self.queue = ExpertQueue(*placement.vulkan, slots)
                for kind in self.use.kinds:
                    self.queue.program(kind)
            except VulkanError as error:
                self._give_up(str(error))
                self._close_queue()
        may_move = np.isin(np.arange(len(self._sizes)), list(self.use.experts))
        self._slab_of[:] = -1
        for index, size in enumerate(slots):
            self._slab_of[may_move & (self._sizes == size)] = index
        slabs = [DeviceSlab(0, size, count, placement.cache_slots[size]) for size, count in slots.items()]
        isa = cpu_kernels.INSTRUCTION_SETS.index(self.use.instruction_set)
        setup = native.Setup(self.queue and self.queue.handle, cpu_kernels.experts_function(), isa, self.use.threads)
        walk = self._walk and self._walk.handle
        self._call("vulkan_tier_open", self._tier, self._host.handle, walk, setup, self._layout(slabs))
        for group in self._experts:
            self._add(*group)

    def _add(self, described: cpu_kernels.HostExperts, kind: ExpertKind, blocks: list[int]) -> None:
        program = self.queue.program(kind) if self.queue and blocks[0] in self.use.experts else -1
        self._on_tier("vulkan_tier_add_experts", described, program, *c_blocks(blocks))

    def _give_up(self, cause: str) -> None:
        self._has_failed = True
        log.warning("The device (%s) has failed: %s. The CPU computes its experts from now on.", self.use.name, cause)

    def _close_queue(self) -> None:
        if queue := self.queue:
            self.queue = None
            queue.close()

    def _call(self, name: str, *arguments: Any) -> None:
        if failure := getattr(self._library, name)(*arguments):
            raise MachineError(f"The Vulkan device's tier failed: {failure.decode(errors='replace')}.")
