"""Reads from disk into the host pool's slots."""

import time
from collections.abc import Callable, Iterable

from colibri_jax.tiers.accounts import Accounts
from colibri_jax.tiers.pool import Pool
from colibri_jax.tiers.reads import Need, Read, ReadQueue


class HostReads:
    """Starts reads into claimed slots, and times the waits for them. It has no state of its own."""

    def __init__(self, queue: ReadQueue, host: Pool, accounts: Accounts) -> None:
        self.queue = queue
        self._host, self._accounts = host, accounts

    def start(self, blocks: Iterable[int], need: Need) -> list[Read]:
        """The caller holds `Tiers.lock`, and has claimed a slot for each block."""
        return self.queue.start({block: self._host.memory(block) for block in blocks}, need)

    def stall(self, reads: list[Read], until: Callable[[Iterable[bool]], bool]) -> None:
        """Wait on the driving thread for `any` or `all` of the reads, and charge the time to the last that ended."""
        started = time.perf_counter()
        self.queue.wait(reads, until)
        waited_s = time.perf_counter() - started
        self._accounts.traffic.wait_s += waited_s
        last = max((read for read in reads if read.done), key=lambda read: read.ended_at)
        last.wait_s += waited_s
