"""What passes between the shares of a model: a layer's tokens one way, and their experts' outputs the other."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray


class Work(NamedTuple):
    """Its arrays are padded to the step's bucket."""

    layer: int
    tokens: int
    x: NDArray[np.float32]
    picks: NDArray[np.int32]
    guess: NDArray[np.int32] | None  # At the next layer's picks.


class Done(NamedTuple):
    """Those of several shares add up, and the sum is exact: each output is one share's, and zero for the others."""

    bits: NDArray[np.int32]  # Of the outputs, `[tokens, top_k, width]`. As floats, a sum would lose the sign of a zero.
    traffic: NDArray[np.int64]  # The bytes read, used and missed since the last.


class Peer(Protocol):
    def __call__(self, work: Work) -> Future[Done]: ...

    def close(self) -> None: ...


class OtherDevice:
    """A share in this process, which works on a thread of its own."""

    def __init__(self, compute: Callable[[Work], Done], close: Callable[[], None]) -> None:
        self._compute, self._close, self._thread = compute, close, ThreadPoolExecutor(1, "colibri-share")

    def __call__(self, work: Work) -> Future[Done]:
        return self._thread.submit(self._compute, work)

    def close(self) -> None:
        self._thread.shutdown()
        self._close()
