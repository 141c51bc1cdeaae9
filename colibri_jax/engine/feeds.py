"""What a step is given, what it carries, and where its logits go."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from jax import Array
from numpy.typing import NDArray

from colibri_jax.engine.cache import CachedSequence
from colibri_jax.engine.pictures import Overlay
from colibri_jax.kernels.operands import Batch
from colibri_jax.models.family import Carry

Logits = NDArray[np.float32]
Hidden = NDArray[np.float32]  # The last hidden states of some tokens, as an MTP layer takes them.
Indices = NDArray[np.intp]


class Readout(NamedTuple):
    """The logits after the tokens at `rows` go to `take(places, first_token_id, logits)`, a block at a time."""

    rows: Indices
    places: Indices
    take: Callable[[Indices, int, Logits], None]

    @classmethod
    def into(cls, logits: Logits, rows: Sequence[int] | Indices) -> Self:
        def take(places: Indices, first: int, part: Logits) -> None:
            logits[places, first : first + part.shape[1]] = part

        return cls(np.array(rows, np.intp), np.arange(len(rows)), take)

    def within(self, start: int, stop: int) -> "Readout":
        """For a feed of the tokens from `start` to `stop`."""
        inside = (start <= self.rows) & (self.rows < stop)
        return Readout(self.rows[inside] - start, self.places[inside], self.take)


class Feed(NamedTuple):
    """New tokens for one sequence. An array as `logits` is filled with those of the last ones."""

    sequence: CachedSequence
    tokens: Sequence[int]
    logits: Logits | Readout

    @property
    def readout(self) -> Readout:
        if isinstance(self.logits, Readout):
            return self.logits
        return Readout.into(self.logits, range(len(self.tokens) - len(self.logits), len(self.tokens)))


@dataclass(slots=True)
class Pass:
    """A step on its way through the layers."""

    batch: Batch
    count: int  # Of its tokens, without the padding.
    carry: Carry
    expert_outputs: Array  # `[tokens, top_k, width]`. Each routed layer fills this one buffer again.
    overlay: Overlay | None = None


def in_chunks(feeds: Sequence[Feed], chunk_tokens: int) -> list[list[Feed]]:
    """The same work as steps of at most `chunk_tokens` tokens."""
    steps: list[list[Feed]] = []
    room = 0
    for feed in feeds:
        start, readout = 0, feed.readout
        while start < len(feed.tokens):
            if not room:
                steps.append([])
                room = chunk_tokens
            stop = min(start + room, len(feed.tokens))
            steps[-1].append(Feed(feed.sequence, feed.tokens[start:stop], readout.within(start, stop)))
            start, room = stop, room - (stop - start)
    return steps
