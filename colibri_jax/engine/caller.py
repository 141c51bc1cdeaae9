"""Make a call that may wait for the disk on another thread, so that this one can be interrupted and can cancel it."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Generic, TypeVar

T = TypeVar("T")

LOOK_EVERY_S = 0.02


class _Call(Generic[T]):
    """Waiting for it is one operation on a bare lock, which an interrupt cannot leave half done."""

    result: T
    error: BaseException | None = None

    def __init__(self, function: Callable[[], T]) -> None:
        self.function, self.unfinished = function, threading.Lock()
        self.unfinished.acquire()

    def make(self) -> None:
        try:
            self.result = self.function()
        except BaseException as error:
            self.error = error
        del self.function  # It holds the step's arrays.
        self.unfinished.release()


class Caller:
    """For the thread that holds the turn. A `ThreadPoolExecutor` would refuse work once the main thread has ended."""

    def __init__(self) -> None:
        self.is_busy = False
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="colibri-call", daemon=True)
        self._thread.start()

    def call(self, function: Callable[[], T], meanwhile: Callable[[], None] = lambda: None) -> T:
        """`meanwhile` is called now and then. If it raises, or an interrupt comes, the call goes on."""
        call, self.is_busy = _Call(function), True
        self._calls.put(call.make)
        while not call.unfinished.acquire(timeout=LOOK_EVERY_S):
            meanwhile()
        self.is_busy = False
        if call.error:
            raise call.error
        return call.result

    def wait_until_idle(self) -> None:
        if self.is_busy and self._thread.is_alive():
            self.call(lambda: None)

    def close(self) -> None:
        self._calls.put(None)
        self._thread.join()

    def _serve(self) -> None:
        while make := self._calls.get():
            make()
            del make
