"""One pass over the model: flat tokens in, logits out, each block read at most once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from colibri_jax.engine.cache import StateCache
from colibri_jax.engine.feeds import Feed, Hidden, Pass
from colibri_jax.engine.jit.functions import Functions
from colibri_jax.engine.jit.layers import PassOutput
from colibri_jax.engine.layers import LayerRunner
from colibri_jax.engine.observers.taps import Taps
from colibri_jax.engine.observers.usage import Usage
from colibri_jax.engine.pictures import Overlay
from colibri_jax.engine.vocabulary import Vocabulary
from colibri_jax.engine.walker import Walker
from colibri_jax.engine.weights import Weights
from colibri_jax.kernels.operands import Batch
from colibri_jax.models.family import Ngrams, ngrams_of
from colibri_jax.models.rope import LaggingRope, rotation
from colibri_jax.models.stacks.stack import Floats
from colibri_jax.plan.footprint import bucket
from colibri_jax.plan.one_call import OneCall
from colibri_jax.store.outline import Outline


@dataclass
class Stepper:
    outline: Outline
    functions: Functions
    cache: StateCache
    vocabulary: Vocabulary
    weights: Weights
    layers: LayerRunner
    walker: Walker | None  # None where only Python can lease.
    usage: Usage
    taps: Taps
    one_call: OneCall

    def step(
        self,
        feeds: Sequence[Feed],
        tidy_heap: Callable[[], None],
        after_layer: Callable[[int], None],
        given: Hidden | None = None,
        seen: Floats | None = None,
    ) -> Array | None:
        """If this fails or `after_layer` raises, the sequences are left as they were, or else empty.

        `tidy_heap` is called whenever a call has freed its buffers. `after_layer` is told the last layer that is done:
        after each call, and now and then while one leases blocks. That is -1 at first. `Engine.step` explains the rest.
        """
        lengths_before = {feed.sequence: len(feed.sequence.tokens) for feed in feeds}
        count = sum(len(feed.tokens) for feed in feeds)
        self.usage.begin_pass(lengths_before[feeds[0].sequence], count)
        try:
            ngrams = self._ngrams(feeds)
            tokens, batch = self._batch(feeds, count)
            batch, overlay = self._with_pictures(feeds, tokens, batch, seen)
            if not overlay and self._is_one_call(feeds, count):
                logits, hidden = self._one_call(tokens, ngrams, given, batch, after_layer)
                self.vocabulary.hand_out(logits, feeds)
            else:
                with self.taps.passing(_places(feeds), self.layers.tiers):
                    batch, vectors, expert_outputs = self.functions.begin(batch)
                    carry = self.vocabulary.embed(vectors, tokens, ngrams, given, overlay)
                    current = Pass(batch, count, carry, expert_outputs, overlay)
                    del carry
                    hidden = self._in_several_calls(current, feeds, tidy_heap, after_layer)
            self.cache.commit(lengths_before)
            return hidden
        except BaseException:
            self.cache.recover(lengths_before)
            raise
        finally:
            self.usage.end_pass()

    def compile(self, count: int) -> None:
        """Have a streamed step of so many tokens ready, and read nothing for it."""
        if count <= self.one_call.most_tokens and (walker := self._walker_for_pass()):
            tokens, batch = self._batch([], count)
            walker.prepare(self.vocabulary.first_carry(self._zero_vectors(tokens), tokens, self._ngrams([])), batch)

    def _is_one_call(self, feeds: Sequence[Feed], count: int) -> bool:
        """A longer step has no use for the lower overhead, and gives memory back between its layers."""
        if count > self.one_call.most_tokens or self.taps.is_set:
            return False
        # Under memory pressure a resident model is streamed, and there is no room then to compile it again.
        is_as_planned = self.one_call.is_leased != self.weights.is_all_resident
        return is_as_planned and any(len(feed.readout.rows) for feed in feeds)

    def _one_call(
        self,
        tokens: NDArray[np.int32],
        ngrams: Ngrams,
        given: Hidden | None,
        batch: Batch,
        after_layer: Callable[[int], None],
    ) -> PassOutput:
        carry, walker = (
            self.vocabulary.embed(self._zero_vectors(tokens), tokens, ngrams, given),
            self._walker_for_pass(),
        )
        output = walker.whole_pass(carry, batch, after_layer) if walker else self.layers.resident_pass(carry, batch)
        after_layer(self.outline.config.layers - 1)
        return output

    def _in_several_calls(
        self, current: Pass, feeds: Sequence[Feed], tidy_heap: Callable[[], None], after_layer: Callable[[int], None]
    ) -> Array | None:
        if self.outline.family.given_width and not any(len(feed.readout.rows) for feed in feeds):
            self.layers.fill_state(0, current)
            return None
        self.layer_by_layer(current, tidy_heap, after_layer)
        self.vocabulary.project(current.carry, feeds, tidy_heap, self.taps.lens_inputs)
        last_hidden = self.functions.last_hidden
        return last_hidden(self.weights.trunk[None], current.carry) if last_hidden else None

    def layer_by_layer(self, current: Pass, tidy_heap: Callable[[], None], after_layer: Callable[[int], None]) -> None:
        walker, family = self._walker_for_pass(), self.outline.family
        with walker.walking(current.count) if walker else nullcontext():
            for layer in range(self.outline.config.layers):
                if walker:
                    walker.layer(layer, current, after_layer)
                else:
                    self.layers.layer(layer, current)
                if current.overlay and layer + 1 < len(current.overlay.vectors):
                    current.carry = self.functions.add(current.carry, current.overlay.plane(layer + 1))
                current.carry = self.taps.passed(layer, family, current.carry)
                # Under asynchronous dispatch, layers in a queue would each hold their scratch. And only by its state
                # could a layer be waited for later.
                if current.count > 1 or self.outline.config.is_encoder:
                    jax.block_until_ready(current.carry)
                    tidy_heap()
                after_layer(layer)

    def _zero_vectors(self, tokens: NDArray[np.int32]) -> Any:
        """The buffer for the tokens' rows of the embedding. From NumPy, it takes no call of its own."""
        return np.zeros((len(tokens), self.outline.config.width), np.float32)

    def _walker_for_pass(self) -> Walker | None:
        return None if self.weights.is_all_resident or self.taps.look_inside_layers else self.walker

    def _ngrams(self, feeds: Sequence[Feed]) -> Ngrams:
        """Before the sequences are extended. A model without tables has no use for any."""
        length, wanted = self.outline.config.ngram_tokens, feeds if self.outline.tables else ()
        of_feeds = []
        for sequence, tokens, _ in wanted:
            ngrams = ngrams_of(sequence.tokens, tokens, length)
            of_feeds.append(sequence.illustrations.as_text(ngrams) if sequence.illustrations else ngrams)
        return np.concatenate(of_feeds) if of_feeds else np.empty((0, length), np.int64)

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
        config, context = self.outline.config, self.cache.context
        angles = rotation(config.rope, positions, context)
        other_angles = tuple(rope.rotation(positions, context) for rope in config.other_ropes)
        pages, window_pages = self.cache.tables()
        arrays: Any = np.int32(count), sequences, positions, pages, angles, saves, other_angles, window_pages
        return tokens, Batch(*arrays)

    def _with_pictures(
        self, feeds: Sequence[Feed], tokens: NDArray[np.int32], batch: Any, seen: Floats | None
    ) -> tuple[Batch, Overlay | None]:
        """Changes `tokens` and the batch's rotations, which are still NumPy's, for the feeds that have pictures."""
        if not any(feed.sequence.illustrations for feed in feeds):
            return batch, None
        config, overlay, stop = self.outline.config, None, 0
        ropes, rotations = (LaggingRope(config.rope), *config.other_ropes), (batch.rotation, *batch.other_rotations)
        for sequence, new_tokens, _ in feeds:
            span = slice(stop, stop := stop + len(new_tokens))
            if not (illustrations := sequence.illustrations):
                continue
            positions, tokens[span] = batch.positions[span], illustrations.as_text(tokens[span])
            for rope, angles in zip(ropes, rotations, strict=True):
                angles[span] = illustrations.rotation(rope, positions, self.cache.context)
            if placed := illustrations.within(positions):
                assert seen is not None and not overlay
                overlay = Overlay.of(seen, placed, positions, span.start, len(tokens))
                if illustrations.tower.is_bidirectional:
                    batch = batch._replace(last_seen=np.where(overlay.is_picture, placed.stop - 1, batch.positions))
        return batch, overlay


def _places(feeds: Sequence[Feed]) -> Iterator[tuple[int, int, int]]:
    """For `Taps.passing`, once the tokens are in their sequences."""
    for sequence, tokens, _ in feeds:
        for position, token in enumerate(tokens, len(sequence.tokens) - len(tokens)):
            yield sequence.index, position, token
