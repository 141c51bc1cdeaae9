"""Passes over given tokens: their logits and log-probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from colibri_jax.engine.cache import CachedSequence, Snapshot
from colibri_jax.engine.engine import Engine
from colibri_jax.engine.feeds import Feed, Logits, Readout
from colibri_jax.generation.likelihood import Likelihood
from colibri_jax.generation.sequences import keep_shared
from colibri_jax.generation.vision.sight import Sight
from colibri_jax.pictures.tokens import pictures_in
from colibri_jax.store.extents import aligned_array
from colibri_jax.store.progress import Progress

Tokens = Sequence[int]


@dataclass(frozen=True)
class Scorer:
    """For one request. What it gives is the caller's own, and outside the budget."""

    engine: Engine
    sequences: Sequence[CachedSequence]
    sight: Sight
    progress: Progress

    @property
    def sequence(self) -> CachedSequence:
        return self.sequences[0]

    def logits(self, batch: Sequence[Tokens], rows: Sequence[Sequence[int]]) -> Logits:
        """`[sequences, rows, vocabulary]`. As many as `batch_size` share each pass."""
        shape = len(batch), len(rows[0]), self.engine.store.outline.config.vocabulary
        logits = aligned_array(shape, np.float32)
        self.run(batch, list(map(Readout.into, logits, rows)))
        return logits

    def run(self, batch: Sequence[Tokens], readouts: Sequence[Readout] = ()) -> None:
        """Compute each from its start. Without `readouts`, that is for the taps alone."""
        nowhere = Readout.into(np.empty((0, 0), np.float32), [])
        for start in range(0, len(batch), len(self.sequences)):
            feeds = []
            for index, sequence in zip(range(start, len(batch)), self.sequences, strict=False):
                self.engine.cache.rollback(sequence, 0)
                sequence.index = index
                self.sight.admit(sequence, pictures_in(batch[index]))
                feeds.append(Feed(sequence, list(map(int, batch[index])), readouts[index] if readouts else nowhere))
            self._feed(feeds)

    def logprobs(
        self, prompt: Tokens, continuation: Tokens, index: int = 0, is_known: bool = False
    ) -> NDArray[np.float64]:
        """`index` is the sequence's number for taps. With `is_known`, it holds this prompt already."""
        can_reuse = is_known and self.engine.backend.is_batch_invariant and not self.engine.taps.needs_each_token_once
        self.sequence.index = index
        keep_shared(self.engine, self.sequence, prompt[:-1] if can_reuse else [])
        self.sight.admit(self.sequence, pictures_in([*prompt, *continuation]))
        kept = len(self.sequence.tokens)
        self.sequence.snapshots_due = {Snapshot.PROMPT: len(prompt) - 1}
        likelihood, places = Likelihood(continuation), np.arange(len(continuation))
        readout = Readout(places + len(prompt) - 1 - kept, places, likelihood.take)
        self._feed([Feed(self.sequence, [*map(int, prompt[kept:]), *continuation[:-1]], readout)])
        return likelihood.logprobs

    def perplexity(self, tokens: Tokens) -> float:
        """In windows of one context each. A window starts with the last token of the one before."""
        size = self.engine.plan.context
        starts = range(0, len(tokens) - 1, size)
        windows = ((tokens[at : at + 1], tokens[at + 1 : at + 1 + size]) for at in starts)
        total = sum(self.logprobs(*window, index).sum() for index, window in enumerate(windows))
        return float(np.exp(-total / (len(tokens) - 1)))

    def _feed(self, feeds: Sequence[Feed]) -> None:
        report = partial(self.progress, "prefill")
        total = sum(len(feed.tokens) for feed in feeds)
        # Token by token, these show what `prefer_cached` does to decoding.
        chunk_tokens = 1 if self.engine.settings.prefer_cached else None
        plain = [feed for feed in feeds if not feed.sequence.illustrations]
        self.engine.feed(plain, lambda done: report(int(done), total), chunk_tokens)
        done = sum(len(feed.tokens) for feed in plain)
        for feed in (feed for feed in feeds if feed.sequence.illustrations):
            for part, placed in self.sight.steps(feed, chunk_tokens or self.engine.plan.chunk_tokens):
                self.engine.step([part], seen=self.sight.vectors(placed) if placed else None)
                report(done := done + len(part.tokens), total)
            feed.sequence.illustrations = None
