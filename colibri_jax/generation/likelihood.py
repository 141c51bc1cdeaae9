"""Log-probabilities from logits that come a block at a time and are not kept."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibri_jax.engine.feeds import Indices, Logits
from colibri_jax.errors import ModelError


class Top(NamedTuple):
    """The likeliest tokens at one place, best first."""

    ids: NDArray[np.intp]
    logprobs: NDArray[np.float64]


def require_finite(values: NDArray[np.floating] | float) -> None:
    if not np.isfinite(values).all():
        raise ModelError("The model's logits are not finite numbers. Its weights are damaged or badly quantized.")


def largest(values: NDArray[np.floating], count: int) -> Indices:
    """The indices of the `count` largest values, ascending, without a full sort."""
    return np.arange(len(values)) if count >= len(values) else np.sort(np.argpartition(values, -count)[-count:])


def likeliest(values: NDArray[np.floating], count: int) -> Indices:
    """The same, best first."""
    best = largest(values, count)
    return best[np.argsort(-values[best], kind="stable")]


class Likelihood:
    """The log-probability of a target token at each place, and the `top` likeliest there."""

    def __init__(self, targets: Sequence[int], top: int = 0) -> None:
        self._targets = np.array(targets, np.intp)
        self._picked, self._log_sums = np.zeros(len(targets)), np.full(len(targets), -np.inf)
        self._top_ids, self._top_logits = np.zeros((len(targets), top), np.intp), np.full((len(targets), top), -np.inf)

    def reset(self, places: Indices) -> None:
        self._log_sums[places] = self._top_logits[places] = -np.inf

    def take(self, places: Indices, first: int, logits: Logits) -> None:
        columns = self._targets[places] - first
        here = np.flatnonzero((columns >= 0) & (columns < logits.shape[1]))
        self._picked[places[here]] = logits[here, columns[here]]
        if self._top_ids.size:
            for place, row in zip(places, logits, strict=True):  # One by one, since an index is twice a logit's size.
                self._keep_best(place, first, row)
        logits -= (peaks := logits.max(axis=1, keepdims=True))
        sums = np.exp(logits, out=logits).sum(axis=1, dtype=np.float64)
        self._log_sums[places] = np.logaddexp(self._log_sums[places], peaks[:, 0] + np.log(sums))

    @property
    def logprobs(self) -> NDArray[np.float64]:
        return self._picked - self._log_sums

    @property
    def log_sums(self) -> NDArray[np.float64]:
        """At each place. A logit less this is a log-probability."""
        return self._log_sums

    def top(self, place: int | Indices) -> Top:
        return Top(self._top_ids[place], self._top_logits[place] - self._log_sums[place, None])

    def _keep_best(self, place: int, first: int, row: Logits) -> None:
        new = likeliest(row, count := self._top_ids.shape[1])
        ids, logits = np.append(self._top_ids[place], first + new), np.append(self._top_logits[place], row[new])
        kept = np.lexsort((ids, -logits))[:count]
        self._top_ids[place], self._top_logits[place] = ids[kept], logits[kept]
