"""Run a batch with a tap in place."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from colibri_jax.api.probing.frames import Routing, Spell, require_free_memory
from colibri_jax.api.probing.lens import LensReader, LogitLens
from colibri_jax.api.probing.recording import Recorder, Recording
from colibri_jax.api.probing.scope import TokenChoice, checked_point, counted_from_start, layers_with
from colibri_jax.api.selections import indices
from colibri_jax.api.tokenizer import Tokenizer
from colibri_jax.engine.engine import Engine
from colibri_jax.engine.jit.points import Point
from colibri_jax.engine.observers.taps import ACCOUNT, Allowance, Site, Tap, Values
from colibri_jax.errors import BudgetError, SettingsError
from colibri_jax.generation.encoders.scheduler import EncoderScheduler
from colibri_jax.generation.prompts import Prompts
from colibri_jax.generation.scoring import Scorer
from colibri_jax.notation.sizes import format_size
from colibri_jax.plan import Plan
from colibri_jax.store.extents import aligned_array

Batch = Sequence[Sequence[int]]


@contextmanager
def recording(
    engine: Engine, prompts: Prompts, point: Any, layers: Iterable[int] | None, tokens: TokenChoice
) -> Iterator[Recording]:
    point = checked_point(point)
    recorder = Recorder(engine, point, layers_with(point, layers, engine.store.outline), tokens)
    result = Recording(point, _spelling(prompts))
    try:
        with _reading(engine, recorder):
            yield result
        recorder.fill(result)
    finally:
        recorder.allowance.repay()


def require_room_for_recordings(engine: Engine, plan: Plan) -> None:
    """Those that are under way keep their memory under a new plan."""
    held = engine.tiers.ledger.accounts[ACCOUNT]
    if held and held > plan.hot_limit_bytes + plan.scratch_bytes - plan.hot_bytes - plan.ring_bytes:
        raise BudgetError(
            f"The new plan has no room for the {format_size(held)} of the recording that is under way. "
            "End its `with` block first, or raise memory."
        )


def hidden_states(
    scorer: Scorer | EncoderScheduler, batch: Batch, layers: Sequence[int], rows: Sequence[Sequence[int]], point: Point
) -> Values:
    """`[sequences, layers, rows, width]`."""
    shape = len(batch), len(layers), len(rows[0]), scorer.engine.store.outline.config.width
    states, wanted = _result(shape, np.float32, "The hidden states"), np.array(rows)

    def keep(values: Values, site: Site) -> None:
        for sequence in np.unique(site.sequences):
            own = np.flatnonzero(site.sequences == sequence)
            offsets = wanted[sequence] - site.positions[own[0]]
            columns = np.flatnonzero((offsets >= 0) & (offsets < len(own)))
            for slot in np.flatnonzero(np.equal(layers, site.layer)):
                states[sequence, slot, columns] = values[own[offsets[columns]]]

    with _reading(scorer.engine, _Reader(point, layers, keep)):
        scorer.run(batch)
    return states


def routing(scorer: Scorer, batch: Batch) -> Routing:
    """`[sequences, layers, tokens, top_k]`, as long as the longest sequence."""
    config = scorer.engine.store.outline.config
    shape = len(batch), config.layers, max(map(len, batch)), config.top_k
    experts, weights = _result(shape, np.int32, "The routing"), _result(shape, np.float32, "The routing")
    experts.fill(-1)

    def keep(values: Values, site: Site) -> None:
        places = site.sequences, site.layer, site.positions
        experts[places], weights[places] = site.experts, values

    with _reading(scorer.engine, _Reader("expert_weights", range(config.layers), keep)):
        scorer.run(batch)
    return Routing(experts, weights)  # type: ignore[arg-type]


def logit_lens(
    scorer: Scorer,
    prompts: Prompts,
    batch: Batch,
    layers: Iterable[int] | None,
    positions: Iterable[int] | None,
    top: int,
    targets: Iterable[int] | None,
) -> LogitLens:
    engine, outline = scorer.engine, scorer.engine.store.outline
    vocabulary = outline.config.vocabulary
    if not isinstance(top, int | np.integer) or not 0 <= top <= vocabulary:
        raise SettingsError(f"top must be a whole number from 0 to {vocabulary}, not {top!r:.80}.")
    target_ids = [] if targets is None else indices(counted_from_start(targets, "targets"), vocabulary, "token id")
    allowance = Allowance(engine.tiers, "the logit lens")
    try:
        chosen = layers_with("hidden", layers, outline), TokenChoice.in_batch(batch, positions)
        engine.taps.lens = reader = LensReader(*chosen, int(top), target_ids, allowance)
        scorer.run(batch)
        return reader.result(batch, _spelling(prompts))
    finally:
        engine.taps.lens = None
        allowance.repay()


@dataclass(frozen=True)
class _Reader:
    point: Point
    layers: Sequence[int]
    keep: Callable[[Values, Site], None]

    def visit(self, values: Values, site: Site) -> None:
        self.keep(values, site)


@contextmanager
def _reading(engine: Engine, reader: Tap) -> Iterator[None]:
    engine.taps.readers.append(reader)
    try:
        yield
    finally:
        engine.taps.readers.remove(reader)


def _result(shape: tuple[int, ...], dtype: type, what: str) -> NDArray[Any]:
    require_free_memory(np.dtype(dtype).itemsize * int(np.prod(shape)), what)
    return aligned_array(shape, dtype)


def _spelling(prompts: Prompts) -> Spell:
    return Tokenizer(prompts).pieces if prompts.tokenizer else None
