"""Plan every recipe for one machine, and put them in the order in which a user would choose."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

from colibri_jax.errors import ModelError, SettingsError, StoreError
from colibri_jax.machine.disk import describe_disk
from colibri_jax.notation.sizes import format_size
from colibri_jax.plan.cautions import disk_cautions
from colibri_jax.plan.figures import layout_of
from colibri_jax.plan.machine import Machine
from colibri_jax.plan.measure.rates import RateBook
from colibri_jax.plan.plan import Plan
from colibri_jax.plan.survey import (
    WhatIf,
    case_for,
    disk_shortages,
    first_use_bytes,
    look_at_machine,
    require_answerable,
)
from colibri_jax.settings.schema import Settings
from colibri_jax.store.importing.block_writer import store_bytes
from colibri_jax.store.locate import Located, locate_recipe
from colibri_jax.store.outline import Outline
from colibri_jax.store.recipes import Recipe, language_recipes

log = logging.getLogger(__name__)

FAST_TOK_S = 10.0  # Well ahead of a reader.
USABLE_TOK_S = 3.0  # About a slow reader's pace.
GROUPS = ("fast", "usable", "slow", "too-small")


@dataclass(frozen=True)
class Candidate:
    """A recipe's model, and what it would take and give on the machine."""

    recipe: Recipe
    plan: Plan
    parameters: int
    least_memory_bytes: int  # The least `memory` with which it runs, and is imported first if need be.
    fits: bool
    download_bytes: int  # Zero if it is on this machine.
    store_bytes: int
    disk_bytes: int  # The free space that its first run needs. Zero if its store exists.
    has_disk_room: bool
    is_estimated: bool

    @property
    def tok_s(self) -> float | None:
        return self.plan.predicted_decode_tok_s if self.fits else None

    @property
    def group(self) -> str:
        if self.tok_s is None:
            return "too-small"
        return "fast" if self.tok_s >= FAST_TOK_S else "usable" if self.tok_s >= USABLE_TOK_S else "slow"

    @property
    def in_memory_share(self) -> float:
        """Of its weights."""
        return 1 - self.plan.cold_bytes / self.plan.weights_bytes

    def to_json(self) -> dict[str, Any]:
        plan, speed = self.plan, self.plan.speed if self.fits else None
        return {
            "name": self.recipe.name,
            "source": self.recipe.source,
            "family": self.recipe.family,
            "group": self.group,
            "fits": self.fits,
            "parameters": self.parameters,
            "tok_s": self.tok_s,
            "range_tok_s": speed and speed.decode_range_tok_s,
            "bound": speed and speed.bound,
            "prompt_tokens": speed and speed.prompt_tokens,
            "ttft_s": speed and speed.ttft_s,
            "context_tokens": plan.context,
            "in_memory_share": self.in_memory_share if self.fits else None,
            "least_memory_bytes": self.least_memory_bytes,
            "gpu_bytes": plan.gpu_bytes,
            "weights_bytes": plan.weights_bytes,
            "download_bytes": self.download_bytes,
            "store_bytes": self.store_bytes,
            "disk_bytes": self.disk_bytes,
            "has_disk_room": self.has_disk_room,
            "is_downloaded": not self.download_bytes,
            "is_estimated": self.is_estimated,
            "was_run": self.recipe.was_run,
        }


@dataclass(frozen=True)
class Ranking:
    candidates: tuple[Candidate, ...]  # At least one.
    refused: dict[str, str]  # By the recipe's name, why it cannot have these settings.
    available_bytes: int
    free_disk_bytes: int
    disk_bytes_s: float
    warnings: tuple[str, ...]

    @property
    def choice(self) -> Candidate | None:
        """The first that fits both the memory and the disk."""
        return next((each for each in self.candidates if each.fits and each.has_disk_room), None)

    def to_json(self) -> dict[str, Any]:
        plan = self.candidates[0].plan
        return {
            "budget_bytes": plan.budget_bytes,
            "gpu_budget_bytes": plan.gpu_budget_bytes,
            "mem_available_bytes": self.available_bytes,
            "threads": plan.threads,
            "disk_bytes_s": self.disk_bytes_s,
            "free_disk_bytes": self.free_disk_bytes,
            "choice": self.choice and self.choice.recipe.name,
            "models": [each.to_json() for each in self.candidates],
            "refused": [{"name": name, "reason": reason} for name, reason in self.refused.items()],
            "warnings": self.warnings,
        }


def rank(settings: Settings, what_if: WhatIf, whole_process: bool) -> Ranking:
    """Nothing is asked of the network. Only rates that are not yet known are measured."""
    settings, machine = look_at_machine(settings, what_if, whole_process)
    found: dict[str, Located] = {}
    refused: dict[str, str] = {}
    for name, recipe in language_recipes().items():
        try:
            found[name] = locate_recipe(recipe, settings)
        except (SettingsError, ModelError, StoreError) as error:
            refused[name] = str(error)
    _require_any(found, refused)

    # All rates are measured together, so that the models are compared at one pace of the machine.
    first, book = next(iter(found.values())), RateBook(what_if.remeasure)
    encodings = {encoding for located in found.values() for encoding in located.outline.encodings}
    if what_if.remeasure or not book.known(first.spread(), encodings, machine, settings, what_if.disk_rate):
        log.info("Measuring this machine's rates for %d encodings. They are kept for next time.", len(encodings))
    rates = book.measured(first.spread(), encodings, machine, settings, what_if.disk_rate)
    book = book.settled()

    candidates = []
    for name, located in found.items():
        try:
            case = case_for(located, machine, settings, what_if, book)
            require_answerable(what_if, plan := case.plan(), case.machine)
        except SettingsError as error:
            refused[name] = str(error)
        else:
            candidates.append(_candidate(language_recipes()[name], located, plan, machine))
    _require_any(candidates, refused)
    disk = describe_disk(first.path)
    warnings = _warnings(candidates, machine, disk_cautions(disk, rates.disk_bytes_s))
    ranked = tuple(sorted(candidates, key=_order))
    return Ranking(ranked, refused, machine.available_bytes, disk.free_bytes, rates.disk_bytes_s, warnings)


def _require_any(remaining: Sized, refused: Mapping[str, str]) -> None:
    if not remaining:
        name, reason = next(iter(refused.items()))
        raise SettingsError(f"No recipe can have these settings. For {name}: {reason}")


def _candidate(recipe: Recipe, located: Located, plan: Plan, machine: Machine) -> Candidate:
    least_bytes, fits = plan.least_budget_bytes, plan.verdict != "too-small"
    if located.import_bytes:
        least_bytes = first_use_bytes(plan, machine, located)
        fits = fits and least_bytes - machine.rounding_bytes <= plan.budget_bytes
    return Candidate(
        recipe=recipe,
        plan=plan,
        parameters=_parameters(located.outline),
        least_memory_bytes=least_bytes + layout_of(plan).stated_reserve_bytes,
        fits=fits,
        download_bytes=located.download.nbytes if located.download else 0,
        store_bytes=store_bytes(located.outline),
        disk_bytes=0 if located.store else sum(located.peak_bytes().values()),
        has_disk_room=bool(located.store) or not disk_shortages(located),
        is_estimated=located.estimate is not None,
    )


def _parameters(outline: Outline) -> int:
    in_blocks = sum(block.weights * count for block, count in outline.kinds)
    in_tables = sum(table.rows * table.columns for table in outline.tables)
    return in_blocks + in_tables + sum(map(math.prod, outline.trunk.values()))


def _order(each: Candidate) -> tuple[int, float, str]:
    """Among those that are fast enough, the largest is likely the best. Among the slow, speed counts for more."""
    within = {"slow": -(each.tok_s or 0), "too-small": each.least_memory_bytes}.get(each.group, -each.parameters)
    return GROUPS.index(each.group), within, each.recipe.name


def _warnings(candidates: Sequence[Candidate], machine: Machine, of_disk: Iterable[str]) -> tuple[str, ...]:
    """Those about the machine and the settings. What concerns one model is left to its own plan."""
    running = [each.plan for each in candidates if each.fits] or [candidates[0].plan]
    shared = [text for text in running[0].warnings if all(text in plan.warnings for plan in running)]
    if running[0].budget_bytes > machine.available_bytes:
        shared.insert(0, f"This machine has only {format_size(machine.available_bytes)} of memory available.")
    return tuple(dict.fromkeys([*shared, *of_disk]))
