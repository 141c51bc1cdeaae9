"""Limit how long a model reasons."""

import numpy as np
from numpy.typing import NDArray

from colibri_jax.generation.sampling import Constraint


class ThoughtBudget:
    """A `Constraint` that ends the reasoning once the answer has `budget` tokens, within what `inner` allows."""

    def __init__(
        self, budget: int, ends: tuple[int | None, int], is_thinking: bool, inner: Constraint | None, vocabulary: int
    ) -> None:
        self._left, self._is_thinking, self._inner = budget, is_thinking, inner
        self._opening, self._end = ends
        self._all = np.ones(vocabulary, np.bool_)

    def allowed(self) -> NDArray[np.bool_]:
        allowed = self._inner.allowed() if self._inner else self._all
        is_over = self._is_thinking and self._left <= 0 and allowed[self._end]
        return np.arange(len(allowed)) == self._end if is_over else allowed

    def accept(self, token: int) -> None:
        self._left -= 1
        self._is_thinking = token == self._opening or (self._is_thinking and token != self._end)
        if self._inner:
            self._inner.accept(token)

    def is_ready(self, wait_s: float) -> bool:
        return self._inner is None or self._inner.is_ready(wait_s)

    def close(self) -> None:
        if self._inner:
            self._inner.close()
