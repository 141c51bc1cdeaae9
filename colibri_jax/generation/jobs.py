"""What the scheduler takes through passes."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from colibri_jax.engine.engine import Engine
from colibri_jax.engine.feeds import Readout
from colibri_jax.pictures.tokens import pictures_in

REWRITTEN_TOKENS = 8  # At the end of a prompt: the most that a template changes once the prompt is answered.


class Counters(NamedTuple):
    """The clock and the engine's totals. Between two of these lies the work of a job and of the rest of its batch."""

    at: float
    read_bytes: int
    used_bytes: int
    missed_bytes: int

    @classmethod
    def of(cls, engine: Engine) -> "Counters":
        return cls(time.perf_counter(), *engine.tiers.totals)

    def hit_rate_since(self, earlier: "Counters") -> float:
        return 1 - (self.missed_bytes - earlier.missed_bytes) / max(self.used_bytes - earlier.used_bytes, 1)


class Submission:
    """What a scheduler is given. Any thread may `cancel` it. All else is the scheduler's until it `has_ended`."""

    def __init__(self) -> None:
        self.index = 0  # Among the jobs of its request, for taps.
        self.name = ""  # In a trace. The jobs of one request share it.
        self.notify: Callable[[], None] = lambda: None  # When there is a new token, and at the end.
        self.has_ended = False
        self.error: Exception | None = None
        self.began = self.ended = Counters(time.perf_counter(), 0, 0, 0)
        self.asked_at = self.began.at
        self._cancelled = threading.Event()

    def cancel(self) -> None:
        self._cancelled.set()

    @property
    def is_cancelled(self) -> bool:
        return self._cancelled.is_set()

    def finish(self, step: Callable[[], None]) -> None:
        """Once it is submitted: call its scheduler's `step` until it has ended, and raise its error if it has one."""
        while not self.has_ended:
            step()
        if self.error:
            raise self.error

    def end(self, now: Counters) -> None:
        self.ended, self.has_ended = now, True
        self.notify()


class Job(Submission, ABC):
    """Work on one sequence. The scheduler computes whatever the sequence lacks of `tokens`, then calls `advance`."""

    def __init__(self, prompt: Sequence[int]) -> None:
        super().__init__()
        self.prompt, self.pictures = prompt, pictures_in(prompt)
        self.tokens = list(map(int, prompt) if self.pictures else prompt)  # A cache that keeps these keeps no picture.
        self.reusable = len(prompt) - 1  # The tokens that may come from a cache. The last is needed for its logits.
        # Where a snapshot is worth keeping for the conversation's next turn.
        self.snapshot_length = len(prompt) - REWRITTEN_TOKENS
        # Likewise for its next question, where the template changes more, and for other conversations. 0 if unknown.
        self.round_length = self.preamble_length = 0
        self.cached_tokens = 0
        self.is_decoding = False

    def is_ready(self, wait_s: float) -> bool:
        """Whether `advance` could run without waiting for another process. It may wait so long for that."""
        return True

    @abstractmethod
    def readout(self, start: int, stop: int) -> Readout:
        """Where the logits of a pass over `tokens[start:stop]` go. A pass that failed may be asked for again."""

    @abstractmethod
    def advance(self, now: Counters) -> int | None:
        """Change `tokens`, and give how many of the sequence's still hold; or None if the work is done."""
