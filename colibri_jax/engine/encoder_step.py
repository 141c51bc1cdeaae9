"""One pass over an encoder: whole texts in, a row of outputs for each of their spans out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from colibri_jax.engine.feeds import Pass
from colibri_jax.engine.step import Stepper
from colibri_jax.engine.texts import Rows, Text, pool
from colibri_jax.kernels.operands import Batch
from colibri_jax.models.encoders.family import EncoderConfig
from colibri_jax.models.family import ngrams_of
from colibri_jax.models.rope import rotation
from colibri_jax.plan.footprint import bucket


@dataclass(frozen=True)
class EncoderStepper:
    """The layers are those of any dense model, and run as a prompt's do. Only the two ends of the pass differ."""

    stepper: Stepper
    config: EncoderConfig

    def step(
        self, texts: Sequence[Text], tidy_heap: Callable[[], None], after_layer: Callable[[int], None]
    ) -> list[Rows]:
        stepper, functions, trunk = self.stepper, self.stepper.functions, self.stepper.weights.trunk[None]
        tokens, batch = self._batch(texts)
        count = int(batch.real_tokens)
        stepper.usage.begin_pass(0, count)
        try:
            places = ((text.place, position, token) for text in texts for position, token in enumerate(text.tokens))
            with stepper.taps.passing(places, stepper.layers.tiers):
                batch, vectors, expert_outputs = functions.begin(batch)
                carry = stepper.vocabulary.look_up(vectors, tokens)
                if functions.first_carry:
                    carry = functions.first_carry(trunk | self._table_rows(texts, len(tokens)), carry, batch)
                current = Pass(batch, count, carry, expert_outputs)
                del vectors, carry
                stepper.layer_by_layer(current, tidy_heap, after_layer)
            states = functions.last_states(trunk, current.carry, batch) if functions.last_states else current.carry
            del current
            return self._outputs(np.asarray(states), texts)
        finally:
            stepper.usage.end_pass()

    def _outputs(self, states: Rows, texts: Sequence[Text]) -> list[Rows]:
        ends = np.cumsum([len(text.spans) for text in texts])
        pooled = pool(states, texts, self.config.pooling, bucket(ends[-1]))
        assert self.stepper.functions.pooled_head
        outputs = self.stepper.functions.pooled_head(self.stepper.weights.trunk[None], pooled, np.int32(ends[-1]))
        return np.split(np.asarray(outputs)[: ends[-1]].copy(), ends[:-1])

    def _table_rows(self, texts: Sequence[Text], padded_count: int) -> dict[str, NDArray[np.float32]]:
        if not self.stepper.outline.tables:
            return {}
        ngrams = np.concatenate([ngrams_of((), text.tokens, self.config.ngram_tokens) for text in texts])
        return self.stepper.vocabulary.table_rows(ngrams, padded_count)

    def _batch(self, texts: Sequence[Text]) -> tuple[NDArray[np.int32], Batch]:
        """The texts' tokens in one padded row, and where each belongs."""
        count = sum(len(text.tokens) for text in texts)
        size, context = bucket(count), self.stepper.cache.context
        tokens, (sequences, positions) = np.full(size, -1, np.int32), np.zeros((2, size), np.int32)
        bounds, marks = np.zeros((size, 2), np.int32), np.zeros((size, self.config.mark_count), np.int32)
        start = 0
        for number, text in enumerate(texts):
            own = slice(start, start + len(text.tokens))
            tokens[own], sequences[own], positions[own] = text.tokens, number, np.arange(len(text.tokens))
            bounds[own] = own.start, own.stop
            if text.marks is not None:
                marks[own] = text.marks
            start = own.stop
        arrays: dict[str, Any] = {
            "real_tokens": np.int32(count),
            "sequences": sequences,
            "positions": positions,
            "pages": np.zeros((1, 0), np.int32),
            "rotation": rotation(self.config.rope, positions, context),
            "other_rotations": tuple(rope.rotation(positions, context) for rope in self.config.other_ropes),
            "bounds": bounds,
            "marks": marks,
        }
        return tokens, Batch(**arrays)
