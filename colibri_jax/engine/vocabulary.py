"""The two ends of a pass, whose matrices have a row for each token: the embedding, and the output matrix."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from colibri_jax.engine.feeds import Feed, Hidden, Readout
from colibri_jax.engine.jit.functions import Functions
from colibri_jax.engine.lookahead import Lookahead
from colibri_jax.engine.observers.usage import Usage
from colibri_jax.engine.pictures import Overlay
from colibri_jax.engine.weights import Weights
from colibri_jax.models.family import GIVEN_HIDDEN, PICTURE_ROW, Carry, Ngrams
from colibri_jax.plan.footprint import HEAD_TOKENS, bucket
from colibri_jax.store.outline import Outline
from colibri_jax.store.readers.table_reader import TableReader
from colibri_jax.tiers.tiers import Tiers


@dataclass(frozen=True)
class Vocabulary:
    outline: Outline
    functions: Functions
    weights: Weights
    tiers: Tiers
    lookahead: Lookahead
    usage: Usage
    tables: Mapping[str, TableReader]

    def embed(
        self,
        vectors: Array,
        tokens: NDArray[np.int32],
        ngrams: Ngrams,
        given: Hidden | None = None,
        overlay: Overlay | None = None,
    ) -> Carry:
        vectors = self.look_up(vectors, tokens)
        if overlay:
            vectors = self.functions.merge(vectors, overlay.plane(0), overlay.is_picture)
            tokens = np.where(overlay.is_picture, np.int32(PICTURE_ROW), tokens)
        return self.first_carry(vectors, tokens, ngrams, given)

    def look_up(self, vectors: Array, tokens: NDArray[np.int32]) -> Array:
        """`vectors` is the buffer for the tokens' rows. Only the blocks that hold those are read."""
        stage = self.outline.stages.embedding or self.outline.stages.output
        block_rows = self.outline.blocks[stage.start].parts[0].packing.rows
        real_tokens = tokens[tokens >= 0]
        uses = np.bincount(real_tokens // block_rows, minlength=len(stage))

        def look_up(vectors: Array, leased: Sequence[int]) -> Array:
            for block in leased:
                first_token = (block - stage.start) * block_rows
                vectors = self.functions.look_up(vectors, self.weights.rows(block), tokens - first_token)
            return vectors

        blocks = self.usage.record_embedding(stage, uses, len(real_tokens))
        if self.tiers.resident.issuperset(blocks):
            self.tiers.accounts.hit(blocks, self.tiers.compute_tier)
            vectors = jax.block_until_ready(look_up(vectors, blocks))
        else:
            vectors = self.tiers.fold(blocks, look_up, vectors, ahead=self.lookahead.certain_after(-1))
        self.usage.embedded(stage, len(real_tokens))
        return vectors

    def first_carry(
        self, vectors: Array, tokens: NDArray[np.int32], ngrams: Ngrams, given: Hidden | None = None
    ) -> Carry:
        """`ngrams` and `given` are those of the real tokens, which come first."""
        if not self.functions.embed:
            return vectors
        inputs = self.table_rows(ngrams, len(tokens))
        if given_width := self.outline.family.given_width:
            inputs[GIVEN_HIDDEN] = padded = np.zeros((len(tokens), given_width(self.outline.config)), np.float32)
            if given is not None:
                padded[: len(given)] = given
        return self.functions.embed(self.weights.trunk[None] | inputs, vectors, tokens)

    def table_rows(self, ngrams: Ngrams, padded_count: int) -> dict[str, NDArray[np.float32]]:
        pick_rows, found = self.outline.family.pick_rows, {}
        picks = pick_rows(self.outline.config, ngrams) if pick_rows else {}
        for table in self.outline.tables:
            rows = picks[table.name]
            found[table.name] = values = np.zeros((padded_count, rows.shape[1], table.columns), np.float32)
            self.tables[table.name].read_into(values.reshape(-1, table.columns), rows.ravel())
        return found

    def project(
        self,
        carry: Carry,
        feeds: Sequence[Feed],
        tidy_heap: Callable[[], None],
        earlier: Sequence[tuple[Carry, Readout]] = (),
    ) -> None:
        """Give each feed the logits that it asks for, one block of the output matrix at a time.

        The carries of `earlier` layers, for a logit lens, share the reading of each block.
        """
        carry = jax.tree.map(np.asarray, carry)  # This also waits for the layers.
        work = [(carry, _through_the_step(feeds)), *((each, [readout]) for each, readout in earlier)]
        groups = [(_carry_of(group, each), group) for each, readouts in work for group in _grouped(readouts)]
        if not groups:
            return
        params, config = self.weights.trunk[None], self.outline.config
        if self.functions.before_head:
            groups = [
                (self.functions.before_head(params, each, _row_count(readouts)), readouts) for each, readouts in groups
            ]

        def project(_: None, leased: Sequence[int]) -> None:
            for block in leased:
                matrix, first_token = (self.weights.rows(block),), self.outline.blocks[block].parts[0].first_row
                for group_carry, readouts in groups:
                    count = _row_count(readouts)
                    logits = np.asarray(self.functions.head(params, group_carry, matrix, count))
                    logits = logits[:count] * config.logit_scale
                    for readout in readouts:
                        readout.take(readout.places, first_token, logits[: len(readout.rows)])
                        logits = logits[len(readout.rows) :]
                    del logits
                    tidy_heap()

        self.usage.record_output(len(feeds))
        self.tiers.fold(self.outline.stages.output, project, None, ahead=self.lookahead.certain_after(config.layers))

    def hand_out(self, logits: Sequence[Array], feeds: Sequence[Feed]) -> None:
        """Give each feed its rows of the logits that a whole pass has made for each block."""
        readouts = [readout for group in _grouped(_through_the_step(feeds)) for readout in group]
        for block, block_logits in zip(self.outline.stages.output, jax.device_get(logits), strict=True):
            first_token = self.outline.blocks[block].parts[0].first_row
            for rows, places, take in readouts:
                take(places, first_token, block_logits[rows] * self.outline.config.logit_scale)


def _through_the_step(feeds: Sequence[Feed]) -> list[Readout]:
    """The feeds' readouts, with their rows counted through the whole step."""
    readouts, start = [], 0
    for feed in feeds:
        rows, places, take = feed.readout
        readouts.append(Readout(start + rows, places, take))
        start += len(feed.tokens)
    return readouts


def _grouped(readouts: Sequence[Readout]) -> list[list[Readout]]:
    """The same work in groups of at most HEAD_TOKENS rows."""
    groups: list[list[Readout]] = []
    room = 0
    for rows, places, take in readouts:
        while len(rows):
            if not room:
                groups.append([])
                room = HEAD_TOKENS
            taken = min(room, len(rows))
            groups[-1].append(Readout(rows[:taken], places[:taken], take))
            rows, places, room = rows[taken:], places[taken:], room - taken
    return groups


def _row_count(readouts: Sequence[Readout]) -> np.int32:
    return np.int32(sum(len(readout.rows) for readout in readouts))


def _carry_of(readouts: Sequence[Readout], carry: Carry) -> Carry:
    """That of their tokens alone, padded to a bucket."""
    rows = np.concatenate([readout.rows for readout in readouts])

    def select(array: NDArray[np.generic]) -> NDArray[np.generic]:
        padded = np.zeros((bucket(len(rows)), *array.shape[1:]), array.dtype)
        padded[: len(rows)] = array[rows]
        return padded

    return jax.tree.map(select, carry)
