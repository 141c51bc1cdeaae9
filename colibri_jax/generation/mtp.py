"""Draft tokens from the model's own multi-token-prediction (MTP) layer.

It catches up only on recent tokens that the request computed alone, so drafts may be worse after a reused prompt or a
batch.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from jax import Array
from numpy.typing import NDArray

from colibri_jax.engine.cache import Snapshot
from colibri_jax.engine.engine import Engine
from colibri_jax.engine.feeds import Feed
from colibri_jax.generation.drafters import DraftToken, likeliest
from colibri_jax.models.drafting.predictors import predictor_of
from colibri_jax.plan.footprint import BUCKETS
from colibri_jax.plan.predictor import KEPT_HIDDEN_TOKENS
from colibri_jax.text.tokens import shared_length

UNKNOWN = -1
# Up to so many entries go with the first draft's pass. More get a pass that computes no expert and no logit.
JOINT_ENTRIES = 3


class MtpDrafter:
    """Its sequence has an *entry* for each position whose last hidden states it has seen: those, and the next token.

    Positions that it never saw, as in a prompt that was reused or a pass that was shared, are left out. That makes
    drafts worse and nothing else. It computes only when it is asked for drafts, so their time includes catching up.
    """

    # Until a run shows better. DeepSeek-V3's report has 85 to 90% of first drafts accepted.
    chances: Sequence[float] = (0.6, 0.8, 0.9, 0.95, 0.99)

    def __init__(self, engine: Engine) -> None:
        config, kept_tokens = engine.outline.config, min(engine.plan.context, KEPT_HIDDEN_TOKENS)
        self.engine, self._sequence = engine, engine.cache.open()
        self._logits = np.empty((1, config.vocabulary), np.float32)
        self._text: list[int] = []  # The tokens that all below belongs to.
        # A ring: the hidden states of a position are in the row of its remainder.
        self._hidden = np.zeros((kept_tokens, predictor_of(engine.outline.family).hidden_width(config)), np.float32)
        self._position_in_row = np.full(kept_tokens, UNKNOWN)
        self._entered: list[int] = []  # The position of each entry. In the sequence, those of drafts follow them.
        self._warm_up()

    def see(self, tokens: Sequence[int], start: int, stop: int, hidden: Array) -> None:
        self._follow(tokens)
        positions = np.arange(max(start, stop - len(self._hidden)), stop)
        rows = positions % len(self._hidden)
        self._hidden[rows] = np.asarray(hidden)[positions[0] - start : stop - start]
        self._position_in_row[rows] = positions

    def catch_up(self, tokens: Sequence[int], report: Callable[[float], None]) -> None:
        """`drafts` does that."""

    def drafts(self, tokens: Sequence[int]) -> Iterator[DraftToken]:
        """There are none unless it saw where the last token was picked."""
        self._follow(tokens)
        last = len(tokens) - 2
        if last < 0 or self._position_in_row[last % len(self._hidden)] != last:
            return
        del self._entered[self.engine.cache.rollback(self._sequence, bisect_left(self._entered, last)) :]
        latest, seen = self._entered[-1] if self._entered else UNKNOWN, self._position_in_row
        new = np.sort(seen[(latest < seen) & (seen <= last)])
        self._sequence.snapshots_due = {Snapshot.DRAFT: len(self._entered) + len(new)}
        if len(new) > JOINT_ENTRIES:
            earlier, new, chunk_tokens = new[:-1], new[-1:], self.engine.plan.chunk_tokens
            for start in range(0, len(earlier), chunk_tokens):
                self._enter(earlier[start : start + chunk_tokens], self._logits[:0])
        hidden = np.asarray(self._enter(new, self._logits))[len(new) - 1 : len(new)]
        while True:
            yield (draft := likeliest(self._logits[0]))
            if len(self._sequence.tokens) == self.engine.plan.context:
                return
            hidden = np.asarray(self.engine.step([Feed(self._sequence, [draft.token], self._logits)], given=hidden))

    def _follow(self, tokens: Sequence[int]) -> None:
        """Forget whatever came from other tokens than these."""
        shared = shared_length(self._text, tokens)
        self._text[shared:] = tokens[shared:]
        self._position_in_row[self._position_in_row >= shared] = UNKNOWN
        del self._entered[bisect_left(self._entered, shared - 1) :]

    def _enter(self, positions: NDArray[np.int64], logits: NDArray[np.float32]) -> Array | None:
        last_id = self.engine.outline.config.vocabulary - 1  # It stands for the tokens of pictures.
        feed = Feed(self._sequence, [min(self._text[position + 1], last_id) for position in positions], logits)
        hidden = self.engine.step([feed], given=self._hidden[positions % len(self._hidden)])
        self._entered += positions.tolist()
        return hidden

    def _warm_up(self) -> None:
        """Compile every step that `drafts` takes, since the speculator would take that time for their cost."""
        longest = min(self.engine.plan.chunk_tokens, self.engine.plan.context)
        for count, logit_rows in (1, 1), (2, 1), (1, 0), (BUCKETS[1], 0), (longest, 0):
            self.engine.step([Feed(self._sequence, [0] * min(count, longest), self._logits[:logit_rows])])
            self.engine.cache.rollback(self._sequence, 0)
