"""Passes over given tokens: their logits and log-probabilities, and what the layers made of them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
from numpy.typing import NDArray

from colibri_jax.engine.cache import CachedSequence, Snapshot
from colibri_jax.engine.engine import Engine
from colibri_jax.engine.feeds import Feed, Logits, Readout
from colibri_jax.generation.likelihood import Likelihood
from colibri_jax.generation.sequences import keep_shared
from colibri_jax.kernels.operands import Routing
from colibri_jax.store.extents import aligned_zeros
from colibri_jax.store.progress import Progress

Tokens = Sequence[int]


@dataclass(frozen=True)
class Scorer:
    """For one request. What it gives is the caller's own, and outside the budget."""

    engine: Engine
    sequences: Sequence[CachedSequence]
    progress: Progress

    @property
    def sequence(self) -> CachedSequence:
        return self.sequences[0]

    def logits(self, batch: Sequence[Tokens], rows: Sequence[Sequence[int]]) -> Logits:
        """`[sequences, rows, vocabulary]`. As many as `batch_size` share each pass."""
        sequences, shape = self.sequences, (len(batch), len(rows[0]), self.engine.store.outline.config.vocabulary)
        logits = aligned_zeros(4 * int(np.prod(shape))).view(np.float32).reshape(shape)
        work = list(zip(batch, map(Readout.into, logits, rows), strict=True))
        for start in range(0, len(work), len(sequences)):
            self._feed_from_start(
                [Feed(sequence, *each) for sequence, each in zip(sequences, work[start:], strict=False)]
            )
        return logits

    def logprobs(self, prompt: Tokens, continuation: Tokens, is_known: bool = False) -> NDArray[np.float64]:
        """With `is_known`, the sequence holds this prompt already."""
        can_reuse = is_known and self.engine.backend.is_batch_invariant
        kept = keep_shared(self.engine, self.sequence, prompt[:-1] if can_reuse else [])
        self.sequence.snapshots_due = {Snapshot.PROMPT: len(prompt) - 1}
        likelihood, places = Likelihood(continuation), np.arange(len(continuation))
        readout = Readout(places + len(prompt) - 1 - kept, places, likelihood.take)
        self._feed([Feed(self.sequence, [*prompt[kept:], *continuation[:-1]], readout)])
        return likelihood.logprobs

    def perplexity(self, tokens: Tokens) -> float:
        """In windows of one context each. A window starts with the last token of the one before."""
        size = self.engine.plan.context
        starts = range(0, len(tokens) - 1, size)
        total = sum(self.logprobs(tokens[at : at + 1], tokens[at + 1 : at + 1 + size]).sum() for at in starts)
        return float(np.exp(-total / (len(tokens) - 1)))

    def hidden_states(self, tokens: Tokens, layers: Sequence[int], before_experts: bool) -> jax.Array:
        shape = len(layers), len(tokens), self.engine.store.outline.config.width
        states = aligned_zeros(4 * int(np.prod(shape))).view(np.float32).reshape(shape)

        def see(layer: int, x: NDArray[np.float32]) -> None:
            end = len(self.sequence.tokens)
            states[np.equal(layers, layer), end - len(x) : end] = x

        with self._tapping("see_attended" if before_experts else "see_hidden", see):
            self._feed_from_start([Feed(self.sequence, tokens, np.empty((0, 0), np.float32))])
        return jax.device_put(states, may_alias=True)

    def routing(self, tokens: Tokens) -> Routing:
        config = self.engine.store.outline.config
        shape = config.layers, len(tokens), config.top_k
        experts, weights = np.full(shape, -1, np.int32), np.zeros(shape, np.float32)

        def see(layer: int, chosen: NDArray[np.int32], chosen_weights: NDArray[np.float32]) -> None:
            span = layer, slice(len(self.sequence.tokens) - len(chosen), len(self.sequence.tokens))
            experts[span], weights[span] = chosen, chosen_weights

        with self._tapping("see_routing", see):
            self._feed_from_start([Feed(self.sequence, tokens, np.empty((0, 0), np.float32))])
        return Routing(jax.device_put(experts), jax.device_put(weights))

    @contextmanager
    def _tapping(self, tap: str, see: object) -> Iterator[None]:
        setattr(self.engine.taps, tap, see)
        try:
            yield
        finally:
            setattr(self.engine.taps, tap, None)

    def _feed_from_start(self, feeds: Sequence[Feed]) -> None:
        for feed in feeds:
            self.engine.cache.rollback(feed.sequence, 0)
        self._feed(feeds)

    def _feed(self, feeds: Sequence[Feed]) -> None:
        report = partial(self.progress, "prefill")
        total = sum(len(feed.tokens) for feed in feeds)
        # Token by token, these show what `prefer_cached` does to decoding.
        chunk_tokens = 1 if self.engine.settings.prefer_cached else None
        self.engine.feed(feeds, lambda done: report(int(done), total), chunk_tokens)
