"""(model outline, machine, settings) -> Plan, as a pure function."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain

import numpy as np

from colibri_jax.errors import SettingsError
from colibri_jax.plan import footprint
from colibri_jax.plan.cautions import cautions
from colibri_jax.plan.machine import Machine
from colibri_jax.plan.plan import Plan
from colibri_jax.plan.speed import predict_speed
from colibri_jax.plan.split import Split, Splitter
from colibri_jax.settings import ALL_LAYERS, Settings
from colibri_jax.sizes import GIB, MIB, format_size, whole_mib
from colibri_jax.store.outline import Outline
from colibri_jax.store.routing import RoutingRecord
from colibri_jax.tiers.placement import Placement

DEFAULT_CONTEXT = 4096
RESIDENT_CHUNK = 512  # With no reads to share among tokens, a longer chunk gains nothing.
SERVED_BATCH = 4
LEAST_RESERVE_BYTES = 64 * MIB

_TIERING_KEYS = ("hot_layer_limit", "cache_size", "preload", "prefetch", "prefetcher", "policy", "placement")
TIERS = ("device", "host", "disk")


def plan_for(outline: Outline, machine: Machine, settings: Settings, routing: RoutingRecord | None = None) -> Plan:
    """A budget that is too small gives a plan for the smallest that works, with the verdict `too-small`."""
    notices = tuple(_leftovers(outline, settings))
    settings = _effective(outline, settings)
    context, threads = _context(outline, settings), settings.threads or machine.threads
    reserve, budget = _budget(machine, settings)
    kv_dtype = footprint.kv_dtype(outline, settings)
    kv = settings.batch_size * footprint.kv_bytes(outline, context, kv_dtype)
    runtime = machine.process_bytes + footprint.runtime_bytes(outline, settings, context, threads)
    draft = footprint.draft_bytes(machine.draft, settings, context) if machine.draft else 0
    fixed = runtime + draft + outline.trunk_bytes + kv

    def scratch(tokens: int) -> int:
        return footprint.scratch_bytes(outline, settings, context, tokens)

    splitter = Splitter(outline, settings)
    device, gpu = _device_bytes(splitter, settings), min(machine.gpu_bytes, splitter.total_bytes)
    chunks = _chunk_sizes(settings, context)
    least = fixed + scratch(chunks[0]) + max(splitter.least_bytes() - gpu, splitter.least_ring(()) * bool(gpu)) + device
    room = max(budget, least) - fixed - device + gpu

    # A long chunk reads each cold block for many tokens at once. It may take a third of what the weights can spare.
    resident = splitter.split(room - scratch(chunks[0])).ring_bytes == 0
    spare = room - scratch(chunks[0]) - (splitter.total_bytes if resident else max(splitter.least_bytes(), gpu))
    affordable = [size for size in chunks if scratch(size) - scratch(chunks[0]) <= (spare if resident else spare // 3)]
    chunk = max(size for size in affordable if not resident or size <= max(RESIDENT_CHUNK, chunks[0]))

    split = splitter.split(room - scratch(chunk))
    if settings.preload and split.ring_bytes and splitter.is_capped and not split.cache_bytes:
        notices += ("preload has only the read ring to fill, because these settings leave no cache. Set cache_size.",)
    hot, layers, stages = {*split.hot, range(0)}, range(outline.config.layers), outline.stages
    gpu = min(gpu, splitter.size(split.hot) + split.cache_bytes)
    plan = Plan(
        model=outline.name,
        mem_available_bytes=machine.available_bytes,
        reserve_bytes=reserve,
        budget_bytes=budget,
        budget_origin=machine.origin if settings.memory is None else "the memory setting",
        least_budget_bytes=least,
        runtime_bytes=runtime,
        draft_bytes=draft,
        trunk_bytes=outline.trunk_bytes,
        kv_bytes=kv,
        scratch_bytes=scratch(chunk),
        weights_bytes=outline.trunk_bytes + splitter.total_bytes,
        hot_bytes=splitter.size(split.hot),
        ring_bytes=split.ring_bytes,
        cache_bytes=split.cache_bytes,
        device_bytes=device + gpu,
        layer_bytes=tuple(splitter.size([stages.dense[i], stages.experts[i]]) for i in layers),
        hot_layer_indices=tuple(i for i in layers if stages.dense[i] in hot and stages.experts[i] in hot),
        hot_dense_indices=tuple(i for i in layers if stages.dense[i] in hot),
        context=context,
        batch_size=settings.batch_size,
        chunk_tokens=chunk,
        kv_dtype=kv_dtype,
        threads=threads,
        warnings=notices,
        _placement=_place(outline, splitter, split, settings, device),
        _gpu_bytes=gpu,
        _stated_reserve_bytes=settings.reserve or 0,
    )
    if machine.rates and budget >= least:
        plan = replace(plan, speed=predict_speed(outline, plan, split, settings, machine.rates, routing))
    return replace(plan, warnings=(*notices, *cautions(plan, machine, settings)))


def affordable_batch(outline: Outline, machine: Machine, settings: Settings) -> int:
    """The most sequences whose KV cache leaves a resident model so, and takes a quarter of another's room at most."""
    alone = plan_for(outline, machine, replace(settings, batch_size=1))
    for size in range(SERVED_BATCH, 1, -1):
        plan = plan_for(outline, machine, replace(settings, batch_size=size))
        is_cheap = 4 * (plan.kv_bytes - alone.kv_bytes) <= alone.hot_limit_bytes and alone.cold_bytes
        if plan.verdict != "too-small" and (is_cheap or plan.cold_bytes <= alone.cold_bytes):
            return size
    return 1


def _loads_everything(outline: Outline, settings: Settings) -> bool:
    wanted, layers = settings.hot_layers or 0, outline.config.layers
    if settings.tiering and isinstance(wanted, tuple) and wanted[-1] >= layers:
        raise SettingsError(f"hot_layers names layer {wanted[-1]}, but {outline.name} has layers 0 to {layers - 1}.")
    return not settings.tiering or (wanted if isinstance(wanted, int) else len(wanted)) >= layers


def _effective(outline: Outline, settings: Settings) -> Settings:
    if not _loads_everything(outline, settings):
        return settings if settings.placement is None else replace(settings, placement=_tiers(outline, settings))
    return replace(settings, hot_layers=ALL_LAYERS, **{key: getattr(Settings, key) for key in _TIERING_KEYS})


def _tiers(outline: Outline, settings: Settings) -> tuple[str, ...]:
    """The user's placement, as a tier for each block."""
    given, blocks = settings.placement, outline.blocks
    if settings.hot_layers is not None:
        raise SettingsError("placement and hot_layers both say which blocks are hot. Keep one of them.")
    if isinstance(given, Mapping):
        if unknown := [key for key in given if key not in range(len(blocks))]:
            raise SettingsError(f"placement names block {unknown[0]!r}; the blocks are 0 to {len(blocks) - 1}.")
        given = [given.get(index, "disk") for index in range(len(blocks))]
    tiers = tuple(map(given, blocks) if callable(given) else given)
    if len(tiers) != len(blocks):
        raise SettingsError(f"placement has {len(tiers)} tiers, and {outline.name} has {len(blocks)} blocks.")
    for block, tier in zip(blocks, tiers, strict=True):
        if tier not in TIERS:
            raise SettingsError(f"placement puts {block.label} in {tier!r:.40}. The tiers are {', '.join(TIERS)}.")
    return tiers


def _leftovers(outline: Outline, settings: Settings) -> Iterator[str]:
    if outline.config.is_multimodal:
        yield f"{outline.name} is multimodal. Only its text model runs."
    if _loads_everything(outline, settings):
        keys = _TIERING_KEYS if settings.tiering else ("hot_layers", *_TIERING_KEYS)
        idle = [key for key in keys if getattr(settings, key) != getattr(Settings, key)]
        if idle := idle + ["reader = mmap"] * (settings.reader == "mmap"):
            cause = "Every layer is hot" if settings.tiering else "Tiering is off"
            yield f"{cause}, so all weights are loaded and these have no effect: {', '.join(idle)}."


def _context(outline: Outline, settings: Settings) -> int:
    most = outline.config.max_context
    if settings.context and settings.context > most:
        raise SettingsError(f"context is {settings.context} tokens, but {outline.name} takes at most {most}.")
    return settings.context or min(DEFAULT_CONTEXT, most)


def usual_reserve(available_bytes: int) -> int:
    return min(max(available_bytes // 20, LEAST_RESERVE_BYTES), 2 * GIB)


def _budget(machine: Machine, settings: Settings) -> tuple[int, int]:
    """The reserve and the budget. A stated budget keeps only a stated reserve."""
    if settings.memory is not None:
        return settings.reserve or 0, settings.memory - (settings.reserve or 0)
    reserve = usual_reserve(machine.available_bytes) if settings.reserve is None else settings.reserve
    return reserve, machine.available_bytes - reserve


def _chunk_sizes(settings: Settings, context: int) -> list[int]:
    """The sizes to choose from, ascending. Plain JAX rounds differently at each, so its size ignores the budget."""
    if settings.chunk_tokens or settings.kernels == "jax":
        return [settings.chunk_tokens or footprint.SMALL_CHUNK]
    longest = max(footprint.bucket(min(context * settings.batch_size, footprint.BUCKETS[-1])), footprint.SMALL_CHUNK)
    return [size for size in footprint.BUCKETS if footprint.SMALL_CHUNK <= size <= longest]


def _device_bytes(splitter: Splitter, settings: Settings) -> int:
    if not settings.device_memory:
        return 0
    if settings.device_memory < (least := splitter.least_ring(())):
        raise SettingsError(
            f"device_memory is {format_size(settings.device_memory)}, but one layer needs {format_size(least)} there. "
            f"Raise it to {whole_mib(least)}."
        )
    return min(settings.device_memory, splitter.total_bytes + least)


def _place(outline: Outline, splitter: Splitter, split: Split, settings: Settings, device_bytes: int) -> Placement:
    """The device keeps the first hot blocks, and room for the others to pass through."""
    hot, needed = tuple(chain(*split.hot)), splitter.size(split.hot) + split.ring_bytes
    limit = needed + split.cache_bytes
    if not splitter.is_capped:  # The cache borrows the KV pages and scratch that are not in use.
        limit = splitter.total_bytes if splitter.limit_bytes is None else splitter.limit_bytes
    lasting = device_bytes - splitter.least_ring(())
    kept = np.count_nonzero(np.cumsum(outline.sizes[list(hot)]) <= lasting) if device_bytes else 0
    if settings.placement and device_bytes:
        if (wanted := settings.placement.count("device")) > kept:
            needed = int(outline.sizes[list(hot[:wanted])].sum()) + splitter.least_ring(())
            raise SettingsError(f"placement needs a device_memory of {whole_mib(needed)} for what it puts there.")
        kept = wanted
    is_firm = settings.hot_layers is not None or settings.placement or settings.pin or device_bytes
    return Placement(
        host_hot=hot[kept:],
        host_limit_bytes=limit,
        device_hot=hot[:kept],
        device_limit_bytes=device_bytes,
        needed_bytes=needed,
        least_bytes=needed if is_firm else min(splitter.full_ring(()), needed),
    )
