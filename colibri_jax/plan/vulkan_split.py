"""How many experts a Vulkan device holds, and what that takes of its memory and of the host's."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

from colibri_jax.gpu.vulkan import VulkanGpu
from colibri_jax.kernels.vulkan.programs import ExpertKind
from colibri_jax.kernels.vulkan.scratch import ALLOCATIONS, MOST_TOKENS, Scratch, scratch_for
from colibri_jax.models.family import EXPERT_BIASES
from colibri_jax.notation.sizes import MIB
from colibri_jax.plan.device_split import DeviceSplit
from colibri_jax.settings.schema import Settings
from colibri_jax.store.blocks import Block
from colibri_jax.store.outline import Outline
from colibri_jax.store.readers.registry import READERS
from colibri_jax.tiers.placement import DevicePlacement, VulkanPlacement

# What the driver takes of the host to compile the shaders and keep them, beyond what its test at the start has taken.
# Lavapipe takes 8 MiB to open, and up to 15 MiB for a program.
DRIVER_BYTES, PROGRAM_BYTES = 48 * MIB, 16 * MIB
RING_SLOTS, RING_DIVISOR = 4, 8  # As many as may migrate at a time, but no more than this part of the slots.
SCRATCH_DIVISOR = 4  # A submission takes fewer tokens if its scratch would take more than this part of the budget.
_SUBMISSION_TOKENS = (MOST_TOKENS, 64, 8)


class Alike(NamedTuple):
    """Experts that are packed alike."""

    block: Block  # One of them.
    block_count: int
    kinds: tuple[ExpertKind, ...]  # One for each activation that the model's experts have.

    @property
    def obstacle(self) -> str:
        return next(filter(None, (kind.obstacle for kind in self.kinds)), "")


def experts_of(outline: Outline) -> list[Alike]:
    layers = [(index, spec.experts) for index, spec in enumerate(outline.layers if outline.config.experts else ())]
    ways = dict.fromkeys(
        (spec.activation, f"layers.{index}.{EXPERT_BIASES[0]}" in outline.trunk) for index, spec in layers if spec
    )
    return [
        Alike(block, count, tuple(ExpertKind(tuple(part.packing for part in block.expert_parts), *way) for way in ways))
        for block, count in outline.kinds
        if block.role == "expert"
    ]


def movable_experts(outline: Outline) -> list[Alike]:
    return [each for each in experts_of(outline) if not each.obstacle]


@dataclass(frozen=True)
class VulkanSplitter:
    """Nothing is hot on the device, so that the host can take over from it at any moment."""

    outline: Outline
    gpu: VulkanGpu
    settings: Settings
    context: int
    experts: list[Alike]  # Those that may move. There are some.

    @property
    def imports(self) -> bool:
        """The pages of a file cannot be imported."""
        return self.gpu.access.imports and not READERS[self.settings.reader].kernel_caches

    @property
    def budget_bytes(self) -> int:
        return self.settings.gpu_memory or self.gpu.listed.free_bytes

    @property
    def least_bytes(self) -> int:
        """Of its budget, to keep one expert."""
        return self._scratch(_SUBMISSION_TOKENS[-1]).nbytes + 2 * max(self._counts)

    @property
    def host_bytes(self) -> int:
        """What it takes of the host's budget with no slot."""
        programs, scratch = sum(len(each.kinds) for each in self.experts), self._chosen_scratch
        in_host = scratch.nbytes if self.gpu.listed.is_unified else scratch.shared_bytes
        return DRIVER_BYTES + programs * PROGRAM_BYTES + in_host

    def split(self, host_room_bytes: int) -> DeviceSplit:
        """Where the device's memory is the host's, its slots take at most `host_room_bytes`."""
        scratch, access, counts = self._chosen_scratch, replace(self.gpu.access, imports=self.imports), self._counts
        room_bytes = self.budget_bytes - scratch.nbytes
        if self.gpu.listed.is_unified:
            room_bytes = min(room_bytes, host_room_bytes)
        share = min(max(room_bytes, 0) / sum(size * count for size, count in counts.items()), 1)
        allocations = max(access.most_allocations - ALLOCATIONS, 0)
        ring, cache_slots = {}, {}
        for size, count in counts.items():
            piece_slots = min(access.largest_buffer_bytes // size, 1 if self.imports else count)
            slots = min(int(share * count), piece_slots * (allocations * count // counts.total()))
            if slots == count or slots > 1:
                ring[size] = 0 if slots == count else min(max(slots // RING_DIVISOR, 1), RING_SLOTS)
                cache_slots[size] = slots - ring[size]
        placement = DevicePlacement((), ring, cache_slots, 0, VulkanPlacement(access, scratch))
        if self.imports:  # Its slots are the host's, and add nothing to them.
            return DeviceSplit(placement=placement, charge_bytes=self.host_bytes)
        charge_bytes = self.host_bytes + (placement.slot_bytes if self.gpu.listed.is_unified else 0)
        return DeviceSplit(
            placement=placement,
            cache_slot_bytes=placement.cache_bytes,
            slab_bytes=placement.slot_bytes,
            charge_bytes=charge_bytes,
        )

    @property
    def _counts(self) -> Counter[int]:
        """By the size of their blocks."""
        return sum((Counter({each.block.nbytes: each.block_count}) for each in self.experts), Counter())

    @property
    def _chosen_scratch(self) -> Scratch:
        choices = list(map(self._scratch, _SUBMISSION_TOKENS))
        most_bytes = min(self.budget_bytes // SCRATCH_DIVISOR, self.gpu.access.largest_buffer_bytes)
        return next((each for each in choices if each.nbytes <= most_bytes), choices[-1])

    def _scratch(self, tokens: int) -> Scratch:
        config, kinds = self.outline.config, [kind for each in self.experts for kind in each.kinds]
        step_tokens = min(tokens, self.settings.chunk_tokens or tokens, self.context * self.settings.batch_size)
        return scratch_for(kinds, config.experts, config.top_k, step_tokens, 0 if self.imports else max(self._counts))


def vulkan_splitter(outline: Outline, gpu: VulkanGpu | None, settings: Settings, context: int) -> VulkanSplitter | None:
    """None if no device would compute anything."""
    experts = movable_experts(outline) if gpu else []
    return VulkanSplitter(outline, gpu, settings, context, experts) if gpu and experts else None
