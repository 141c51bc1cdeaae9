"""Share the engine's thread between a server's models."""

import time
from collections.abc import Callable, Sequence
from typing import Protocol


class Steps(Protocol):
    """Any kind of scheduler."""

    @property
    def has_work(self) -> bool: ...

    def step(self) -> None: ...


class Turns:
    """Those that have work get equal time, however long their steps are. A step is never interrupted."""

    def __init__(self, schedulers: Sequence[Steps], clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._ahead_s = dict.fromkeys(schedulers, 0.0)  # Of the one that has had least. Being idle saves up nothing.

    def step(self) -> bool:
        """Whether any had work."""
        ahead_s = self._ahead_s
        if not (busy := [scheduler for scheduler in ahead_s if scheduler.has_work]):
            return False
        chosen, started = min(busy, key=ahead_s.__getitem__), self._clock()
        chosen.step()
        ahead_s[chosen] += self._clock() - started
        least_s = min(ahead_s[scheduler] for scheduler in ahead_s if scheduler is chosen or scheduler.has_work)
        self._ahead_s = {scheduler: max(each_s - least_s, 0) for scheduler, each_s in ahead_s.items()}
        return True
