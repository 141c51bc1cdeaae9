"""Keep the work of handling requests from slowing the answers that are running."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, Literal, TypeVar

from colibri_jax.serve.failures import ApiError, departure_error

SHARE = 0.04  # Of one core.
BURST_S = 0.02  # This much work may be done before any request has to wait.
REQUEST_S = 0.0005  # About what HTTP itself takes for one.
MOST_WAIT_S = 2.0
LOOK_EVERY_S = 0.05
MOST_WAITING = 64  # Requests that wait for one lane, besides as many as may wait for the batch.

T = TypeVar("T")
Lane = Literal["quick", "slow", "bulk"]


class Pace:
    """The kernels use every core and the engine needs the GIL between them, so any other work stalls a pass.

    While a language model is busy, a new request therefore waits until the work of earlier ones is within its share.
    """

    def __init__(self, is_busy: Callable[[], bool], max_queue: int = 0) -> None:
        self._is_busy, self._most_waiting = is_busy, MOST_WAITING + max_queue
        # One thread each, since the budget has room for one large body to be parsed in a lane.
        self._lanes: dict[Lane, ThreadPoolExecutor] = {
            "quick": ThreadPoolExecutor(1, "colibri-respond"),
            "slow": ThreadPoolExecutor(1, "colibri-prepare"),
            "bulk": ThreadPoolExecutor(1, "colibri-tokenize"),
        }
        self._waiting_counts = dict.fromkeys(self._lanes, 0)
        self._gate = asyncio.Lock()
        self._paid_at = 0.0  # When the work so far will have been within the share.

    async def turn(self, most_wait_s: float = MOST_WAIT_S) -> None:
        """Wait until request handling is back within its share of a core, or for `most_wait_s` at most."""
        with suppress(TimeoutError):
            async with asyncio.timeout(most_wait_s), self._gate:
                while self._is_busy() and (wait_s := self._paid_at - BURST_S / SHARE - time.monotonic()) > 0:
                    await asyncio.sleep(min(wait_s, LOOK_EVERY_S))
        self._charge(REQUEST_S)

    @contextmanager
    def counted(self) -> Iterator[None]:
        """Charge the time spent in the block to request handling."""
        started = time.monotonic()
        try:
            yield
        finally:
            self._charge(time.monotonic() - started)

    async def run(self, work: Callable[[], T]) -> T:
        """Run `work` on another thread, so that the event loop can keep sending streams."""
        return await asyncio.wrap_future(self._lanes["quick"].submit(self.counted()(work)))

    async def prepare(self, work: Callable[[], T], lane: Lane, departure: Callable[[], Awaitable[None]]) -> T:
        """The same for a new request. Its work is dropped if `departure` returns before the work has begun.

        What may be slow, such as a chat template, has a thread of its own, so that it holds nothing else up. So has
        bulk work for an encoder, which paces itself.
        """
        if self._waiting_counts[lane] >= self._most_waiting:
            raise ApiError("Too many requests are waiting to be read. Try again.", status=429, code="queue_full")
        queued = self._lanes[lane].submit(work if lane == "bulk" else self.counted()(work))
        outcome = asyncio.wrap_future(queued)
        left: asyncio.Future[Any] = asyncio.ensure_future(departure())
        self._waiting_counts[lane] += 1
        try:
            await asyncio.wait([outcome, left], return_when=asyncio.FIRST_COMPLETED)
            if queued.cancel():
                raise departure_error()
            return await outcome
        finally:
            left.cancel()
            self._waiting_counts[lane] -= 1

    def _charge(self, work_s: float) -> None:
        now = time.monotonic()
        owed_s = max(self._paid_at - now, 0) + work_s / SHARE
        most_owed_s = BURST_S / SHARE + MOST_WAIT_S
        self._paid_at = now + min(owed_s, most_owed_s) if self._is_busy() else now
