"""The second engine, which drafts: a small model's, or that of the model's own MTP layer. It runs on the host."""

import contextlib
import logging
from dataclasses import replace

from colibri_jax.engine.engine import Engine
from colibri_jax.generation.drafters import Drafter, DraftModel
from colibri_jax.generation.mtp import MtpDrafter
from colibri_jax.models.drafting.predictors import is_predictor
from colibri_jax.notation.sizes import format_size
from colibri_jax.plan import Plan
from colibri_jax.plan.devices import compute_devices
from colibri_jax.plan.figures import layout_of
from colibri_jax.plan.footprint import SMALL_CHUNK
from colibri_jax.plan.machine import Machine
from colibri_jax.plan.planner import plan_for
from colibri_jax.plan.predictor import predictor_sizes, with_placement
from colibri_jax.settings.schema import Settings
from colibri_jax.store.outline import Outline
from colibri_jax.store.progress import silent
from colibri_jax.store.store import Store

log = logging.getLogger(__name__)


def open_drafter(store: Store, plan: Plan, settings: Settings, vocabulary: int) -> Drafter:
    """In the memory that the model's plan has set aside."""
    log.info("draft %s, in %s", store.outline.name, format_size(plan.draft_bytes))
    engine = Engine(store, *_own_plan(store.outline, plan, settings), silent, *compute_devices(None, 1), watch=False)
    with contextlib.ExitStack() as closing:
        closing.callback(engine.close)
        drafter: Drafter = MtpDrafter(engine) if is_predictor(store.outline.family) else DraftModel(engine, vocabulary)
        closing.pop_all()
    return drafter


def replan_with_drafter(engine: Engine, drafter: Drafter | None, plan: Plan, settings: Settings) -> None:
    """An MTP layer's share follows the budget. It gives memory up before the model takes any, and takes it after."""
    if drafter is None or plan.draft_bytes == engine.plan.draft_bytes:
        engine.replan(plan, settings)
        return
    own = _own_plan(drafter.engine.outline, plan, settings)
    if plan.draft_bytes < engine.plan.draft_bytes:
        drafter.engine.replan(*own)
        engine.replan(plan, settings)
    else:
        engine.replan(plan, settings)
        drafter.engine.replan(*own)


def _own_plan(draft: Outline, plan: Plan, settings: Settings) -> tuple[Plan, Settings]:
    backend = layout_of(plan).backend.on_host
    shared = {name: getattr(settings, name) for name in ("kv_dtype", "pin", "compile_cache")}
    context = min(plan.context, draft.config.max_context)
    own = Settings(
        tiering=False, context=context, chunk_tokens=SMALL_CHUNK, speculation=False, kernels=backend.name, **shared
    )
    if is_predictor(draft.family):
        sizes = predictor_sizes(draft, backend, settings, plan.context)
        own = with_placement(replace(own, heat_profile=False), draft, sizes, plan.draft_bytes)
    return plan_for(draft, Machine(1 << 60, "", 0, plan.threads), own), own
