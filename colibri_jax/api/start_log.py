"""What a load tells of its plan and its engine."""

import logging

from colibri_jax.engine.engine import Engine
from colibri_jax.notation.sizes import format_size
from colibri_jax.plan import Plan
from colibri_jax.plan.display import describe_companion, describe_layers
from colibri_jax.plan.machine import Machine

log = logging.getLogger(__name__)


def log_plan(plan: Plan) -> None:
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
    for companion in plan.companions:
        log.info("with %s, in %s, on the CPU", describe_companion(companion), format_size(companion.nbytes))
    for warning in plan.warnings:
        log.warning("%s", warning)


def log_engine(engine: Engine, machine: Machine) -> None:
    path, tiering = engine.store.weights_path, engine.tiering
    reader = f"{tiering.reader.description}, queue depth {tiering.queue_depth}"
    if disk := machine.disk:
        log.info("reading %s on %s (%s) with reader %s", path, disk.device, disk.filesystem, reader)
    log.info("back end %s, %d threads, context %d", engine.backend_name, engine.plan.threads, engine.plan.context)
    if vulkan := engine.plan.vulkan:
        log.info("up to %d of %d experts on %s", vulkan.kept_experts, vulkan.experts, vulkan.device)
    if machine.gpu:
        how = "" if engine.backend.runs_on_card else ", in plain JAX, without prefix reuse or speculation"
        log.info("computing on the %s%s", machine.gpu.name, how)
