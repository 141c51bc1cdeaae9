"""What the planner tells the tiers."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class DevicePlacement:
    hot: tuple[int, ...]  # Blocks that never leave the device.
    ring: Mapping[int, int]  # By block size, the number of slots that the other blocks pass through.
    cache_slots: Mapping[int, int]  # By block size, the number of slots that the hottest of those keep.
    upload_bytes: int  # The most that may be on its way to these slots, which takes memory of its own.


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
