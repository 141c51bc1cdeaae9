"""From a model's name to a model that is ready."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from colibri_jax.api.drafting import open_drafter
from colibri_jax.api.model import Model
from colibri_jax.api.room import Room
from colibri_jax.api.runtime import Runtime
from colibri_jax.api.start_log import log_engine, log_plan
from colibri_jax.engine.distributed.peers import OtherDevice
from colibri_jax.engine.engine import Engine
from colibri_jax.errors import MachineError, SettingsError
from colibri_jax.generation.encoders.scheduler import EncoderScheduler
from colibri_jax.generation.prompts import Prompts
from colibri_jax.generation.scheduler import Scheduler
from colibri_jax.generation.sequences import Sequences, open_prefix_cache
from colibri_jax.generation.speculation import Speculator
from colibri_jax.generation.vision.finder import Finder
from colibri_jax.generation.vision.sight import Sight
from colibri_jax.kernels.registry import choose_backend
from colibri_jax.machine.disk import describe_disk
from colibri_jax.machine.locking import require_lock_limit
from colibri_jax.machine.memory import peak_rss_bytes, rss_bytes, trim_heap
from colibri_jax.models.abilities import Ability, require_ability
from colibri_jax.models.drafting.predictors import is_predictor
from colibri_jax.models.family import ModelConfig
from colibri_jax.notation.sizes import format_size
from colibri_jax.plan import Plan
from colibri_jax.plan.companions import Share, beside, locate_companions, share_out, with_least_for_all
from colibri_jax.plan.devices import compute_devices, find_gpu, find_vulkan, for_gpu
from colibri_jax.plan.machine import Machine, probe_machine
from colibri_jax.plan.mappings import mapping_shortage
from colibri_jax.plan.measure.rates import RateBook
from colibri_jax.plan.plan import plans_of_other_devices
from colibri_jax.plan.planner import affordable_batch, plan_for, require_host_index
from colibri_jax.plan.refusals import require_budget
from colibri_jax.plan.survey import first_use_bytes, locate_draft, refuse_predictor, serving_for
from colibri_jax.settings.configuration import Configuration, ModelName, configure
from colibri_jax.settings.fields import SIDE_STEP
from colibri_jax.settings.schema import NO_VISION, Serving, Settings
from colibri_jax.store.locate import Where, locate_vision, locate_with, vision_source
from colibri_jax.store.outline import Outline
from colibri_jax.store.progress import Progress, silent
from colibri_jax.store.records.routing import RoutingRecord, heat_path, read_routing
from colibri_jax.store.sources.folder_layouts import is_decoder_embedder
from colibri_jax.store.sources.towers import NoTowerError
from colibri_jax.store.store import Store
from colibri_jax.text.marks import CHATML_END
from colibri_jax.text.prompting.templates import chosen_template, template_for_family, with_stable_history
from colibri_jax.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from colibri_jax.engine.distributed.hosts import Hosts

log = logging.getLogger(__name__)

SAMPLE_TEXT = "A hummingbird's wings beat quickly: def rate(hertz): return hertz"

# What a caller asks of a model. A function is shown the config of the one that was found, and may refuse it.
Need = Ability | Callable[[ModelConfig], Ability] | None


def load(model: ModelName | None = None, *, progress: Progress | None = None, **settings: Any) -> Model:
    """Load a Hugging Face name, a folder of safetensors, a GGUF file or a store, importing it on first use.

    Every setting is a keyword, and `config` names a file of them. `memory` bounds what this model adds to the
    process. `progress` is called with `(stage, done, total)` during a download, an import, the load and each prefill.
    """
    configuration, progress = configure({"model": model, **settings}, "the keywords"), progress or silent
    runtime = _open_runtime(configuration, progress, whole_process=False)
    may_generate_too = is_decoder_embedder(runtime.store.outline.family)
    return Model(runtime, partial(_reopening, configuration, progress) if may_generate_too else None)


def _reopening(configuration: Configuration, progress: Progress, settings: Settings) -> Callable[[], Runtime]:
    """Refuses a use that the source does not have, while the model is still open."""
    locate_with(configuration.model, settings)
    return partial(_open_runtime, replace(configuration, settings=settings), progress, whole_process=False)


class _Prepared(NamedTuple):
    store: Store
    draft: Store | None
    machine: Machine
    settings: Settings
    planner: Callable[[Settings, int], Plan]
    plan: Plan
    companions: Sequence[tuple[Store, Share]]
    vision: Where | NoTowerError
    serving: Serving | None


def open_model(
    configuration: Configuration,
    progress: Progress,
    whole_process: bool,
    serves: bool = False,
    needs: Need = None,
    aside_bytes: int = 0,
) -> Model:
    """A model that lacks the ability that the caller `needs` is refused before it is imported.

    `aside_bytes` of the budget are left to the caller. If it `serves`, the model comes with its companions.
    """
    return Model(_open_runtime(configuration, progress, whole_process, serves, needs, aside_bytes))


def _open_runtime(
    configuration: Configuration,
    progress: Progress,
    whole_process: bool,
    serves: bool = False,
    needs: Need = None,
    aside_bytes: int = 0,
) -> Runtime:
    started = time.perf_counter()
    if configuration.settings.host_index:
        raise SettingsError("Only host 0 answers. Start every other host with `colibri run` or `colibri serve`.")
    template = chosen_template(configuration.settings.chat_template)
    with _joined(configuration.settings) as hosts, contextlib.ExitStack() as closing:
        prepared = _prepare(configuration, progress, hosts, whole_process, serves, needs, aside_bytes)
        store, draft, _, settings, _, plan, *_ = prepared
        # The tokenizer comes first: building it takes more memory than keeping it.
        tokenizer, config = _tokenizer(store, template, settings.stable_history), store.outline.config
        if draft:
            _require_same_tokenizer(draft, tokenizer)
        trim_heap()
        companions = _open_companions(prepared, progress, closing)
        drafter = open_drafter(draft, plan, settings, config.vocabulary) if draft else None
        if drafter:
            closing.callback(drafter.engine.close)
        prefix_cache = None if config.is_encoder else open_prefix_cache(store, plan, settings, spills=serves)
        if prefix_cache:
            closing.callback(prefix_cache.close)
        engine = _engine(prepared, progress, heat=serves)
        closing.callback(engine.close)
        if hosts:
            from colibri_jax.engine.distributed.exchange import OtherHosts

            chunk_tokens = min(hosts.gather("chunk", engine.plan.chunk_tokens))
            engine.add_peer(OtherHosts(hosts, config), chunk_tokens)
        closing.pop_all()
    speculates = settings.speculation and engine.backend.is_batch_invariant
    speculator = Speculator(_token_cost(engine), drafter) if speculates else None
    load_s = time.perf_counter() - started
    log.info("ready in %.2f s", load_s)
    prompts = Prompts(tokenizer, config.vocabulary, plan.context, slides=settings.overflow == "window")
    room = Room(engine, prepared.planner, drafter)
    runtime_with = partial(Runtime, room=room, load_s=load_s, companions=companions, serving=prepared.serving)
    if plan.image:
        from colibri_jax.api.painting import open_painter  # Imports Pillow.

        return runtime_with(open_painter(engine, prepared.machine, progress), prompts)
    if config.is_encoder:
        return runtime_with(EncoderScheduler(engine, progress), prompts)
    locate_tower = partial(locate_vision, prepared.vision, settings)
    finder = Finder(store.outline, tokenizer, plan.context, settings.image_tokens, locate_tower)
    sight = Sight(engine, finder, room, progress)
    scheduler = Scheduler(engine, Sequences(engine, prefix_cache), speculator, sight, progress)
    may_read_pictures = not isinstance(prepared.vision, NoTowerError)
    return runtime_with(scheduler, replace(prompts, finder=finder), may_read_pictures=may_read_pictures)


def _open_companions(prepared: _Prepared, progress: Progress, closing: contextlib.ExitStack) -> tuple[Runtime, ...]:
    """Before the main model's weights, which leaves room to build their tokenizers."""
    runtimes = []
    for store, (plan, settings, _) in prepared.companions:
        started = time.perf_counter()
        prompts = Prompts(_tokenizer(store), store.outline.config.vocabulary, plan.context)
        trim_heap()
        for warning in plan.warnings:
            log.warning("%s", warning)
        engine = Engine(store, plan, settings, progress, *compute_devices(None, 1), watch=False)
        closing.callback(engine.close)
        room = Room(engine, partial(_kept_plan, plan))
        runtimes.append(Runtime(EncoderScheduler(engine, progress), prompts, room, time.perf_counter() - started))
    return tuple(runtimes)


def follow_lead(configuration: Configuration, progress: Progress) -> None:
    """As any host but the first: compute a shard of the experts until that one stops."""
    from colibri_jax.engine.distributed.exchange import follow

    with _joined(configuration.settings) as hosts:
        if not hosts:
            raise SettingsError("host_index needs num_hosts and a coordinator, as host 0 has them.")
        engine = _engine(_prepare(configuration, progress, hosts, whole_process=True, serves=False), progress)
        hosts.gather("chunk", engine.plan.chunk_tokens)
        log.info("ready, as host %d of %d", hosts.index, hosts.count)
        follow(hosts, engine.outline.config, engine.work)
    hosts.close()
    engine.close()
    log.info("Host 0 has stopped. Peak memory was %s.", format_size(peak_rss_bytes()))


@contextlib.contextmanager
def _joined(settings: Settings) -> Iterator["Hosts | None"]:
    if settings.num_hosts == 1:
        yield None
        return
    from colibri_jax.engine.distributed.hosts import Hosts  # One host alone must not depend on private parts of JAX.

    require_host_index(settings)
    with (hosts := Hosts(settings)).reporting_failure():
        hosts.require_alike(settings)
        yield hosts


def _prepare(
    configuration: Configuration,
    progress: Progress,
    hosts: "Hosts | None",
    whole_process: bool,
    serves: bool,
    needs: Need = None,
    aside_bytes: int = 0,
) -> _Prepared:
    """Everything up to a plan that runs. Whatever is to be refused is refused before a long import."""
    outside_bytes, settings = rss_bytes(), configuration.settings
    chooses_batch = serves and "batch_size" not in configuration.named
    gpu, vulkan = find_gpu(settings, whole_process), find_vulkan(settings)
    settings = for_gpu(settings, gpu)
    choose_backend(settings.kernels).describe()  # Refuses kernels that this machine cannot run.
    machine = probe_machine(whole_process)
    compute_devices(gpu, settings.devices)
    located = locate_with(configuration.model, settings)
    if callable(needs):
        needs = needs(located.outline.config)
    if needs in ("generate", "decide") and is_decoder_embedder(located.outline.family):
        located = locate_with(configuration.model, replace(settings, as_language_model=True))
    refuse_predictor(located.outline)
    if needs:
        require_ability(located.outline.name, located.outline.config, needs)
    draft = None if settings.host_index else locate_draft(configuration.model, settings, located.outline)
    companions = locate_companions(configuration.serving, settings, located.outline) if serves else []
    encoders = [each.outline for each in companions]
    vision = vision_source(configuration.model, located, settings)
    if settings.vision not in (None, NO_VISION) and isinstance(vision, NoTowerError):
        raise SettingsError(f"{located.outline.name} takes no --vision. {vision}")
    serving, request_bytes = None, aside_bytes
    if serves:
        serving, request_bytes = serving_for(configuration, settings, machine, located, encoders)
    fetch_bytes = sum(each.fetch_bytes for each in (located, *companions))
    draft_outline = draft.outline if draft else None

    def with_extras(probed: Machine) -> Machine:
        return replace(probed.setting_aside(request_bytes, fetch_bytes), gpu=gpu, vulkan=vulkan, draft=draft_outline)

    machine = with_extras(machine)
    machine = beside(machine, share_out(located.outline, encoders, machine, settings))
    if machine.mapping_limits:
        _require_address_space(located.outline, machine, settings, chooses_batch)
    if imports := [each for each in (located, draft, *companions) if each and each.import_bytes]:
        plan = with_least_for_all(_plan_to_load(located.outline, machine, settings))
        needed_bytes = max(first_use_bytes(plan, machine, each) for each in imports)
        require_budget(plan, needed_bytes, "import and run", machine.rounding_bytes)
    store, draft_store = located.open(progress), draft.open(progress) if draft else None
    companion_stores = [each.open(progress) for each in companions]
    if imports:
        del located, companions, imports  # They hold a record of every matrix.
        trim_heap()
        machine = with_extras(probe_machine(whole_process, outside_bytes))
    if hosts:
        hosts.require_same_store(store)
    disk, outline = describe_disk(store.weights_path), store.outline
    rates = RateBook().known(store.spread, outline.encodings, machine, settings)
    machine = replace(machine, disk=disk, rates=rates)
    routing = read_routing(heat_path(store.path, settings), outline) if machine.rates else None
    shares = share_out(outline, [each.outline for each in companion_stores], machine, settings)
    machine = beside(machine, shares)
    if chooses_batch:
        settings = replace(settings, batch_size=affordable_batch(outline, machine, settings))
    planner = partial(_runnable_plan, outline, machine, routing)
    companion_shares = list(zip(companion_stores, shares, strict=True))
    log_plan(plan := planner(settings, 0))
    return _Prepared(store, draft_store, machine, settings, planner, plan, companion_shares, vision, serving)


def _engine(prepared: _Prepared, progress: Progress, heat: bool = False) -> Engine:
    """That of this host's first device. Those of the others are its peers, each on a thread of its own."""
    store, draft, machine, settings, _, plan, *_ = prepared
    gives_hidden = draft is not None and is_predictor(draft.outline.family)
    first, *rest = compute_devices(machine.gpu, settings.devices)
    pinner = machine.gpu.pinner() if machine.gpu else None
    with contextlib.ExitStack() as closing:
        engine = Engine(store, plan, settings, progress, first, pinner, heat=heat, gives_hidden=gives_hidden)
        closing.callback(engine.close)
        for own_plan, device in zip(plans_of_other_devices(plan), rest, strict=True):
            other = Engine(store, own_plan, settings, progress, device, pinner)
            engine.add_peer(OtherDevice(other.work, other.close), other.plan.chunk_tokens)
        closing.pop_all()
    log_engine(engine, machine)
    return engine


def _kept_plan(plan: Plan, settings: Settings, aside_bytes: int) -> Plan:
    """A companion's share of the budget is settled when the server starts."""
    return plan


def _require_address_space(outline: Outline, machine: Machine, settings: Settings, chooses_batch: bool) -> None:
    if chooses_batch:
        settings = replace(settings, batch_size=affordable_batch(outline, machine, settings))
    if shortage := mapping_shortage(plan_for(outline, machine, settings), machine, outline):
        raise MachineError(shortage)


def _plan_to_load(outline: Outline, machine: Machine, settings: Settings, routing: RoutingRecord | None = None) -> Plan:
    """An image model with no set size loads if any picture fits. Each request is planned for itself."""
    plan = plan_for(outline, machine, settings, routing)
    if plan.image and not settings.size and plan.verdict == "too-small":
        smallest = plan_for(outline, machine, replace(settings, size=(SIDE_STEP, SIDE_STEP)))
        return plan if smallest.verdict == "too-small" else smallest
    return plan


def _runnable_plan(
    outline: Outline, machine: Machine, routing: RoutingRecord | None, settings: Settings, aside_bytes: int
) -> Plan:
    plan = _plan_to_load(
        outline, replace(machine, process_bytes=machine.process_bytes + aside_bytes), settings, routing
    )
    require_budget(plan, plan.least_budget_bytes, "run")
    if settings.pin:
        require_lock_limit(plan.hot_bytes)
    return plan


def _tokenizer(store: Store, template: str | None = None, stable_history: bool = False) -> Tokenizer | None:
    if not (text := store.text()):
        return None
    is_foreign = template is not None
    template = template or text.chat_template or template_for_family(store.outline.family.model_type)
    if template and stable_history:
        template = with_stable_history(template)
    tokenizer = Tokenizer(replace(text, chat_template=template))
    if is_foreign:
        tokenizer.adopt_template_ends()
        if CHATML_END in (template or "") and tokenizer.token_id(CHATML_END) is None:
            log.warning(
                "The template ends turns with %s, which is no token of this model. Pass it as a stop.", CHATML_END
            )
    return tokenizer


def _require_same_tokenizer(draft: Store, tokenizer: Tokenizer | None) -> None:
    if tokenizer and (own := _tokenizer(draft)) and own.encode(SAMPLE_TEXT) != tokenizer.encode(SAMPLE_TEXT):
        raise SettingsError(
            f"The draft {draft.outline.name} has another tokenizer than the model, so its tokens would all be wrong. "
            "Choose the smallest model of the same family."
        )


def _token_cost(engine: Engine) -> float:
    """What a second token is first taken to add to a pass. It brings experts of its own, and shares all else."""
    if engine.outline.config.experts:
        return 0.4
    return 0.03 if engine.plan.cold_bytes else 0.12
