"""Plan a loaded model again, as its settings change or as other work needs a part of its budget."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from colibri_jax.api.drafting import replan_with_drafter
from colibri_jax.api.probing.probe import require_room_for_recordings
from colibri_jax.api.start_log import log_plan
from colibri_jax.engine.engine import Engine
from colibri_jax.errors import BudgetError, SettingsError
from colibri_jax.generation.drafters import Drafter
from colibri_jax.notation.sizes import format_size
from colibri_jax.plan import Plan
from colibri_jax.plan.footprint import bucket, longest_chunk
from colibri_jax.settings.schema import Settings

Planner = Callable[[Settings, int], Plan]  # Given also the bytes to set aside. It refuses a plan that does not run.


class Room:
    """For the thread that steps the model, between its steps. A purpose is the subject of a sentence."""

    def __init__(self, engine: Engine, planner: Planner, drafter: Drafter | None = None) -> None:
        self._engine, self._planner, self._drafter = engine, planner, drafter
        self._longest_chunk = longest_chunk(engine.backend, engine.settings, engine.plan.chunk_tokens)
        self._least_chunk = 0
        self.asides: dict[str, int] = {}

    def replan(self, settings: Settings) -> None:
        log_plan(self._adopt(settings, 0))

    def set_aside(self, purpose: str, nbytes: int, least_chunk: int = 0, loan_bytes: int = 0) -> None:
        """For good. From then on, a step may have `least_chunk` tokens. A refusal allows for the loan that follows."""
        if self._engine.plan.shares > 1:
            raise SettingsError(f"{purpose} needs a new plan, and a model that hosts or devices share cannot have one.")
        if least_chunk > self._longest_chunk:
            raise SettingsError(f"{purpose} takes steps of {least_chunk} tokens. Set --chunk-tokens to that or more.")
        self._least_chunk = max(self._least_chunk, least_chunk)
        settings, more_bytes = self._engine.settings, nbytes - self.asides.get(purpose, 0)
        with _explaining(purpose, nbytes + loan_bytes):
            try:
                self._adopt(settings, more_bytes)
            except BudgetError:
                self._plan(settings, more_bytes + loan_bytes)  # Is refused too, and names the whole.
                raise
        self.asides[purpose] = nbytes
        log_plan(self._engine.plan)

    @contextmanager
    def lending(self, purpose: str, nbytes: int) -> Iterator[None]:
        """Out of the cache, or if that is too small, out of the hot weights, which are read again afterwards."""
        with ExitStack() as repaying:
            try:
                repaying.enter_context(self._engine.lending(nbytes))
            except BudgetError:
                with _explaining(purpose, nbytes):
                    self._adopt(self._engine.settings, nbytes)
                repaying.callback(self._adopt, self._engine.settings, 0)
            yield

    def _plan(self, settings: Settings, more_bytes: int) -> Plan:
        aside_bytes = sum(self.asides.values()) + more_bytes
        if not self._least_chunk:
            return self._planner(settings, aside_bytes)
        shortest = self._planner(replace(settings, chunk_tokens=bucket(self._least_chunk)), aside_bytes)
        usual = self._planner(settings, aside_bytes)
        return usual if usual.chunk_tokens >= self._least_chunk else shortest

    def _adopt(self, settings: Settings, more_bytes: int) -> Plan:
        plan = self._plan(settings, more_bytes)
        require_room_for_recordings(self._engine, plan)
        replan_with_drafter(self._engine, self._drafter, plan, settings)
        return plan


@contextmanager
def _explaining(purpose: str, nbytes: int) -> Iterator[None]:
    try:
        yield
    except BudgetError as error:
        message = f"{purpose} takes up to {format_size(nbytes)} of the budget. {error}"
        raise BudgetError(message, error.needed_bytes) from None
