"""The encoders that a server holds beside its main model, and their shares of its budget.

Each has an engine, tiers and a plan of its own. To the main model's plan they are memory that is taken already.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from colibri_jax.errors import SettingsError
from colibri_jax.kernels.registry import choose_backend
from colibri_jax.models.abilities import kind_of
from colibri_jax.models.encoders.family import EncoderConfig
from colibri_jax.plan import footprint
from colibri_jax.plan.machine import PLENTY_BYTES, Machine
from colibri_jax.plan.plan import Plan
from colibri_jax.plan.planner import plan_for
from colibri_jax.plan.results import Companion
from colibri_jax.settings.schema import Serving, Settings
from colibri_jax.store.locate import Located, locate_with
from colibri_jax.store.outline import Outline

CHEAP_SHARE = 1 / 4  # Of what the budget has beyond the least that works.
# These settings describe the machine. All others describe the main model alone.
_SHARED = ("cold_dir", "mirror", "keep_download", "threads", "compile_cache")


class Share(NamedTuple):
    """What one companion's engine runs on."""

    plan: Plan
    settings: Settings
    companion: Companion


def locate_companions(serving: Serving, settings: Settings, main: Outline, to_plan: bool = False) -> list[Located]:
    found = [locate_with(name, _own_settings(settings), to_plan=to_plan) for name in serving.with_models]
    names = [main.name]
    for outline in (each.outline for each in found):
        if not isinstance(outline.config, EncoderConfig):
            raise SettingsError(
                f"--with takes embedders, rerankers and decision models, and {outline.name} is "
                f"{kind_of(outline.config)}. A server has one of those at most, as its main model."
            )
        if outline.name in names:
            raise SettingsError(f"Two of the models are called {outline.name}, so no request could choose. Keep one.")
        names.append(outline.name)
    return found


def share_out(main: Outline, companions: Sequence[Outline], machine: Machine, settings: Settings) -> list[Share]:
    """In their order, they are resident while that is cheap for the main model. The others stream at their least."""
    if not companions:
        return []
    own = _own_settings(settings)
    shares = [_share(outline, machine, own) for outline in companions]
    plan = plan_for(main, beside(machine, shares), settings)
    unused_bytes = 0 if plan.cold_bytes else plan.budget_bytes - plan.predicted_peak_bytes
    room_bytes = max(unused_bytes, CHEAP_SHARE * (plan.budget_bytes - plan.least_budget_bytes))
    for place, outline in enumerate(companions):
        resident = _share(outline, machine, replace(own, tiering=False), shares[place].companion.nbytes)
        if (added_bytes := resident.companion.nbytes - shares[place].companion.nbytes) <= room_bytes:
            shares[place] = resident
            room_bytes -= added_bytes
    return shares


def beside(machine: Machine, shares: Sequence[Share]) -> Machine:
    return replace(machine, companions=tuple(share.companion for share in shares))


def with_least_for_all(plan: Plan) -> Plan:
    """A smaller budget would leave no companion resident, so the least that works has each at its least."""
    added_bytes = sum(companion.nbytes - companion.least_bytes for companion in plan.companions)
    return replace(plan, least_budget_bytes=plan.least_budget_bytes - added_bytes)


def _own_settings(settings: Settings) -> Settings:
    """A companion computes on the CPU, since a GPU's memory is planned for one model."""
    kernels = None if choose_backend(settings.kernels).runs_on_card else settings.kernels
    return Settings(device="cpu", kernels=kernels, **{name: getattr(settings, name) for name in _SHARED})


def _share(outline: Outline, machine: Machine, settings: Settings, least_bytes: int = 0) -> Share:
    bare = Machine(PLENTY_BYTES, "", 0, machine.threads)
    settings = replace(settings, memory=plan_for(outline, bare, settings).least_budget_bytes)
    plan = plan_for(outline, bare, settings)
    # The process has one compiler, which the main model's plan counts.
    nbytes = plan.budget_bytes - footprint.COMPILER_BYTES + footprint.DRAFT_COMPILER_BYTES
    return Share(
        plan, settings, Companion(outline.name, nbytes, least_bytes or nbytes, is_resident=not plan.cold_bytes)
    )
