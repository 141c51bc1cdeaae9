"""Draft tokens: cheap predictions of the tokens that come next."""

from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple, Protocol

import numpy as np
from jax import Array
from numpy.typing import NDArray

from colibri_jax.engine.cache import Snapshot
from colibri_jax.engine.engine import Engine
from colibri_jax.engine.feeds import Feed
from colibri_jax.generation.sequences import keep_shared
from colibri_jax.pictures.tokens import FIRST_ID

LONGEST_MATCH = 8


class DraftToken(NamedTuple):
    token: int
    level: int  # How sure its drafter is: an index into that drafter's chances.


# The chance that a draft token of each level is right, until a run shows better.
LOOKUP_CHANCES = (0.15, 0.3, 0.45, 0.6, 0.7, 0.75, 0.8, 0.9)
DRAFT_CHANCES = (0.25, 0.45, 0.65, 0.8, 0.95)


def look_up(tokens: Sequence[int], count: int) -> list[DraftToken]:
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
    following = takewhile(lambda token: token < FIRST_ID, following)  # A picture cannot be an answer.
    return [DraftToken(token, min(length + index, LONGEST_MATCH) - 1) for index, token in enumerate(following)]


def likeliest(logits: NDArray[np.float32]) -> DraftToken:
    """Its level is the fifth that its probability lies in."""
    token = int(logits.argmax())
    probability = np.nan_to_num(1 / np.exp(logits - logits[token]).sum())
    return DraftToken(token, min(int(probability * len(DRAFT_CHANCES)), len(DRAFT_CHANCES) - 1))


class Drafter(Protocol):
    """Drafts with an engine of its own."""

    engine: Engine
    chances: Sequence[float]

    def see(self, tokens: Sequence[int], start: int, stop: int, hidden: Array) -> None:
        """The model has computed `tokens[start:stop]` alone, and these were its last hidden states."""

    def catch_up(self, tokens: Sequence[int], report: Callable[[float], None]) -> None:
        """Before `drafts`, do the work that is not to count as their cost. `report` may raise to cancel."""

    def drafts(self, tokens: Sequence[int]) -> Iterator[DraftToken]:
        """The tokens that it expects after these. Each takes one pass, when it is asked for."""


class DraftModel:
    """A small model with the same tokenizer, whose likeliest tokens are the drafts."""

    chances: Sequence[float] = DRAFT_CHANCES

    def __init__(self, engine: Engine, vocabulary: int) -> None:
        own_vocabulary = engine.store.outline.config.vocabulary
        self.engine, self._sequence = engine, engine.cache.open()
        self._logits = np.empty((1, own_vocabulary), np.float32)
        # One family's models pad their vocabularies differently.
        self._shared_vocabulary = min(own_vocabulary, vocabulary)

    def see(self, tokens: Sequence[int], start: int, stop: int, hidden: Array) -> None:
        """It needs only the tokens."""

    def catch_up(self, tokens: Sequence[int], report: Callable[[float], None]) -> None:
        """Compute whatever is new in `tokens`, but for the last few, which go with the first draft's pass."""
        known = self._within_vocabulary(tokens[:-2])
        if 0 < len(known) < self.engine.plan.context:
            new = known[keep_shared(self.engine, self._sequence, known) :]
            self.engine.feed([Feed(self._sequence, new, self._logits[:0])], report)

    def drafts(self, tokens: Sequence[int]) -> Iterator[DraftToken]:
        known = self._within_vocabulary(tokens)
        new = known[keep_shared(self.engine, self._sequence, known[:-1]) :]
        self._sequence.snapshots_due = {Snapshot.DRAFT: len(known)}
        while len(self._sequence.tokens) + len(new) <= self.engine.plan.context:
            self.engine.feed([Feed(self._sequence, new, self._logits)], lambda done: None)
            yield (draft := likeliest(self._logits[0, : self._shared_vocabulary]))
            new = [draft.token]

    def _within_vocabulary(self, tokens: Sequence[int]) -> list[int]:
        return np.minimum(np.asarray(tokens, np.int64), self._shared_vocabulary - 1).tolist()
