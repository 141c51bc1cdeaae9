"""Which layers a count of hot layers stands for, so that a smaller count never takes more memory."""

from collections.abc import Callable, Sequence
from typing import NamedTuple


class Rung(NamedTuple):
    """One count of hot layers."""

    layers: Sequence[int]
    nbytes: int  # For the weights: hot blocks, ring and cache.


def spread(count: int, among: int) -> list[int]:
    """`count` of the indices below `among`, evenly apart, so that reads have compute to hide behind."""
    return [index * among // count for index in range(count)]


def ladder(layers: int, least_count: int, bytes_for: Callable[[Sequence[int]], int]) -> list[Rung]:
    """From all layers down to `least_count` of them. No rung takes more than the one above.

    Layers differ in size, as where only every other has experts, so an even spread of fewer may be larger. Such a rung
    is the one above less a layer. If that layer would then enlarge the ring by more than its own size, the ring is cut.
    """
    rungs = [Rung(range(layers), bytes_for(range(layers)))]
    for count in reversed(range(least_count, layers)):
        above, hot = rungs[-1], spread(count, layers)
        if (nbytes := bytes_for(hot)) > above.nbytes:
            hot = _without_most_crowded(above.layers, layers)
            nbytes = min(bytes_for(hot), above.nbytes)
        rungs.append(Rung(hot, nbytes))
    return rungs


def _without_most_crowded(hot: Sequence[int], layers: int) -> list[int]:
    """Drops the layer whose neighbours are nearest to each other. The last layer's next is the next token's first."""
    around = [hot[-1] - layers, *hot, hot[0] + layers]
    crowded = min(range(len(hot)), key=lambda place: around[place + 2] - around[place])
    return [*hot[:crowded], *hot[crowded + 1 :]]
