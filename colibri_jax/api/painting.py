"""An image model's scheduler, and the jobs for it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from colibri_jax.api.runtime import Runtime
from colibri_jax.engine.engine import Engine
from colibri_jax.generation.painting.options import PaintingOptions
from colibri_jax.generation.painting.request import OnStep, Painting
from colibri_jax.generation.painting.scheduler import PaintingScheduler
from colibri_jax.models.stacks.painting.qwen_image import PainterConfig, Sketch
from colibri_jax.pictures.picture import Picture
from colibri_jax.plan.machine import Machine
from colibri_jax.plan.painting import PaintingPlan, plan_painting
from colibri_jax.plan.refusals import require_budget
from colibri_jax.settings.fields import parse_fields
from colibri_jax.settings.schema import Settings
from colibri_jax.store.outline import Outline
from colibri_jax.store.progress import Progress


def open_painter(engine: Engine, machine: Machine, progress: Progress) -> PaintingScheduler:
    return PaintingScheduler(engine, progress, partial(_runnable_plan, engine.outline, machine))


def painting_for(
    runtime: Runtime,
    prompt: str,
    options: Mapping[str, Any],
    edited: Sequence[Picture] = (),
    latents: Any = None,
    on_step: OnStep | None = None,
) -> Painting:
    """A job to submit, which the budget can hold. The settings give the size and the steps that `options` lack."""
    runtime.require("generate_images")
    scheduler, config = runtime.scheduler, runtime.store.outline.config
    assert isinstance(scheduler, PaintingScheduler) and isinstance(config, PainterConfig)
    asked, settings = PaintingOptions(**parse_fields(PaintingOptions, options)), scheduler.engine.settings
    chosen = replace(asked, size=asked.size or settings.size, steps=asked.steps or settings.steps)
    job = Painting(runtime.prompts, config, prompt, chosen, edited, latents, on_step)
    if asked.steps not in (None, job.sketch.steps):
        runtime.notices.ignore("steps", f"this model was distilled for {job.sketch.steps}")
    if asked.negative_prompt is not None and job.sketch.prompts == 1:
        runtime.notices.ignore("the negative prompt", "it needs a guidance above 1")
    scheduler.plan(job)
    return job


def _runnable_plan(outline: Outline, machine: Machine, settings: Settings, sketch: Sketch) -> PaintingPlan:
    painting = plan_painting(outline, machine, settings, sketch)
    require_budget(painting.plan, painting.plan.least_budget_bytes, "run")
    return painting
