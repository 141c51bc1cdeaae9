"""From a model's name to a model that is ready."""

import logging
import time
from dataclasses import replace
from typing import Any

import jax

from colibri_jax.configuration import Configuration, ModelName, configure
from colibri_jax.engine.engine import Engine
from colibri_jax.engine.model import Model
from colibri_jax.errors import BudgetError, MachineError
from colibri_jax.kernels.registry import choose_ops
from colibri_jax.machine.disk import Disk, describe_disk
from colibri_jax.machine.locking import require_lock_limit
from colibri_jax.machine.memory import rss_bytes, trim_heap
from colibri_jax.plan import Plan
from colibri_jax.plan.display import describe_layers
from colibri_jax.plan.machine import probe_machine
from colibri_jax.plan.planner import plan_for
from colibri_jax.plan.rates import RateBook
from colibri_jax.plan.survey import first_use_bytes
from colibri_jax.settings import Settings
from colibri_jax.sizes import format_size
from colibri_jax.store.locate import locate
from colibri_jax.store.progress import Progress, silent
from colibri_jax.store.routing import read_routing
from colibri_jax.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def load(model: ModelName | None = None, *, progress: Progress | None = None, **settings: Any) -> Model:
    """Load a Hugging Face name, a folder of safetensors, a GGUF file or a store, importing it on first use.

    Every setting is a keyword, and `config` names a file of them. `memory` bounds what this model adds to the
    process. `progress` is called with `(stage, done, total)` during a download, an import, the load and each prefill.
    """
    return open_model(configure({"model": model, **settings}, "the keywords"), progress or silent, whole_process=False)


def open_model(configuration: Configuration, progress: Progress, whole_process: bool) -> Model:
    started, outside_bytes, settings = time.perf_counter(), rss_bytes(), configuration.settings
    _refuse_early(settings)
    machine = probe_machine(whole_process)
    located = locate(configuration.model, settings.cold_dir, settings.quantize)
    if located.import_bytes:
        plan = plan_for(located.outline, machine, settings)
        require_budget(plan, first_use_bytes(plan, machine, located), "import and run")
    store = located.open(progress)
    if located.import_bytes:
        trim_heap()
        machine = probe_machine(whole_process, outside_bytes)
    disk, outline = describe_disk(store.path), store.outline
    machine = replace(machine, disk=disk, rates=RateBook().known(store.path, outline.encodings, machine, settings))
    plan = plan_for(outline, machine, settings, read_routing(store.path, outline) if machine.rates else None)
    require_budget(plan, plan.least_budget_bytes, "run")
    _log_plan(plan)
    if settings.pin:
        require_lock_limit(plan.hot_bytes)

    # The tokenizer comes first: building it takes more memory than keeping it.
    tokenizer = Tokenizer(text) if (text := store.text()) else None
    del text
    trim_heap()
    engine = Engine(store, plan, settings, progress)
    _log_engine(engine, disk)
    load_s = time.perf_counter() - started
    log.info("ready in %.2f s", load_s)
    return Model(engine, tokenizer, progress, load_s)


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
    path, reader = engine.store.path, engine.reader.description
    log.info("reading %s on %s (%s) with reader %s", path, disk.device, disk.filesystem, reader)
    log.info("back end %s, %d threads, context %d", engine.backend, engine.plan.threads, engine.plan.context)
    if (default := jax.default_backend()) != "cpu":
        log.warning("JAX's default back end is %s, but this version of colibri_jax computes on the CPU.", default)
