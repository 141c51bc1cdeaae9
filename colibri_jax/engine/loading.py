"""From a model's name to a model that is ready."""

import contextlib
import logging
import time
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from colibri_jax.configuration import Configuration, ModelName, configure
from colibri_jax.engine.drafters import DraftModel
from colibri_jax.engine.engine import Engine
from colibri_jax.engine.model import Model
from colibri_jax.engine.prompts import Prompts
from colibri_jax.engine.scheduler import Scheduler
from colibri_jax.engine.sequences import Sequences, open_shelf
from colibri_jax.engine.speculation import Speculator
from colibri_jax.errors import BudgetError, MachineError, SettingsError
from colibri_jax.kernels.registry import choose_ops
from colibri_jax.machine.disk import Disk, describe_disk
from colibri_jax.machine.locking import require_lock_limit
from colibri_jax.machine.memory import rss_bytes, trim_heap
from colibri_jax.plan import Plan
from colibri_jax.plan.display import describe_layers
from colibri_jax.plan.footprint import SMALL_CHUNK, server_bytes
from colibri_jax.plan.machine import Machine, probe_machine
from colibri_jax.plan.planner import affordable_batch, plan_for
from colibri_jax.plan.rates import RateBook
from colibri_jax.plan.survey import first_use_bytes, locate_draft
from colibri_jax.settings import Settings
from colibri_jax.sizes import format_size
from colibri_jax.store.locate import locate_with
from colibri_jax.store.outline import Outline
from colibri_jax.store.progress import Progress, silent
from colibri_jax.store.routing import RoutingRecord, heat_path, read_routing
from colibri_jax.store.store import Store
from colibri_jax.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

SAMPLE_TEXT = "A hummingbird's wings beat quickly: def rate(hertz): return hertz"


def load(model: ModelName | None = None, *, progress: Progress | None = None, **settings: Any) -> Model:
    """Load a Hugging Face name, a folder of safetensors, a GGUF file or a store, importing it on first use.

    Every setting is a keyword, and `config` names a file of them. `memory` bounds what this model adds to the
    process. `progress` is called with `(stage, done, total)` during a download, an import, the load and each prefill.
    """
    return open_model(configure({"model": model, **settings}, "the keywords"), progress or silent, whole_process=False)


def open_model(configuration: Configuration, progress: Progress, whole_process: bool, serves: bool = False) -> Model:
    started, outside_bytes, settings = time.perf_counter(), rss_bytes(), configuration.settings
    _refuse_early(settings)
    machine = probe_machine(whole_process)
    located = locate_with(configuration.model, settings)
    draft = locate_draft(settings, located.outline)
    extra_bytes = server_bytes(located.outline, settings, configuration.serving.max_body) if serves else 0
    extra_bytes += located.fetch_bytes

    def with_extras(probed: Machine) -> Machine:
        return replace(probed, draft=draft.outline if draft else None, process_bytes=probed.process_bytes + extra_bytes)

    machine = with_extras(machine)
    if imports := [each for each in (located, draft) if each and each.import_bytes]:
        plan = plan_for(located.outline, machine, settings)
        require_budget(plan, max(first_use_bytes(plan, machine, each) for each in imports), "import and run")
    store, draft_store = located.open(progress), draft.open(progress) if draft else None
    if imports:
        del located, imports  # They hold a record of every matrix.
        trim_heap()
        machine = with_extras(probe_machine(whole_process, outside_bytes))
    disk, outline = describe_disk(store.weights_path), store.outline
    rates = RateBook().known(store.spread, outline.encodings, machine, settings)
    machine = replace(machine, disk=disk, rates=rates)
    routing = read_routing(heat_path(store.path, settings), outline) if machine.rates else None
    if serves and "batch_size" not in configuration.named:
        settings = replace(settings, batch_size=affordable_batch(outline, machine, settings))
    planner = partial(_runnable_plan, outline, machine, routing)
    plan = planner(settings)

    # The tokenizer comes first: building it takes more memory than keeping it.
    tokenizer = _tokenizer(store)
    if draft_store:
        _require_same_tokenizer(draft_store, tokenizer)
    trim_heap()
    with contextlib.ExitStack() as closing:
        drafter = None
        if draft_store:
            drafter = DraftModel(_draft(draft_store, plan, settings), outline.config.vocabulary)
            closing.callback(drafter.engine.close)
        if shelf := open_shelf(store, plan, settings, spills=serves):
            closing.callback(shelf.close)
        engine = Engine(store, plan, settings, progress, heat=serves)
        closing.pop_all()
    _log_engine(engine, disk)
    speculator = Speculator(_token_cost(engine), drafter) if settings.speculation and engine.can_resume else None
    load_s = time.perf_counter() - started
    log.info("ready in %.2f s", load_s)
    prompts = Prompts(tokenizer, outline.config.vocabulary, plan.context, slides=settings.overflow == "window")
    return Model(Scheduler(engine, Sequences(engine, shelf), speculator, progress), prompts, planner, load_s)


def _runnable_plan(outline: Outline, machine: Machine, routing: RoutingRecord | None, settings: Settings) -> Plan:
    plan = plan_for(outline, machine, settings, routing)
    require_budget(plan, plan.least_budget_bytes, "run")
    _log_plan(plan)
    if settings.pin:
        require_lock_limit(plan.hot_bytes)
    return plan


def _tokenizer(store: Store) -> Tokenizer | None:
    return Tokenizer(text) if (text := store.text()) else None


def _require_same_tokenizer(draft: Store, tokenizer: Tokenizer | None) -> None:
    if tokenizer and (own := _tokenizer(draft)) and own.encode(SAMPLE_TEXT) != tokenizer.encode(SAMPLE_TEXT):
        raise SettingsError(
            f"The draft {draft.outline.name} has another tokenizer than the model, so its guesses would all be wrong. "
            "Choose the smallest model of the same family."
        )


def _draft(store: Store, plan: Plan, settings: Settings) -> Engine:
    """Whole in memory, which the model's plan has set aside."""
    shared = {name: getattr(settings, name) for name in ("kernels", "kv_dtype", "pin", "compile_cache")}
    context = min(plan.context, store.outline.config.max_context)
    own = Settings(tiering=False, context=context, chunk_tokens=SMALL_CHUNK, **shared)
    log.info("draft %s, in %s", store.outline.name, format_size(plan.draft_bytes))
    return Engine(store, plan_for(store.outline, Machine(1 << 60, "", 0, plan.threads), own), own, silent, watch=False)


def _token_cost(engine: Engine) -> float:
    """What a second token is first taken to add to a pass. It brings experts of its own, and shares all else."""
    return 0.4 if engine.store.outline.config.experts else 0.03 if engine.plan.cold_bytes else 0.12


def require_budget(plan: Plan, needed_bytes: int, purpose: str) -> None:
    if plan.budget_bytes >= needed_bytes:
        return
    message = (
        f"The budget is {format_size(max(plan.budget_bytes, 0))} (from {plan.budget_origin}); to {purpose} "
        f"{plan.model} with these settings, the smallest that works is {plan._flag_for(needed_bytes)}."
    )
    if "run" in purpose:
        message += f" The KV cache for {plan.context} tokens takes {format_size(plan.kv_bytes)}, which --context sets."
        if plan.hot_layers or plan.cache_bytes > plan.ring_bytes:
            asked = format_size(plan.hot_bytes + plan.cache_bytes)
            message += f" hot_layers, cache_size or turning tiering off keep {asked} of weights in memory."
    raise BudgetError(message, needed_bytes + plan._stated_reserve_bytes)


def _refuse_early(settings: Settings) -> None:
    """What would otherwise be noticed after a long import."""
    choose_ops(settings.kernels, 1)
    if settings.gpu_layers:
        raise MachineError(
            f"gpu_layers = {settings.gpu_layers} asks for a GPU, and this version computes on the CPU. Set it to 0."
        )


def _log_plan(plan: Plan) -> None:
    log.info(
        "budget %s, from %s (%s available, %s reserved)",
        format_size(plan.budget_bytes),
        plan.budget_origin,
        format_size(plan.mem_available_bytes),
        format_size(plan.reserve_bytes),
    )
    tiers = plan.weights_bytes, plan.device_bytes, plan.host_bytes, plan.cache_bytes, plan.cold_bytes
    log.info("weights %s: device %s, host %s (cache %s), disk %s", *map(format_size, tiers))
    log.info("%s", describe_layers(plan))
    for warning in plan.warnings:
        log.warning("%s", warning)


def _log_engine(engine: Engine, disk: Disk) -> None:
    path, reader = engine.store.weights_path, f"{engine.reader.description}, queue depth {engine.queue_depth}"
    log.info("reading %s on %s (%s) with reader %s", path, disk.device, disk.filesystem, reader)
    log.info("back end %s, %d threads, context %d", engine.backend, engine.plan.threads, engine.plan.context)
    if (default := jax.default_backend()) != "cpu":
        log.warning("JAX's default back end is %s, but this version of colibri_jax computes on the CPU.", default)
