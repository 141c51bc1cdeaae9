"""What the planner tells the tiers."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class DevicePlacement:
    hot: tuple[int, ...]  # Blocks that never leave the device.
    ring: Mapping[int, int]  # For each size of the other blocks: slots that they pass through,
    cache_slots: Mapping[int, int]  # and slots for the hottest of them.
    upload_bytes: int  # The most that may be on its way to these slots, which takes memory of its own.


@dataclass(frozen=True)
class Placement:
    host_hot: tuple[int, ...]  # Blocks that never leave the host tier.
    host_limit_bytes: int  # Hot and cached together. The ledger may leave less.
    device: DevicePlacement | None = None  # None when device and host are one pool.
    needed_bytes: int = 0  # Of the host: hot blocks and the read ring.
    least_bytes: int = 0  # What is left once the machine has asked for everything back. Less, if hot blocks may go.

    @property
    def device_hot(self) -> tuple[int, ...]:
        return self.device.hot if self.device else ()
