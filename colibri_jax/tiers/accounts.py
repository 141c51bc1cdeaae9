"""The running totals of what the tiers move, and the trace's events for it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from colibri_jax.tiers.reads import Read
from colibri_jax.tiers.trace import Tracer


@dataclass
class Traffic:
    """Running totals, which any thread may read. A block that was prefetched for a use still counts as missed.

    `evicted_bytes` and `wasted_bytes` are written by any holder of `Tiers.lock`, and the rest by the driving thread.
    """

    used_bytes: int = 0
    missed_bytes: int = 0
    promoted_bytes: int = 0
    demoted_bytes: int = 0
    evicted_bytes: int = 0
    wasted_bytes: int = 0  # Prefetched for a use that did not come.
    wait_s: float = 0.0


class Accounts:
    """Enters each movement of a block in the totals and in the trace.

    Callers hold `Tiers.lock`, though `filled` needs none. Only the driving thread suspends it or sets `tracer`.
    """

    def __init__(self, sizes: Sequence[int], traffic: Traffic) -> None:
        self._sizes = sizes
        self.traffic = traffic
        self.tracer: Tracer | None = None

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Count and trace nothing. The totals stay as they are for the threads that read them meanwhile."""
        traffic, tracer = self.traffic, self.tracer
        try:
            self.traffic, self.tracer = Traffic(), None
            yield
        finally:
            self.traffic, self.tracer = traffic, tracer

    def promoted(self, block: int) -> None:
        self.traffic.promoted_bytes += self._sizes[block]
        if self.tracer:
            self.tracer.moved("promote", block, "device")

    def demoted(self, block: int) -> None:
        self.traffic.demoted_bytes += self._sizes[block]
        if self.tracer:
            self.tracer.moved("demote", block, "host")

    def evicted(self, block: int, tier: str = "host") -> None:
        self.traffic.evicted_bytes += self._sizes[block]
        if self.tracer:
            self.tracer.moved("evict", block, tier)

    def filled(self, read: Read) -> None:
        """A read was made to load hot blocks or to fill the cache."""
        if self.tracer and read.nbytes:
            self.tracer.read("fill", read)

    def wasted(self, read: Read) -> None:
        """A read was made for a use that did not come."""
        self.traffic.wasted_bytes += read.nbytes
        if self.tracer and read.nbytes:
            self.tracer.read("unused", read)
