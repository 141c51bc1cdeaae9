"""The lock that says which thread may use an engine."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from colibri_jax.errors import ColibriError


class CancelledError(Exception):
    """What a callback raises between two layers to end a step. The engine's books are in order there."""


class Turn:
    """Any other exception, such as Ctrl-C, may leave the books half kept. The next turn then starts with `recover`."""

    def __init__(self, recover: Callable[[], None]) -> None:
        # For code that may run within a turn or outside one, and that tidies up after itself.
        self.lock = threading.RLock()
        self._recover = recover
        self._needs_recovery = False

    @property
    def is_mine(self) -> bool:
        # A note of the owner, kept beside the lock, could be left wrong by an interrupt.
        return self.lock._is_owned()  # type: ignore[attr-defined]

    @contextmanager
    def take(self) -> Iterator[None]:
        if self.is_mine:
            raise ColibriError("A model cannot be used from within its own pass, as by after_layer or progress.")
        with self.lock:
            if self._needs_recovery:
                self._recover()
            self._needs_recovery = True
            try:
                yield
            except CancelledError:
                self._needs_recovery = False
                raise
            self._needs_recovery = False

    def run_if_free(self, action: Callable[[], None]) -> None:
        if not self.lock.acquire(blocking=False):
            return
        try:
            if self._needs_recovery:
                self._recover()
                self._needs_recovery = False
            action()
        finally:
            self.lock.release()
