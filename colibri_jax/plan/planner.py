"""(model outline, machine, settings) -> Plan, as a pure function."""

from dataclasses import replace
from itertools import accumulate

from colibri_jax.errors import SettingsError
from colibri_jax.plan import footprint
from colibri_jax.plan.machine import Machine
from colibri_jax.plan.plan import Plan
from colibri_jax.plan.split import Split, Splitter
from colibri_jax.settings import Settings
from colibri_jax.sizes import GIB, MIB, format_size
from colibri_jax.store.outline import Outline
from colibri_jax.tiers.placement import Placement

DEFAULT_CONTEXT = 4096
RESIDENT_CHUNK = 512  # With no reads to share among tokens, a longer chunk gains nothing.


def make_plan(outline: Outline, machine: Machine, settings: Settings) -> Plan:
    """A budget that is too small gives a plan for the smallest that works, with the verdict `too-small`."""
    context, threads = _context(outline, settings), settings.threads or machine.threads
    reserve, budget = _budget(machine, settings)
    kv_dtype = footprint.kv_dtype(outline, settings)
    kv = settings.batch_size * footprint.kv_bytes(outline, context, kv_dtype)
    runtime = machine.process_bytes + footprint.runtime_bytes(outline, settings, context, threads)
    fixed = runtime + outline.trunk_bytes + kv

    def scratch(tokens: int) -> int:
        return footprint.scratch_bytes(outline, settings, context, tokens)

    splitter = Splitter(outline, settings)
    device = _device_bytes(splitter, settings)
    chunks = _chunk_sizes(settings, context)
    least = fixed + scratch(chunks[0]) + splitter.least_bytes() + device
    room = max(budget, least) - fixed - device

    # A long chunk reads each cold block for many tokens at once. It may take a third of what the weights can spare.
    resident = splitter.split(room - scratch(chunks[0])).ring_bytes == 0
    spare = room - scratch(chunks[0]) - (splitter.total_bytes if resident else splitter.least_bytes())
    affordable = [size for size in chunks if scratch(size) - scratch(chunks[0]) <= (spare if resident else spare // 3)]
    chunk = max(size for size in affordable if not resident or size <= max(RESIDENT_CHUNK, chunks[0]))

    split = splitter.split(room - scratch(chunk))
    placement = replace(_place(splitter, split, settings, device), read_threads=footprint.read_threads(settings))
    hot = set(split.hot)
    layers, stages = range(outline.config.layers), splitter.stages
    return Plan(
        model=outline.name,
        mem_available_bytes=machine.available_bytes,
        reserve_bytes=reserve,
        budget_bytes=budget,
        budget_origin=machine.origin if settings.memory is None else "the memory setting",
        least_budget_bytes=least,
        runtime_bytes=runtime,
        trunk_bytes=outline.trunk_bytes,
        kv_bytes=kv,
        scratch_bytes=scratch(chunk),
        weights_bytes=outline.trunk_bytes + splitter.total_bytes,
        hot_bytes=splitter.size(split.hot),
        ring_bytes=split.ring_bytes,
        cache_bytes=split.cache_bytes,
        device_bytes=device,
        layer_bytes=tuple(splitter.size(stages.layer(layer)) for layer in layers),
        hot_layer_indices=tuple(layer for layer in layers if hot.issuperset(stages.layer(layer))),
        hot_dense_indices=tuple(layer for layer in layers if hot.issuperset(stages.dense[layer])),
        context=context,
        batch_size=settings.batch_size,
        chunk_tokens=chunk,
        kv_dtype=kv_dtype,
        threads=threads,
        _placement=placement,
    )


def _context(outline: Outline, settings: Settings) -> int:
    most = outline.config.max_context
    if settings.context and settings.context > most:
        raise SettingsError(f"context is {settings.context} tokens, but {outline.name} takes at most {most}.")
    return settings.context or min(DEFAULT_CONTEXT, most)


def _budget(machine: Machine, settings: Settings) -> tuple[int, int]:
    """The reserve and the budget. A stated budget keeps only a stated reserve."""
    if settings.memory is not None:
        return settings.reserve or 0, settings.memory - (settings.reserve or 0)
    usual = min(max(machine.available_bytes // 20, 64 * MIB), 2 * GIB)
    reserve = usual if settings.reserve is None else settings.reserve
    return reserve, machine.available_bytes - reserve


def _chunk_sizes(settings: Settings, context: int) -> list[int]:
    """The sizes to choose from, ascending. Plain JAX rounds differently at each, so its size ignores the budget."""
    if settings.chunk_tokens or settings.kernels == "jax":
        return [settings.chunk_tokens or footprint.SMALL_CHUNK]
    longest = max(footprint.bucket(min(context * settings.batch_size, footprint.BUCKETS[-1])), footprint.SMALL_CHUNK)
    return [size for size in footprint.BUCKETS if footprint.SMALL_CHUNK <= size <= longest]


def _device_bytes(splitter: Splitter, settings: Settings) -> int:
    least = splitter.least_ring(())
    if settings.device_memory and settings.device_memory < least:
        raise SettingsError(
            f"device_memory is {format_size(settings.device_memory)}, but one layer needs {format_size(least)} there. "
            f"Raise it to {-(-least >> 20)}M."
        )
    return min(settings.device_memory or 0, splitter.total_bytes + least)


def _place(splitter: Splitter, split: Split, settings: Settings, device_bytes: int) -> Placement:
    """The device keeps the first hot blocks, and room for the others to pass through."""
    limit = splitter.size(split.hot) + split.ring_bytes + split.cache_bytes
    if not splitter.is_capped:  # The cache borrows the KV pages and scratch that are not in use.
        limit = splitter.total_bytes if settings.hot_layer_limit is None else settings.hot_layer_limit
    lasting = device_bytes - splitter.least_ring(())
    kept = sum(total <= lasting for total in accumulate(splitter.size([block]) for block in split.hot))
    return Placement(split.hot[kept:], limit, split.hot[:kept], device_bytes)
