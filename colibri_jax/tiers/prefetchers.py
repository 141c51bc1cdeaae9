"""Which experts to read before a layer has asked for them."""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

Chosen = NDArray[np.int32]  # [tokens, top_k]: each token's experts, best first.


class Prefetcher:
    """Prefetches what the look-ahead picks. Subclass it to choose otherwise: a wrong choice costs only time.

    Its methods are called by one thread at a time, the one that runs the model.
    """

    def __init__(self, layers: int, experts: int) -> None:
        self.layers, self.experts = layers, experts

    def record(self, layer: int, chosen: Chosen) -> None:
        """Take note of what a streamed layer's router has picked."""

    def guess(self, layer: int, lookahead: Chosen) -> Iterable[int]:
        """The experts to prefetch for `layer`, surest first. `lookahead` is what its router picks one layer early."""
        return lookahead.T.ravel().tolist()


PREFETCHERS: dict[str, Callable[[int, int], Prefetcher]] = {"lookahead": Prefetcher}
