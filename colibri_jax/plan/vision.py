"""The memory of a vision tower. It has an engine of its own, on the CPU, and borrows from its language model."""

from dataclasses import replace

from colibri_jax.models.stacks.towers import tower
from colibri_jax.models.stacks.towers.tower import TowerConfig
from colibri_jax.notation.sizes import MIB
from colibri_jax.pictures.tokens import Grid
from colibri_jax.plan import footprint
from colibri_jax.plan.figures import layout_of
from colibri_jax.plan.machine import PLENTY_BYTES, Machine
from colibri_jax.plan.plan import Plan
from colibri_jax.plan.turns import Demand, StackTurn, plan_turns
from colibri_jax.settings.schema import Settings
from colibri_jax.store.outline import Outline

PILLOW_BYTES = 24 * MIB  # Its modules and their libraries, once loaded.


def tower_settings(model: Plan, settings: Settings) -> Settings:
    kernels = layout_of(model).backend.on_host.name
    own = Settings(memory=PLENTY_BYTES, threads=model.threads, kernels=kernels, heat_profile=False)
    return replace(own, compile_cache=settings.compile_cache, prefetch=settings.prefetch)


def plan_tower(outline: Outline, grid: Grid, settings: Settings) -> StackTurn:
    config = outline.config
    assert isinstance(config, TowerConfig)
    demand = Demand(config, range(config.layers), tower.work(config, grid))
    return plan_turns(outline, [demand], Machine(PLENTY_BYTES, "", 0, settings.threads or 1), settings)[0]


def borrowed_bytes(turn: StackTurn) -> int:
    """The process has one compiler, which the language model's plan counts."""
    return turn.plan.predicted_peak_bytes - turn.plan.trunk_bytes - footprint.COMPILER_BYTES


def lasting_bytes(outline: Outline, most_tokens: int, is_imported_now: bool) -> int:
    """The tower's trunk and code, the libraries, one picture's vectors, and a plane of them for a step, twice."""
    config = outline.config
    assert isinstance(config, TowerConfig)
    floats = (config.planes * most_tokens + 2 * footprint.bucket(most_tokens)) * config.output_width
    libraries_bytes = PILLOW_BYTES + (footprint.IMPORT_LEFTOVER_BYTES if is_imported_now else 0)
    return outline.trunk_bytes + 2 * footprint.DRAFT_COMPILER_BYTES + libraries_bytes + 4 * floats
