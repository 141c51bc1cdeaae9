"""One pass over the model: flat tokens in, logits out, each block read at most once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from colibri_jax.engine.cache import StateCache
from colibri_jax.engine.feeds import Feed
from colibri_jax.engine.jit.functions import Functions
from colibri_jax.engine.layers import LayerRunner, Pass
from colibri_jax.engine.observers.taps import Taps
from colibri_jax.engine.observers.usage import Usage
from colibri_jax.engine.vocabulary import Vocabulary
from colibri_jax.kernels.operands import Batch
from colibri_jax.models.rope import rotation
from colibri_jax.plan.footprint import bucket
from colibri_jax.store.outline import Outline


@dataclass(frozen=True)
class Stepper:
    outline: Outline
    functions: Functions
    cache: StateCache
    vocabulary: Vocabulary
    layers: LayerRunner
    usage: Usage
    taps: Taps

    def step(self, feeds: Sequence[Feed], tidy_heap: Callable[[], None], after_layer: Callable[[int], None]) -> None:
        """If this fails or `after_layer` raises, the sequences are left as they were, or else empty.

        `tidy_heap` is called whenever a call has freed its buffers.
        """
        lengths_before = {feed.sequence: len(feed.sequence.tokens) for feed in feeds}
        count = sum(len(feed.tokens) for feed in feeds)
        self.usage.begin_pass(lengths_before[feeds[0].sequence], count)
        try:
            tokens, batch = self._batch(feeds, count)
            batch, vectors, expert_outputs = self.functions.begin(batch)
            current = Pass(batch, count, self.vocabulary.embed(vectors, tokens), expert_outputs)
            layer = 0
            while layer < self.outline.config.layers:
                last = self.layers.run(layer, current)
                current.carry = self.taps.passed(last, self.outline.family, current.carry, batch.positions, count)
                if count > 1:  # Under asynchronous dispatch, layers in a queue would each hold their scratch.
                    jax.block_until_ready(current.carry)
                    tidy_heap()
                after_layer(last)
                layer = last + 1
            self.vocabulary.project(current.carry, feeds, tidy_heap)
            self.cache.commit(lengths_before)
        except BaseException:
            self.cache.recover(lengths_before)
            raise
        finally:
            self.usage.end_pass()

    def _batch(self, feeds: Sequence[Feed], count: int) -> tuple[NDArray[np.int32], Batch]:
        """The feeds' tokens in one padded row, and where each belongs. The cache makes room for them."""
        tokens, sequences, positions = np.zeros((3, bucket(count)), np.int32)
        tokens[count:] = -1
        saves = np.full_like(tokens, -1) if self.cache.is_recurrent else None
        start = 0
        for sequence, new_tokens, _ in feeds:
            span = slice(start, start + len(new_tokens))
            tokens[span], sequences[span] = new_tokens, sequence.row
            positions[span] = len(sequence.tokens) + np.arange(len(new_tokens))
            if saves is not None:
                saves[span] = self.cache.saves(sequence, len(new_tokens))
            self.cache.extend(sequence, new_tokens)
            start = span.stop
        angles = rotation(self.outline.config.rope, positions, self.cache.context)
        arrays: Any = np.int32(count), sequences, positions, self.cache.page_table.copy(), angles, saves
        return tokens, Batch(*arrays)
