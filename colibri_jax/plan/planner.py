"""(model outline, machine, settings) -> Plan, as a pure function."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from colibri_jax.errors import SettingsError
from colibri_jax.kernels.backend import Backend
from colibri_jax.kernels.registry import choose_backend
from colibri_jax.models.drafting.predictors import is_predictor
from colibri_jax.models.encoders.family import EncoderConfig
from colibri_jax.models.stacks.registry import TOWERS, is_painter
from colibri_jax.models.stacks.stack import StackConfig
from colibri_jax.notation.sizes import GIB, MIB, format_size
from colibri_jax.plan import footprint
from colibri_jax.plan.cautions import cautions, encoder_notices
from colibri_jax.plan.chunks import choose_chunk, chunk_sizes
from colibri_jax.plan.device_split import DeviceSplit, plan_device
from colibri_jax.plan.devices import for_gpu
from colibri_jax.plan.figures import Layout
from colibri_jax.plan.machine import Machine
from colibri_jax.plan.margins import unused_bytes
from colibri_jax.plan.one_call import OneCall, choices
from colibri_jax.plan.pass_time import Splits
from colibri_jax.plan.plan import Plan
from colibri_jax.plan.predictor import DraftSizes, predictor_sizes
from colibri_jax.plan.speed import PROMPT_TOKENS, predict_speed
from colibri_jax.plan.split import Split, Splitter
from colibri_jax.plan.vulkan_plan import describe_vulkan, vulkan_notices
from colibri_jax.plan.vulkan_split import vulkan_splitter
from colibri_jax.settings.fields import ALL_LAYERS
from colibri_jax.settings.schema import Settings
from colibri_jax.store.outline import ExpertShard, Outline
from colibri_jax.store.records.routing import RoutingRecord
from colibri_jax.tiers.placement import Placement
from colibri_jax.tiers.policies import POLICIES
from colibri_jax.tiers.prefetchers import PREFETCHERS

LEAST_RESERVE_BYTES = 64 * MIB

_TIERING_KEYS = ("hot_layer_limit", "cache_size", "preload", "prefetch", "prefetcher", "policy", "placement")
_NOTHING_TO_PRELOAD = "preload has only the read ring to fill, because these settings leave no cache. Set cache_size."
_SAVES_NOTHING = (
    "With so many hot layers, streaming the rest would take more memory than loading it, so all weights are loaded. "
    "To save memory, ask for fewer."
)
TIERS = ("device", "host", "disk")


def plan_for(
    outline: Outline,
    machine: Machine,
    settings: Settings,
    routing: RoutingRecord | None = None,
    prompt_tokens: int = PROMPT_TOKENS,
) -> Plan:
    """A budget that is too small gives a plan for the smallest that works, with the verdict `too-small`."""
    if is_painter(outline.family):
        from colibri_jax.plan.painting import plan_painting, usual_sketch  # It plans each turn with this function.

        return plan_painting(outline, machine, settings, usual_sketch(outline, settings)).plan
    notices = tuple(_notices(outline, machine, settings))
    settings = _effective(outline, settings)
    first, *rest = (outline.for_shard(shard) for shard in shards_of(outline, settings))
    others = _other_devices(first, rest, machine, settings) if rest else ()
    plan, splits = _plan_shard(first, machine, settings, others)
    if 0 < (lacking := plan.least_budget_bytes - plan.budget_bytes) <= machine.rounding_bytes:
        tighter = replace(machine, process_bytes=machine.process_bytes - lacking)
        plan, splits = _plan_shard(first, tighter, settings, others)
    if settings.hot_layers is not None and settings.cache_size is None and plan.ring_bytes and not machine.gpu:
        whole, whole_splits = _plan_shard(first, machine, _effective(outline, replace(settings, tiering=False)), others)
        if whole.verdict != "too-small" and whole.predicted_peak_bytes < plan.predicted_peak_bytes:
            plan, splits, notices = whole, whole_splits, (*notices, _SAVES_NOTHING)
    if machine.rates and plan.verdict != "too-small" and first.shard.is_lead:
        plan = replace(plan, speed=predict_speed(first, plan, splits, settings, machine, routing, prompt_tokens))
    if plan.vulkan and plan.speed:
        alone = plan_for(outline, replace(machine, vulkan=None), settings, routing).predicted_decode_tok_s
        plan = replace(plan, vulkan=replace(plan.vulkan, cpu_decode_tok_s=alone))
    if machine.vulkan:
        notices += tuple(vulkan_notices(outline, machine.vulkan, plan))
    return replace(plan, warnings=(*notices, *plan.warnings, *cautions(plan, machine, settings)))


def shards_of(outline: Outline, settings: Settings) -> list[ExpertShard]:
    """This host's, one for each device."""
    if (total := settings.num_hosts * settings.devices) > max(outline.config.experts, 1):
        raise SettingsError(
            f"{total} hosts or devices are to share the experts of {outline.name}, which has "
            f"{outline.config.experts or 'none'} in a layer. Use fewer."
        )
    if total > 1 and settings.prefer_cached:
        raise SettingsError("prefer_cached needs one host and one device: a router cannot see the others' memory.")
    require_host_index(settings)
    return [ExpertShard(settings.host_index * settings.devices + device, total) for device in range(settings.devices)]


def require_host_index(settings: Settings) -> None:
    if settings.host_index >= settings.num_hosts:
        raise SettingsError(f"host_index counts from 0, so it must be below num_hosts, which is {settings.num_hosts}.")


def _other_devices(first: Outline, rest: list[Outline], machine: Machine, settings: Settings) -> tuple[Plan, ...]:
    """Each has the least that it needs, and an even part of what is left over."""
    bare = replace(machine, process_bytes=0, draft=None, companions=())

    def planned(outline: Outline, nbytes: int) -> Plan:
        return _plan_shard(outline, bare, replace(settings, memory=nbytes, reserve=None), ())[0]

    least, own = [planned(each, 0).least_budget_bytes for each in rest], _plan_shard(first, machine, settings, ())[0]
    spare = max(own.budget_bytes - own.least_budget_bytes - sum(least), 0) // settings.devices
    return tuple(planned(outline, nbytes + spare) for outline, nbytes in zip(rest, least, strict=True))


class _Sides(NamedTuple):
    """One way to fill the device, and what the host then needs."""

    device: DeviceSplit
    splitter: Splitter
    fixed_bytes: int  # Of the budget: all but scratch and the host's blocks.
    least_bytes: int


def _plan_shard(
    outline: Outline, machine: Machine, settings: Settings, others: tuple[Plan, ...]
) -> tuple[Plan, Splits]:
    context, threads = _context(outline, settings), settings.threads or machine.threads
    reserve, budget = _budget(machine, settings)
    kv_dtype = footprint.kv_dtype(outline, settings)
    computing = for_gpu(settings, machine.gpu)
    backend = choose_backend(computing.kernels, threads)
    host_backend = choose_backend(None, threads) if machine.gpu and not backend.runs_on_card else backend
    runtime = machine.process_bytes + footprint.runtime_bytes(outline, backend, settings, context)
    runtime += sum(companion.nbytes for companion in machine.companions)
    if machine.gpu:
        runtime += footprint.GPU_RUNTIME_BYTES
    draft = _draft_sizes(machine.draft, backend.on_host, settings, context)
    elsewhere = sum(other.predicted_peak_bytes for other in others)
    chunks = chunk_sizes(outline, backend, computing, context)

    def kv_for(tokens: int) -> int:
        """Windows need room for a step. Where memory is committed at once, that is for the longest there may be."""
        step_tokens = tokens if backend.commits_lazily else footprint.longest_chunk(backend, computing, tokens)
        return footprint.kv_bytes(outline, context, kv_dtype, settings.batch_size, step_tokens)

    kv = kv_for(chunks[0])

    def scratch(tokens: int) -> int:
        return footprint.scratch_bytes(outline, host_backend, settings, context, tokens)

    def for_chunks(tokens: int) -> int:
        return scratch(tokens) + footprint.long_bucket_bytes(tokens) + kv_for(tokens) - kv

    fixed = runtime + draft.least_bytes + outline.trunk_bytes + elsewhere

    vulkan = vulkan_splitter(outline, machine.vulkan, settings, context)

    def with_device(room_bytes: int) -> _Sides:
        if vulkan:
            device = vulkan.split(room_bytes - kv - vulkan.host_bytes - _host_needs_beside_experts(outline, settings))
        else:
            device = plan_device(outline, backend, machine.gpu, settings, context, kv, chunks, room_bytes)
        splitter = Splitter(outline, settings, device.hot)
        all_fixed = fixed + device.charge_bytes + (0 if device.gpu_bytes else kv)
        least = all_fixed + for_chunks(chunks[0]) + max(splitter.least_bytes(), device.passing_bytes)
        return _Sides(device, splitter, all_fixed, least)

    sides = with_device(budget - fixed - for_chunks(chunks[0]))
    least_budget = sides.least_bytes
    if (vulkan and vulkan.gpu.listed.is_unified) or (machine.gpu and machine.gpu.is_unified):
        # What the device takes changes what the host needs.
        smallest = with_device(0)
        if sides.least_bytes <= budget:
            least_budget = min(smallest.least_bytes, budget)
        else:
            sides, least_budget = smallest, smallest.least_bytes
    device, splitter, fixed, least = sides
    draft_cache = draft.cache_bytes(budget - least, max(splitter.total_bytes - splitter.least_bytes(), 0))
    room = max(budget, least) - fixed - draft_cache
    chunks = [size for size in chunks if size <= max(device.most_chunk_tokens, chunks[0])]

    costs = {size: for_chunks(size) - for_chunks(chunks[0]) for size in chunks}
    chunk = choose_chunk(costs, room - for_chunks(chunks[0]), splitter, device.passing_bytes, backend.runs_on_card)

    split = splitter.split(room_for_weights := room - for_chunks(chunk))
    calls = _one_call_choices(outline, backend, settings, split, device)
    spare = min(_spare_bytes(splitter, split, room_for_weights), room_for_weights - device.passing_bytes)
    one_call = next(call for call in calls if call.peak_bytes <= spare)
    if one_call.kept_bytes:
        split = splitter.split(room_for_weights - one_call.kept_bytes)
    if vulkan and vulkan.imports:  # What it imports stays pinned, so that is only what nothing else may need.
        are_all_hot = set(split.hot) >= set(filter(None, outline.stages.experts))
        device = vulkan.split(outline.block_bytes if are_all_hot else split.cache_bytes - one_call.compiling_bytes)
    lacking = device.passing_bytes - splitter.used_bytes(split)
    split = replace(split, ring_bytes=split.ring_bytes + max(lacking, 0))
    preloads_nothing = settings.preload and split.ring_bytes and splitter.is_capped and not split.cache_bytes
    warnings = [_NOTHING_TO_PRELOAD] if preloads_nothing else []
    if one_call != calls[0]:
        warnings.append(_no_room_for(calls[0], one_call))
    growing_bytes = split.ring_bytes + split.cache_bytes if split.ring_bytes and not splitter.is_capped else 0
    hot, layers, stages = {*split.hot, *device.hot, range(0)}, range(outline.config.layers), outline.stages
    plan = Plan(
        model=outline.name,
        mem_available_bytes=machine.available_bytes,
        reserve_bytes=reserve,
        budget_bytes=budget,
        budget_origin=machine.origin if settings.memory is None else "the memory setting",
        least_budget_bytes=least_budget - elsewhere + sum(each.least_budget_bytes for each in others),
        runtime_bytes=runtime + one_call.kept_bytes + footprint.long_bucket_bytes(chunk),
        draft_bytes=draft.least_bytes + draft_cache,
        trunk_bytes=outline.trunk_bytes,
        table_bytes=outline.table_bytes,
        kv_bytes=kv_for(chunk),
        scratch_bytes=scratch(chunk),
        weights_bytes=outline.trunk_bytes + outline.block_bytes,
        hot_bytes=splitter.size(split.hot),
        ring_bytes=split.ring_bytes,
        cache_bytes=split.cache_bytes,
        device_bytes=device.slab_bytes,
        layer_bytes=tuple(int(outline.sizes[stages.layer(i)].sum()) for i in layers),
        hot_layer_indices=tuple(i for i in layers if stages.dense[i] in hot and stages.experts[i] in hot),
        hot_dense_indices=tuple(i for i in layers if stages.dense[i] in hot),
        context=context,
        batch_size=settings.batch_size,
        chunk_tokens=chunk,
        kv_dtype=kv_dtype,
        threads=threads,
        warnings=tuple(warnings),
        gpu_bytes=device.gpu_bytes,
        gpu_budget_bytes=device.gpu_budget_bytes,
        other_devices_bytes=elsewhere,
        companions=machine.companions,
        vulkan=describe_vulkan(vulkan, device.placement) if vulkan and device.placement else None,
        _layout=Layout(
            backend=backend,
            host_backend=host_backend,
            placement=_place(splitter, split, settings, device),
            shard=outline.shard,
            is_encoder=outline.config.is_encoder,
            one_call=one_call,
            device_hot_bytes=device.hot_bytes,
            device_kept_bytes=device.hot_bytes + device.cache_slot_bytes,
            device_charge_bytes=device.charge_bytes,
            stated_reserve_bytes=settings.reserve or 0,
            lendable_cache_bytes=split.cache_bytes if growing_bytes else 0,
            unused_bytes=unused_bytes(outline, machine, one_call, growing_bytes, scratch(chunk), scratch(1)),
        ),
        _other_devices=others,
    )
    return plan, Splits(splitter, split, device)


def _host_needs_beside_experts(outline: Outline, settings: Settings) -> int:
    """For a device that copies experts out of the host's own memory: all that every token uses, and a whole ring."""
    splitter, stages = Splitter(outline, settings), outline.stages
    dense = [*stages.dense, stages.output]
    return splitter.least_bytes() + splitter.size(dense) + splitter.full_ring(dense)


def _draft_sizes(draft: Outline | None, backend: Backend, settings: Settings, context: int) -> DraftSizes:
    if draft and is_predictor(draft.family):
        return predictor_sizes(draft, backend, settings, context)
    return DraftSizes(footprint.draft_bytes(draft, backend, settings, context) if draft else 0, most_cache_bytes=0)


def _one_call_choices(
    outline: Outline, backend: Backend, settings: Settings, split: Split, device: DeviceSplit
) -> list[OneCall]:
    hot, stages = {*split.hot, *device.hot}, outline.stages
    is_leased = not hot.issuperset(stage for stage in (*stages.dense, *stages.experts, stages.output) if stage)
    is_leased |= bool(has_vulkan := device.placement and device.placement.vulkan)
    is_built_in = settings.policy in list(POLICIES) and settings.prefetcher in list(PREFETCHERS)
    can_lease = is_built_in and (backend.runs_on_card or has_vulkan or not device.slab_bytes)
    can_fuse = backend.fuses_layers and outline.shard.total == 1 and not outline.config.is_encoder
    if not can_fuse or (is_leased and not can_lease):
        return [OneCall()]
    return choices(outline, is_leased, has_batches=settings.speculation or settings.batch_size > 1)


def _spare_bytes(splitter: Splitter, split: Split, room: int) -> int:
    """What the weights leave of their room, and half of a cache that has no set size."""
    unused = room - splitter.used_bytes(split)
    return max(unused, 0) + (0 if splitter.is_capped else split.cache_bytes // 2)


def _no_room_for(wanted: OneCall, chosen: OneCall) -> str:
    steps = "A step of several tokens" if chosen.most_tokens else "Each step"
    return (
        f"{steps} takes a call for each layer, which is a little slower: compiling it as one needs "
        f"{format_size(wanted.peak_bytes)} that the weights can spare."
    )


def affordable_batch(outline: Outline, machine: Machine, settings: Settings) -> int:
    """The most sequences whose KV cache leaves a resident model so, and takes a quarter of another's room at most."""
    if outline.config.is_encoder:  # Its steps take as many texts as fit, whatever the batch size.
        return 1
    alone = plan_for(outline, machine, replace(settings, batch_size=1))
    for size in range(footprint.SERVED_BATCH, 1, -1):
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


def _notices(outline: Outline, machine: Machine, settings: Settings) -> Iterator[str]:
    if settings.host_compute and machine.vulkan:
        yield "host_compute has no effect: the CPU always computes what a Vulkan device lacks."
    elif settings.host_compute and not (machine.gpu or settings.device_memory):
        yield "host_compute has no effect without a GPU."
    elif settings.host_compute and not choose_backend(for_gpu(settings, machine.gpu).kernels).runs_on_card:
        yield "With host_compute, an answer's last bits depend on where its experts happened to be."
    if settings.prefer_cached and outline.config.top_k > 1:
        yield (
            f"prefer_cached = {settings.prefer_cached:g} trades accuracy for speed: answers depend on which experts "
            "happen to be in memory. The predicted speed leaves out its gain."
        )
    elif settings.prefer_cached:
        yield "prefer_cached has no effect unless a token picks several experts."
    if rounding := choose_backend(settings.kernels).coarse_rounding:
        yield f"kernels = {settings.kernels} trades accuracy for speed: {rounding}."
    if settings.coordinator and settings.num_hosts == 1:
        yield "coordinator has no effect without num_hosts."
    if settings.gpu_memory and not (machine.gpu or machine.vulkan):
        yield "gpu_memory has no effect, because other settings ask for the CPU."
    if isinstance(outline.config, EncoderConfig):
        yield from encoder_notices(outline.name, outline.config, settings, footprint.usual_context(outline, settings))
    if (settings.size or settings.steps) and not isinstance(outline.config, StackConfig):
        yield f"{outline.name} makes no pictures, so size and steps have no effect."
    if outline.config.is_multimodal and outline.family.model_type not in TOWERS:
        yield f"{outline.name} is multimodal. Only its text model runs."
    if _loads_everything(outline, settings):
        keys = _TIERING_KEYS if settings.tiering else ("hot_layers", *_TIERING_KEYS)
        idle = [key for key in keys if getattr(settings, key) != getattr(Settings, key)]
        if settings.reader == "mmap":
            idle.append("reader = mmap")
        if idle:
            cause = "Every layer is hot" if settings.tiering else "Tiering is off"
            yield f"{cause}, so all weights are loaded and these have no effect: {', '.join(idle)}."


def _context(outline: Outline, settings: Settings) -> int:
    most = outline.config.max_context
    if settings.context and settings.context > most:
        raise SettingsError(f"context is {settings.context} tokens, but {outline.name} takes at most {most}.")
    return footprint.usual_context(outline, settings)


def usual_reserve(available_bytes: int) -> int:
    return min(max(available_bytes // 20, LEAST_RESERVE_BYTES), 2 * GIB)


def _budget(machine: Machine, settings: Settings) -> tuple[int, int]:
    """The reserve and the budget. A stated budget keeps only a stated reserve."""
    if settings.memory is not None:
        return settings.reserve or 0, settings.memory - (settings.reserve or 0)
    reserve = usual_reserve(machine.available_bytes) if settings.reserve is None else settings.reserve
    return reserve, machine.available_bytes - reserve


def _place(splitter: Splitter, split: Split, settings: Settings, device: DeviceSplit) -> Placement:
    needed = splitter.size(split.hot) + split.ring_bytes
    limit = needed + split.cache_bytes
    if not splitter.is_capped:  # The cache borrows the KV pages and scratch that are not in use.
        limit = max(splitter.total_bytes if splitter.limit_bytes is None else splitter.limit_bytes, needed)
    is_firm = settings.hot_layers is not None or settings.placement or settings.pin
    if on_device := device.placement:  # A Vulkan device that copies needs nothing of the host's.
        is_firm = is_firm or not on_device.vulkan or on_device.vulkan.access.imports
    return Placement(
        host_hot=splitter.blocks(split.hot),
        host_limit_bytes=limit,
        device=device.placement,
        needed_bytes=needed,
        least_bytes=needed if is_firm else min(splitter.full_ring(()), needed),
    )
