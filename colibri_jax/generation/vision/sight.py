"""Turn pictures into vectors, with memory that the language model lends for as long as that takes."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from colibri_jax.engine.cache import CachedSequence
from colibri_jax.engine.engine import Engine
from colibri_jax.engine.feeds import Feed
from colibri_jax.engine.pictures import Illustrations
from colibri_jax.generation.vision.finder import Finder
from colibri_jax.machine.memory import trim_heap
from colibri_jax.models.stacks.stack import Floats
from colibri_jax.pictures.picture import Picture, PictureError
from colibri_jax.pictures.tokens import Grid, Placed, overlapping
from colibri_jax.plan.devices import compute_devices
from colibri_jax.plan.turns import between_turns
from colibri_jax.plan.vision import PictureNeeds, tower_settings
from colibri_jax.store.progress import Progress

log = logging.getLogger(__name__)


class Lender(Protocol):
    """The language model's budget. Both methods raise a `BudgetError` if it is too small."""

    def set_aside(self, purpose: str, nbytes: int, least_chunk: int = 0, loan_bytes: int = 0) -> None:
        """For good. From then on, a step may have `least_chunk` tokens. A refusal allows for the loan that follows."""

    def lending(self, purpose: str, nbytes: int) -> AbstractContextManager[None]: ...


class Sight:
    """It holds the vectors of one picture, so a step may have the tokens of one picture at most."""

    def __init__(self, engine: Engine, finder: Finder, lender: Lender, progress: Progress) -> None:
        self._model, self._finder, self._lender, self._progress = engine, finder, lender, progress
        self._engine: Engine | None = None  # The tower's. It has no block in memory between pictures.
        self._seen: dict[tuple[str, Grid], Floats] = {}

    def admit(self, sequence: CachedSequence, pictures: Sequence[Placed]) -> None:
        """Before a prompt with these pictures is computed, once the sequence has what it can reuse."""
        if not pictures:
            sequence.illustrations = None
            return
        tower = self._finder.tower
        for placed in pictures:
            if placed.start < len(sequence.tokens) < placed.telling_stop:
                self._model.cache.rollback(sequence, placed.start)
        sequence.illustrations = Illustrations(pictures, tower.config, tower.stand_in)
        new = {each.picture.digest: each.picture for each in pictures if each.stop > len(sequence.tokens)}
        if new or not self._engine:
            self._prepare(list(new.values()))

    def step_end(self, pictures: Sequence[Placed], start: int, stop: int) -> int:
        """For a step that would take these tokens. It grows only to finish a bidirectional picture."""
        first, second, *_ = *overlapping(pictures, start, stop), None, None
        if second:
            return second.start
        if first and self._finder.tower.config.is_bidirectional and stop < first.stop:
            return first.start if start < first.start else first.stop
        return stop

    def steps(self, feed: Feed, chunk_tokens: int) -> Iterator[tuple[Feed, Placed | None]]:
        """An admitted sequence's feed in parts, with their pictures. Each must be computed before the next."""
        assert feed.sequence.illustrations
        first, pictures, readout = len(feed.sequence.tokens), feed.sequence.illustrations.pictures, feed.readout
        while (start := len(feed.sequence.tokens)) < (end := first + len(feed.tokens)):
            stop = self.step_end(pictures, start, min(start + chunk_tokens, end))
            part = Feed(
                feed.sequence, feed.tokens[start - first : stop - first], readout.within(start - first, stop - first)
            )
            yield part, next(overlapping(pictures, start, stop), None)

    def vectors(self, placed: Placed, between_calls: Callable[[], None] = lambda: None) -> Floats:
        """`between_calls` may raise to cancel."""
        if (key := (placed.picture.digest, placed.grid)) not in self._seen:
            self._seen.clear()
            self._seen[key] = self._look_at(placed.picture, placed.grid, between_calls)
        return self._seen[key]

    def close(self) -> None:
        if self._engine:
            self._engine.close()

    def _needs(self) -> PictureNeeds:
        tower, model = self._finder.tower, self._model
        return PictureNeeds(tower.located, tower_settings(model.plan, model.settings), tower.most_tokens)

    def _prepare(self, pictures: Sequence[Picture]) -> None:
        """Borrows the most that any will need and decodes each, so that a refusal comes at once, and is the last."""
        from colibri_jax.pictures.pixels import decoded

        needs = self._needs()
        kinds = {(picture.size, picture.decoding_bytes) for picture in pictures}
        loan_bytes = max((needs.borrowed_bytes(*kind) for kind in kinds), default=0)
        if not self._engine:
            loan_bytes = max(loan_bytes, needs.located.import_bytes)
            self._lender.set_aside("Reading pictures", needs.lasting_bytes, needs.least_chunk, loan_bytes)
        with self._lender.lending("Reading a picture", loan_bytes):
            for picture in pictures:
                try:
                    decoded(picture)
                except PictureError:
                    self._finder.damaged_digests.append(picture.digest)
                    raise
            if not self._engine:
                trim_heap()
                self._engine = self._open(needs)

    def _open(self, needs: PictureNeeds) -> Engine:
        store, plan = needs.located.open(self._progress), between_turns(needs.turn(Grid(1, 1)).plan)
        log.info("vision tower %s, up to %d tokens for each picture", store.outline.name, needs.most_tokens)
        return Engine(store, plan, needs.settings, self._progress, *compute_devices(None, 1), watch=False)

    def _look_at(self, picture: Picture, grid: Grid, between_calls: Callable[[], None]) -> Floats:
        from colibri_jax.pictures.pixels import decoded, on_white

        assert self._engine
        tower, needs = self._finder.tower, self._needs()
        loan_bytes = needs.borrowed_bytes(picture.size, picture.decoding_bytes)
        with self._lender.lending(f"Reading {picture.name:.80}", loan_bytes):
            pixels = tower.family.scale(tower.config, on_white(decoded(picture)), grid)
            trim_heap()
            with self._engine.running_stack(needs.turn(grid), between_calls) as run:
                return tower.family.encode(run, tower.config, pixels)
