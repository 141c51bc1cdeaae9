"""The plan for one picture of an image model: a plan for each stack's turn, all within one budget."""

from dataclasses import replace
from typing import NamedTuple

from colibri_jax.errors import SettingsError
from colibri_jax.models.stacks.painting.qwen_image import USUAL_SIDE, PainterConfig, Part, Sketch, grid_of, size_of
from colibri_jax.plan.cautions import cautions
from colibri_jax.plan.figures import layout_of
from colibri_jax.plan.footprint import TOKENIZING_BYTES
from colibri_jax.plan.machine import Machine
from colibri_jax.plan.plan import Plan
from colibri_jax.plan.results import ImagePlan, StackPlan
from colibri_jax.plan.turns import Demand, StackTurn, between_turns, plan_turns
from colibri_jax.settings.schema import Settings
from colibri_jax.store.outline import Outline

USUAL_PROMPT_TOKENS = 128
PIXEL_BYTES = 16  # Of the finished picture: as an array, as an image, and as a file on its way out.
_REFUSED = ("trace", "placement", "preload", "pin")
_IDLE = ("context", "batch_size", "kv_dtype", "draft", "sessions", "chat_template", "overflow", "chunk_tokens")


class PaintingPlan(NamedTuple):
    plan: Plan  # Its figures are those of the denoiser's turn, and its placement is that between turns.
    turns: dict[Part, StackTurn]
    spills: bool  # Whether the prefix's keys and values wait on disk.


def usual_sketch(outline: Outline, settings: Settings) -> Sketch:
    config = outline.config
    assert isinstance(config, PainterConfig)
    grid = grid_of(settings.size or (USUAL_SIDE, USUAL_SIDE))
    return Sketch(grid, config.schedule.steps(settings.steps), USUAL_PROMPT_TOKENS)


def plan_painting(outline: Outline, machine: Machine, settings: Settings, sketch: Sketch) -> PaintingPlan:
    """The prefix stays in memory unless that would cut the denoiser's read ring."""
    config = outline.config
    assert isinstance(config, PainterConfig)
    if refused := [name for name in _REFUSED if getattr(settings, name)]:
        raise SettingsError(f"{outline.name} keeps each stack only for its turn, so it takes no {refused[0]}.")
    turns, kept = (_turns(outline, config, machine, settings, sketch, keeps) for keeps in (False, True))
    lean, full = turns[Part.DENOISER].plan, kept[Part.DENOISER].plan
    spills = full.verdict == "too-small" or 0 < full.ring_bytes < lean.ring_bytes
    least_bytes = max(turn.plan.least_budget_bytes for turn in turns.values())
    turns = turns if spills else kept
    stacks = tuple(
        StackPlan(str(part), turn.outline.block_bytes, turn.plan.predicted_peak_bytes, turn.seconds(machine))
        for part, turn in turns.items()
    )
    seconds = sum(stack.seconds or 0 for stack in stacks) if machine.rates else None
    plan = between_turns(turns[Part.DENOISER].plan)
    plan = replace(
        plan,
        least_budget_bytes=least_bytes,
        weights_bytes=outline.trunk_bytes + outline.block_bytes,
        gpu_bytes=max(turn.plan.gpu_bytes for turn in turns.values()),
        image=ImagePlan(*size_of(sketch.grid), sketch.steps, seconds, stacks),
        _layout=replace(layout_of(plan), resting_bytes=outline.block_bytes - turns[Part.DENOISER].outline.block_bytes),
    )
    notices = [*_notices(outline.name, config, settings), *cautions(plan, machine, settings)]
    lasting = (each for each in plan.warnings if not each.startswith("This plan may take"))
    return PaintingPlan(replace(plan, warnings=tuple(dict.fromkeys([*lasting, *notices]))), turns, spills)


def _turns(
    outline: Outline, config: PainterConfig, machine: Machine, settings: Settings, sketch: Sketch, keeps: bool
) -> dict[Part, StackTurn]:
    width, height = size_of(sketch.grid)
    own_bytes = {
        Part.TOWER: sketch.decoding_bytes,
        Part.TEXT_ENCODER: TOKENIZING_BYTES * sketch.text_tokens,
        Part.DENOISER: 4 * config.kept_floats(sketch) if keeps else 0,
        Part.DECODER: PIXEL_BYTES * width * height,
    }
    demands = {
        part: Demand(
            *config.stacks[part],
            work,
            aside_bytes=4 * config.carried_floats(sketch, part) + own_bytes.get(part, 0),
            has_embedding=part is Part.TEXT_ENCODER,
            is_repeated=part is Part.DENOISER,
        )
        for part, work in config.work(sketch).items()
    }
    return dict(zip(demands, plan_turns(outline, list(demands.values()), machine, settings), strict=True))


def _notices(name: str, config: PainterConfig, settings: Settings) -> list[str]:
    found, steps = [], config.schedule.steps(settings.steps)
    if idle := [key for key in _IDLE if getattr(settings, key) != getattr(Settings, key)]:
        found.append(f"{name} makes pictures, so these have no effect: {', '.join(idle)}.")
    if settings.steps not in (None, steps):
        found.append(f"{name} was distilled for {steps} steps, and takes no other number.")
    return found
