"""Keep a step's activations within the memory that the plan gave them."""

import contextlib
from collections.abc import Callable, Iterator

from colibri_jax.kernels.backend import Backend
from colibri_jax.machine.memory import rss_bytes, trim_heap
from colibri_jax.plan.footprint import BUCKETS, bucket, call_bytes, decoding_scratch_bytes, scratch_bytes
from colibri_jax.settings.schema import Settings
from colibri_jax.store.outline import Outline
from colibri_jax.tiers.tiers import Tiers


class Scratch:
    """A decoding pass's scratch, draft tokens included, is held for good. A longer step borrows from the cache."""

    def __init__(self, outline: Outline, backend: Backend, settings: Settings, context: int, tiers: Tiers) -> None:
        self._tiers = tiers
        self._step_bytes = {size: scratch_bytes(outline, backend, settings, context, size) for size in BUCKETS}
        self._call_bytes = {size: call_bytes(outline, size) for size in BUCKETS}
        self._held_bytes = decoding_scratch_bytes(outline, backend, settings, context)
        tiers.draw("scratch", self._held_bytes)

    def recover(self) -> None:
        """After an interrupt, which may have come between a loan and its return."""
        with self._tiers.lock:
            self._tiers.ledger.settle("scratch", self._held_bytes)

    @contextlib.contextmanager
    def lend(self, tokens: int) -> Iterator[Callable[[], None]]:
        """Gives a function to call between layers.

        XLA takes aligned buffers from the heap for every call, and glibc seldom fits one into the hole that the last
        has left: unchecked, a step grew to three times its live size. Trimming the heap costs page faults, so it is
        done only when the next call might not fit.
        """
        size, ledger = bucket(tokens), self._tiers.ledger
        if (borrowed_bytes := self._step_bytes[size] - self._held_bytes) <= 0:
            yield lambda: None
            return
        self._tiers.draw("scratch", borrowed_bytes)
        # The cache may grow meanwhile, so the process's size counts together with what the ledger has left.
        most_bytes = rss_bytes() + ledger.free_bytes + borrowed_bytes - self._call_bytes[size]

        def tidy_heap() -> None:
            if rss_bytes() + ledger.free_bytes > most_bytes:
                trim_heap()

        try:
            yield tidy_heap
        finally:
            trim_heap()
            self._tiers.repay("scratch", borrowed_bytes)
