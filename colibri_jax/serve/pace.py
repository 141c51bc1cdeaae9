"""Keep the work of handling requests from slowing the answers that are running."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

SHARE = 0.05  # Of one core.
BURST_S = 0.05  # Of work that never waits.
MOST_WAIT_S = 2.0

T = TypeVar("T")


class Pace:
    """The kernels use every core and the engine needs the GIL between them, so any other work stalls a pass.

    While the engine is busy, new requests therefore wait until the server's own threads are within their share.
    """

    def __init__(self, is_busy: Callable[[], bool]) -> None:
        self._is_busy = is_busy
        self._worker = ThreadPoolExecutor(1, "colibri-prepare")  # One, so that one body at a time is parsed.
        self._gate = asyncio.Lock()
        self._worked_s = self._counted_s = self._debt_s = self._counted_at = 0.0

    async def turn(self) -> None:
        async with self._gate:
            while self._is_busy() and (wait_s := (self._debt() - BURST_S) / SHARE) > 0:
                await asyncio.sleep(min(wait_s + 0.001, 0.05))
            if not self._is_busy():
                self._debt()
                self._debt_s = 0

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        """Away from the event loop, which streams need."""

        def timed() -> T:
            started = time.perf_counter()
            try:
                return work(*arguments)
            finally:
                self._worked_s += time.perf_counter() - started

        return await asyncio.get_running_loop().run_in_executor(self._worker, timed)

    def _debt(self) -> float:
        now, spent_s = time.perf_counter(), time.thread_time() + self._worked_s
        owed = max(self._debt_s - SHARE * (now - self._counted_at), 0) + spent_s - self._counted_s
        self._debt_s, self._counted_s, self._counted_at = min(owed, BURST_S + SHARE * MOST_WAIT_S), spent_s, now
        return self._debt_s
