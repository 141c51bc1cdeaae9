"""Cheap guesses at the tokens that come next."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from colibri_jax.engine.cache import GUESS
from colibri_jax.engine.engine import Engine
from colibri_jax.engine.feeds import Feed

LONGEST_MATCH = 8


class Guess(NamedTuple):
    token: int
    level: int  # How sure its drafter is: an index into that drafter's chances.


# The chance that a guess of each level is right, until a run shows better.
LOOKUP_CHANCES = (0.15, 0.3, 0.45, 0.6, 0.7, 0.75, 0.8, 0.9)
DRAFT_CHANCES = (0.25, 0.45, 0.65, 0.8, 0.95)


def look_up(tokens: Sequence[int], count: int) -> list[Guess]:
    """What followed the longest earlier match of the text's end, the latest of several. A longer match is surer."""
    text = np.asarray(tokens)
    ends, length = np.flatnonzero(text[:-1] == text[-1]), 1
    if not len(ends):
        return []
    while length < min(LONGEST_MATCH, len(text)):
        longer = ends[(ends >= length) & (text[ends - length] == text[-1 - length])]
        if not len(longer):
            break
        ends, length = longer, length + 1
    following = np.resize(text[ends[-1] + 1 :], count).tolist()  # A text that runs into its own end repeats itself.
    return [Guess(token, min(length + index, LONGEST_MATCH) - 1) for index, token in enumerate(following)]


class DraftModel:
    """A small model with the same tokenizer, which guesses its own likeliest tokens."""

    def __init__(self, engine: Engine, vocabulary: int) -> None:
        own = engine.store.outline.config.vocabulary
        self.engine, self._sequence = engine, engine.cache.open()
        self._logits = np.empty((1, own), np.float32)
        self._shared = min(own, vocabulary)  # One family's models pad their vocabularies differently.

    def catch_up(self, tokens: Sequence[int], report: Callable[[float], None]) -> None:
        """Compute whatever is new in `tokens`, but for the last few, which the first guess takes along."""
        known = self._own(tokens[:-2])
        if 0 < len(known) < self.engine.plan.context:
            new = known[self.engine.keep(self._sequence, known) :]
            self.engine.feed([Feed(self._sequence, new, self._logits[:0])], report)

    def guesses(self, tokens: Sequence[int]) -> Iterator[Guess]:
        """Each takes one pass, when it is asked for."""
        known = self._own(tokens)
        new = known[self.engine.keep(self._sequence, known[:-1]) :]
        self._sequence.marks = {GUESS: len(known)}
        while len(self._sequence.tokens) + len(new) <= self.engine.plan.context:
            self.engine.feed([Feed(self._sequence, new, self._logits)], lambda done: None)
            scores = self._logits[0, : self._shared]
            new = [int(scores.argmax())]
            sureness = np.nan_to_num(1 / np.exp(scores - scores[new[0]]).sum())
            yield Guess(new[0], min(int(sureness * len(DRAFT_CHANCES)), len(DRAFT_CHANCES) - 1))

    def _own(self, tokens: Sequence[int]) -> list[int]:
        return np.minimum(np.asarray(tokens, np.int64), self._shared - 1).tolist()
