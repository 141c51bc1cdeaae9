"""What the planner tells the tiers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Placement:
    host_hot: tuple[int, ...]  # Blocks that never leave the host tier.
    host_limit_bytes: int  # Hot and cached together. The ledger may leave less.
    device_hot: tuple[int, ...] = ()
    device_limit_bytes: int = 0  # Zero when device and host are one pool.
    needed_bytes: int = 0  # Of the host: hot blocks and the read ring.
    least_bytes: int = 0  # What is left once the machine has asked for everything back. Less, if hot blocks may go.
