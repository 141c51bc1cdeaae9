"""Turn pictures into vectors, with memory that the language model lends for as long as that takes."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from colibri_jax.engine.cache import CachedSequence
from colibri_jax.engine.engine import Engine
from colibri_jax.engine.feeds import Feed
from colibri_jax.engine.pictures import Illustrations
from colibri_jax.generation.vision.finder import Finder
from colibri_jax.machine.memory import trim_heap
from colibri_jax.models.stacks.stack import Floats
from colibri_jax.pictures.picture import Picture
from colibri_jax.pictures.tokens import TELLING_TOKENS, Grid, Placed, overlapping
from colibri_jax.plan.devices import compute_devices
from colibri_jax.plan.turns import StackTurn, between_turns
from colibri_jax.plan.vision import borrowed_bytes, lasting_bytes, plan_tower, tower_settings
from colibri_jax.store.progress import Progress

log = logging.getLogger(__name__)


class Lender(Protocol):
    """The language model's budget. Both methods raise a `BudgetError` if it is too small."""

    def set_aside(self, purpose: str, nbytes: int, least_chunk: int = 0) -> None:
        """For good. From then on, a step may have `least_chunk` tokens."""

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
            if placed.start < len(sequence.tokens) < min(placed.start + TELLING_TOKENS, placed.stop):
                self._model.cache.rollback(sequence, placed.start)
        sequence.illustrations = Illustrations(pictures, tower.config, tower.stand_in)
        new = {each.picture.digest: each.picture for each in pictures if each.stop > len(sequence.tokens)}
        self._open()
        if new:  # So that a damaged one costs no wait.
            from colibri_jax.pictures.pixels import decoded

            with self._lender.lending("Decoding a picture", max(each.decoding_bytes for each in new.values())):
                for picture in new.values():
                    decoded(picture)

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

    def _open(self) -> Engine:
        if self._engine:
            return self._engine
        tower, model = self._finder.tower, self._model
        outline, settings = tower.located.outline, tower_settings(model.plan, model.settings)
        most_tokens = max(tower.most_tokens, tower.family.grid(tower.config, 1, 1, tower.most_tokens).tokens)
        nbytes = lasting_bytes(outline, most_tokens, bool(tower.located.import_bytes))
        self._lender.set_aside("Reading pictures", nbytes, most_tokens if tower.config.is_bidirectional else 0)
        with self._lender.lending("Importing the vision tower", tower.located.import_bytes):
            store = tower.located.open(self._progress)
        plan = between_turns(self._turn(Grid(1, 1)).plan)
        self._engine = Engine(store, plan, settings, self._progress, *compute_devices(None, 1), watch=False)
        log.info("vision tower %s, up to %d tokens for each picture", outline.name, most_tokens)
        return self._engine

    def _turn(self, grid: Grid) -> StackTurn:
        settings = tower_settings(self._model.plan, self._model.settings)
        return plan_tower(self._finder.tower.located.outline, grid, settings)

    def _look_at(self, picture: Picture, grid: Grid, between_calls: Callable[[], None]) -> Floats:
        from colibri_jax.pictures.pixels import decoded, on_white

        tower, engine = self._finder.tower, self._open()
        size, turn = tower.config.size_of(grid), self._turn(grid)
        scaling_bytes = picture.decoding_bytes + 4 * size[0] * (picture.size[1] + 3 * size[1])  # The rows, then all.
        with self._lender.lending(f"Reading {picture.name:.80}", max(scaling_bytes, borrowed_bytes(turn))):
            image = on_white(decoded(picture)).resize(size, tower.config.resample)
            pixels = np.asarray(image)
            del image
            trim_heap()
            with engine.running_stack(turn, between_calls) as run:
                return tower.family.encode(run, tower.config, pixels)
