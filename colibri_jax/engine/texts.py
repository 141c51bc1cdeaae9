"""What an encoder's step is given, and how its tokens' states are pooled."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibri_jax.models.encoders.tasks import Pooling

Rows = NDArray[np.float32]
Span = tuple[int, int]  # The first token, and the one after the last.


class Text(NamedTuple):
    """One whole input."""

    tokens: Sequence[int]
    marks: NDArray[np.int32] | None = None  # `[tokens, config.mark_count]`. None for zeros.
    spans: Sequence[Span] = ()  # Each is pooled, and gives one row of the outputs. There are no more than tokens.
    place: int = 0  # In the caller's batch, for taps.


def _weighted_mean(states: Rows, first: int) -> NDArray[np.floating]:
    """A token weighs as much as its place in the text, counted from 1."""
    weights = np.arange(first + 1, first + 1 + len(states), dtype=np.float32)
    return (states * weights[:, None]).sum(axis=0) / weights.sum()


# Each adds a span's rows one after another, so the result does not depend on where in a step they lie.
_POOLINGS: dict[Pooling, Callable[[Rows, int], NDArray[np.floating]]] = {
    "cls": lambda states, first: states[0],
    "lasttoken": lambda states, first: states[-1],
    "max": lambda states, first: states.max(axis=0),
    "mean": lambda states, first: states.sum(axis=0) / len(states),
    "mean_sqrt_len_tokens": lambda states, first: states.sum(axis=0) / len(states) ** 0.5,
    "weightedmean": _weighted_mean,
}


def pool(states: Rows, texts: Sequence[Text], poolings: Sequence[Pooling], row_count: int) -> Rows:
    """A row for each span of each text, padded to `row_count`."""
    pooled = np.zeros((row_count, len(poolings), states.shape[1]), np.float32)
    rows, text_start = iter(pooled), 0
    for text in texts:
        for (start, stop), row in zip(text.spans, rows, strict=False):
            for part, pooling in zip(row, poolings, strict=True):
                part[:] = _POOLINGS[pooling](states[text_start + start : text_start + stop], start)
        text_start += len(text.tokens)
    return pooled.reshape(row_count, -1)
