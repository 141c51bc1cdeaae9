"""Keep a step's activations within the memory that the plan gave them."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

from colibri_jax.kernels.backend import Backend
from colibri_jax.machine.memory import rss_bytes, trim_heap
from colibri_jax.models.encoders.family import EncoderConfig
from colibri_jax.notation.sizes import MIB
from colibri_jax.plan.footprint import bucket, call_bytes, decoding_scratch_bytes, scratch_bytes
from colibri_jax.settings.schema import Settings
from colibri_jax.store.outline import Outline
from colibri_jax.tiers.tiers import Tiers

WORTH_TRIMMING_BYTES = MIB  # Growth since a trim that did not bring the process under its bound.


class _Loan(NamedTuple):
    borrowed_bytes: int
    most_bytes: int  # Past this, the heap is trimmed.


class Scratch:
    """A decoding pass's scratch, draft tokens included, is held for good. A longer step borrows from the cache.

    An encoder's steps are many and short, so its loan stands from one to the next of the same size, until `settle`.
    """

    def __init__(self, outline: Outline, backend: Backend, settings: Settings, context: int, tiers: Tiers) -> None:
        self._tiers = tiers
        self._step_bytes = cache(partial(scratch_bytes, outline, backend, settings, context))
        self._call_bytes = cache(partial(call_bytes, outline))
        self._held_bytes = decoding_scratch_bytes(outline, backend, settings, context)
        self._keeps_loans = isinstance(outline.config, EncoderConfig)
        self._loan: _Loan | None = None
        tiers.draw("scratch", self._held_bytes)

    def settle(self) -> None:
        """Give back what the last step borrowed, if that is still out."""
        loan, self._loan = self._loan, None
        if loan:
            trim_heap()
            self._tiers.repay("scratch", loan.borrowed_bytes)

    def recover(self) -> None:
        """After an interrupt, which may have come between a loan and its return."""
        self._loan = None
        trim_heap()
        with self._tiers.lock:
            self._tiers.ledger.settle("scratch", self._held_bytes)

    def lend(self, tokens: int) -> contextlib.AbstractContextManager[Callable[[], None]]:
        """For a step of so many tokens."""
        return self.lend_bytes(self._step_bytes(bucket(tokens)), self._call_bytes(bucket(tokens)))

    @contextlib.contextmanager
    def lend_bytes(self, nbytes: int, call_bytes: int) -> Iterator[Callable[[], None]]:
        """Gives a function to call between layers.

        XLA takes aligned buffers from the heap for every call, and glibc seldom fits one into the hole that the last
        has left: unchecked, a step grew to three times its live size. Trimming the heap costs page faults, so it is
        done only when the next call might not fit.
        """
        borrowed_bytes, ledger = nbytes - self._held_bytes, self._tiers.ledger
        if self._loan and self._loan.borrowed_bytes != borrowed_bytes:
            self.settle()
        if borrowed_bytes <= 0:
            yield lambda: None
            return
        if not self._loan:
            self._tiers.draw("scratch", borrowed_bytes)
            # The cache may grow meanwhile, so the process's size counts together with what the ledger has left.
            most_bytes = rss_bytes() + ledger.free_bytes + borrowed_bytes - call_bytes
            self._loan = _Loan(borrowed_bytes, most_bytes)
        loan = self._loan

        most_bytes = loan.most_bytes

        def tidy_heap() -> None:
            nonlocal most_bytes
            if rss_bytes() + ledger.free_bytes > most_bytes:
                trim_heap()
                most_bytes = max(loan.most_bytes, rss_bytes() + ledger.free_bytes + WORTH_TRIMMING_BYTES)

        try:
            yield tidy_heap
        finally:
            if self._keeps_loans:
                tidy_heap()
            else:
                self.settle()
