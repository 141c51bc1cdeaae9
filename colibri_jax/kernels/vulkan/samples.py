"""Made-up experts, by which a device is tested and timed."""

import mmap
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from colibri_jax.kernels.cpu.host_experts import compute_on_host, describe_experts
from colibri_jax.kernels.cpu.library import HostExperts
from colibri_jax.kernels.vulkan.programs import ExpertKind
from colibri_jax.kernels.vulkan.queue import Access, ExpertQueue
from colibri_jax.kernels.vulkan.scratch import scratch_for
from colibri_jax.notation.sizes import round_up

PAGE_BYTES = 4096


@dataclass(frozen=True)
class Sample:
    kind: ExpertKind
    blocks: NDArray[np.uint8]  # `[experts, bytes]`, each on a page of its own.
    experts: HostExperts

    @classmethod
    def of(cls, kind: ExpertKind, count: int, rng: np.random.Generator) -> "Sample":
        """No byte has its bit 6 and all have bit 5, so that any two make a float of a modest size."""
        offsets = np.cumsum([0, *(round_up(packing.nbytes, 64) for packing in kind.packings)])
        blocks = aligned_blocks(count, int(offsets[-1]))
        blocks[:] = np.frombuffer(rng.bytes(blocks.shape[1]), np.uint8) & 0xAB | 0x20
        places = np.tile(np.array([0, *offsets[:3]], np.int32), (count, 1))
        return cls(kind, blocks, describe_experts(kind.packings, places, kind.activation, ()))

    def open(self, access: Access, tokens: int, top_k: int) -> ExpertQueue:
        """With every expert in its slot."""
        count, block_bytes = self.blocks.shape
        scratch = scratch_for([self.kind], count, top_k, tokens, 0 if access.imports else block_bytes)
        queue = ExpertQueue(access, scratch, {block_bytes: count})
        try:
            for slot, block in enumerate(self.blocks):
                queue.fill(0, slot, block)
        except BaseException:
            queue.close()
            raise
        return queue

    def on_device(self, queue: ExpertQueue, x: NDArray[np.float32], chosen: NDArray[np.int32]) -> NDArray[np.float32]:
        return queue.compute(self.kind, self.experts, [(0, slot) for slot in range(len(self.blocks))], x, chosen)

    def on_host(self, instruction_set: str, x: NDArray[np.float32], chosen: NDArray[np.int32]) -> NDArray[np.float32]:
        return compute_on_host(instruction_set, self.experts, list(self.blocks), x, chosen)


def aligned_blocks(count: int, least_bytes: int) -> NDArray[np.uint8]:
    block_bytes = round_up(least_bytes, PAGE_BYTES)
    memory = mmap.mmap(-1, count * block_bytes, flags=mmap.MAP_PRIVATE)
    return np.frombuffer(memory, np.uint8).reshape(count, block_bytes)
