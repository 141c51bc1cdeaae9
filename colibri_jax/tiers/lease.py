"""What the tiers note of the blocks that are asked for: where each is now, and the totals."""

from collections import deque
from dataclasses import dataclass

from colibri_jax.tiers.reads import Read


@dataclass
class Traffic:
    """Running totals. A block that was read ahead for a use still counts as missed."""

    used_bytes: int = 0
    missed_bytes: int = 0
    promoted_bytes: int = 0
    demoted_bytes: int = 0
    evicted_bytes: int = 0
    wasted_bytes: int = 0  # Read ahead for a use that did not come.
    wait_s: float = 0.0


class Lease:
    """The blocks of one `Tiers.fold` that have not been used yet, by how far each has come."""

    def __init__(self, may_stay: bool = False) -> None:
        self.may_stay = may_stay  # Whether the host computes those that the device has no seat for.
        self.waiting: deque[int] = deque()  # For a slot to be read into.
        self.reading: list[Read] = []
        self.staged: deque[int] = deque()  # Pinned in the host tier.
        self.staying: list[int] = []  # The same.
        self.uploading: list[int] = []
        self.ready: list[int] = []  # Pinned in the device tier.
