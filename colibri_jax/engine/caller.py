"""Make a call that may wait for the disk on another thread, so that this one can be interrupted and can cancel it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

LOOK_EVERY_S = 0.02


class Caller:
    """For the thread that holds the turn. A `ThreadPoolExecutor` would refuse work once the main thread has ended."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="colibri-call", daemon=True)
        self._thread.start()
        self.is_busy = False

    def start(self, function: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self.is_busy = True
        self._calls.put((function, future))
        return future

    def wait(self, future: Future[T], meanwhile: Callable[[], None] = lambda: None) -> T:
        """`meanwhile` is called now and then, and may raise."""
        while not future.done():
            with suppress(TimeoutError):
                future.exception(LOOK_EVERY_S)
            if not future.done():
                meanwhile()
        self.is_busy = False
        return future.result()

    def wait_until_idle(self) -> None:
        """An interrupt may have left a call running."""
        if self.is_busy and self._thread.is_alive():
            self.wait(self.start(lambda: None))

    def close(self) -> None:
        self._calls.put(None)
        self._thread.join()

    def _serve(self) -> None:
        while call := self._calls.get():
            function, future = call
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)
            del call, function, future  # They hold the step's arrays.
