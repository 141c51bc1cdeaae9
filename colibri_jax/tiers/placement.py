"""What the planner tells the tiers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from colibri_jax.kernels.vulkan.queue import Access
from colibri_jax.kernels.vulkan.scratch import Scratch


class VulkanPlacement(NamedTuple):
    access: Access
    scratch: Scratch


@dataclass(frozen=True)
class DevicePlacement:
    hot: tuple[int, ...]  # Blocks that never leave the device.
    ring: Mapping[int, int]  # By block size, the number of slots that the other blocks pass through.
    cache_slots: Mapping[int, int]  # By block size, the number of slots that the hottest of those keep.
    upload_bytes: int  # The most that may be on its way to these slots, which takes memory of its own.
    vulkan: VulkanPlacement | None = None  # With it, the device has experts alone, and the host computes the rest.

    @property
    def cache_bytes(self) -> int:
        return sum(size * count for size, count in self.cache_slots.items())

    @property
    def slot_bytes(self) -> int:
        """Of the cache and the ring."""
        return self.cache_bytes + sum(size * count for size, count in self.ring.items())


@dataclass(frozen=True)
class Placement:
    host_hot: tuple[int, ...]  # Blocks that never leave the host tier.
    host_limit_bytes: int  # The limit on hot and cached blocks together. The ledger may leave less.
    device: DevicePlacement | None = None  # None when device and host are one pool.
    needed_bytes: int = 0  # What the host's hot blocks and read ring take.
    least_bytes: int = 0  # The floor under memory pressure. It is below `needed_bytes` if hot blocks may go.

    @property
    def device_hot(self) -> tuple[int, ...]:
        return self.device.hot if self.device else ()
