"""What passes between the shards of a model: a layer's tokens one way, and their experts' outputs the other."""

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
    next_picks: NDArray[np.int32] | None  # What the next layer's router picks one layer early, for prefetching.


class Done(NamedTuple):
    """The results of several shards add up exactly: each output is one shard's, and zero in the others."""

    bits: NDArray[np.int32]  # Of the outputs, `[tokens, top_k, width]`. As floats, a sum would lose the sign of a zero.
    traffic: NDArray[np.int64]  # The bytes read, used and missed since the last result.


class Peer(Protocol):
    def __call__(self, work: Work) -> Future[Done]: ...

    def close(self) -> None: ...


class OtherDevice:
    """A shard in this process, which works on a thread of its own."""

    def __init__(self, compute: Callable[[Work], Done], close: Callable[[], None]) -> None:
        self._compute, self._close, self._thread = compute, close, ThreadPoolExecutor(1, "colibri-shard")

    def __call__(self, work: Work) -> Future[Done]:
        return self._thread.submit(self._compute, work)

    def close(self) -> None:
        self._thread.shutdown()
        self._close()
