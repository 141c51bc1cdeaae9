"""From a model's name to a model that is ready."""

import logging
import os
import time
from typing import Any

import jax

from colibri_jax.engine.engine import Engine, choose_ops
from colibri_jax.engine.model import Model
from colibri_jax.errors import BudgetError
from colibri_jax.machine.disk import describe_disk
from colibri_jax.machine.memory import rss_bytes, trim_heap
from colibri_jax.plan import Machine, Plan, make_plan
from colibri_jax.plan.machine import probe_machine
from colibri_jax.plan.plan import spans
from colibri_jax.settings import Settings
from colibri_jax.sizes import MIB, format_size, round_up
from colibri_jax.store.locate import locate
from colibri_jax.store.progress import Progress, silent
from colibri_jax.store.store import Store
from colibri_jax.text.tokenizer import Tokenizer
from colibri_jax.tiers.policies import find_policy

log = logging.getLogger(__name__)

JITTER_BYTES = 4 * MIB  # How much a process's size may differ from one start to the next.
IMPORT_LEFTOVER_BYTES = 80 * MIB  # The libraries that an import loads, and that stay.


def load(model: str | os.PathLike[str], *, progress: Progress | None = None, **settings: Any) -> Model:
    """Load a Hugging Face name, a folder of safetensors, a GGUF file or a store, importing it on first use.

    Every setting is a keyword. `memory` bounds what this model adds to the process. `progress` is called with
    `(stage, done, total)` during a download, an import, the load and each prefill.
    """
    return open_model(model, Settings.parse(settings), progress or silent, whole_process=False)


def open_model(model: str | os.PathLike[str], settings: Settings, progress: Progress, whole_process: bool) -> Model:
    started, outside_bytes = time.perf_counter(), 0 if whole_process else rss_bytes()
    find_policy(settings.policy)
    choose_ops(settings, 1)  # These two refuse a bad name before a long import.
    located = locate(model, settings.cold_dir, settings.quantize)
    jax.devices("cpu")
    machine = probe_machine(outside_bytes)
    if located.import_bytes:
        plan = make_plan(located.outline, machine, settings)
        importing = machine.process_bytes + located.import_bytes
        require_budget(plan, max(plan.least_budget_bytes + IMPORT_LEFTOVER_BYTES, importing), "import and run")
    store = located.open(progress)
    if located.import_bytes:
        trim_heap()
        machine = probe_machine(outside_bytes)
    plan = make_plan(store.outline, machine, settings)
    require_budget(plan, plan.least_budget_bytes, "run")
    _log_plan(plan, machine)

    # The tokenizer comes first: building it takes more memory than keeping it.
    tokenizer = Tokenizer(text) if (text := store.text()) else None
    del text
    trim_heap()
    engine = Engine(store, plan, settings, progress)
    _log_engine(engine, store)
    load_s = time.perf_counter() - started
    log.info("ready in %.2f s", load_s)
    return Model(engine, tokenizer, progress, load_s)


def require_budget(plan: Plan, needed_bytes: int, purpose: str) -> None:
    if plan.budget_bytes >= needed_bytes:
        return
    needed_bytes = round_up(needed_bytes + JITTER_BYTES, MIB)
    raise BudgetError(
        f"The budget is {format_size(max(plan.budget_bytes, 0))} (from {plan.budget_origin}, with "
        f"{format_size(plan.reserve_bytes)} reserved); to {purpose} {plan.model} with these settings, the smallest "
        f"that works is --memory {needed_bytes // MIB}M with no --reserve. Of that, the KV cache for {plan.context} "
        f"tokens takes {format_size(plan.kv_bytes)}, which a shorter --context lowers.",
        needed_bytes,
    )


def _log_plan(plan: Plan, machine: Machine) -> None:
    log.info(
        "budget %s, from %s (%s available, %s reserved)",
        format_size(plan.budget_bytes),
        plan.budget_origin,
        format_size(plan.mem_available_bytes),
        format_size(plan.reserve_bytes),
    )
    if plan.predicted_peak_bytes > machine.available_bytes:
        log.warning(
            "This plan may take %s, but only %s is available (%s). Lower --memory, or the system may swap or kill it.",
            *(format_size(plan.predicted_peak_bytes), format_size(machine.available_bytes), machine.origin),
        )
    tiers = map(
        format_size, (plan.weights_bytes, plan.device_bytes, plan.host_bytes, plan.cache_bytes, plan.cold_bytes)
    )
    log.info("weights %s: device %s, host %s (cache %s), disk %s", *tiers)
    cold = sorted(set(range(len(plan.layer_bytes))).difference(plan.hot_layer_indices))
    partly = sorted(set(plan.hot_dense_indices).difference(plan.hot_layer_indices))
    note = f" (only the experts of {spans(partly)})" if partly else ""
    log.info("hot layers: %s; cold layers: %s%s", spans(plan.hot_layer_indices), spans(cold), note)


def _log_engine(engine: Engine, store: Store) -> None:
    disk = describe_disk(store.path)
    log.info(
        "reading %s on %s (%s) with reader %s", store.path, disk.device, disk.filesystem, engine.reader.description
    )
    log.info("back end %s, %d threads, context %d", engine.backend, engine.plan.threads, engine.plan.context)
    if (default := jax.default_backend()) != "cpu":
        log.warning("JAX's default back end is %s, but this version of colibri_jax computes on the CPU.", default)
