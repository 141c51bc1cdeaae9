"""From a model's name to its plan on this machine."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from colibri_jax.errors import ColibriError, ModelError, SettingsError
from colibri_jax.kernels.registry import choose_backend
from colibri_jax.machine.disk import describe_disk
from colibri_jax.models.drafting.predictors import is_predictor, predictor_of
from colibri_jax.models.stacks.registry import is_painter, is_tower
from colibri_jax.notation.sizes import MIB, format_size
from colibri_jax.notation.urls import is_url
from colibri_jax.plan.advice import Case, advise, smaller_models
from colibri_jax.plan.card_rates import supposed_card
from colibri_jax.plan.companions import beside, locate_companions, share_out, with_least_for_all
from colibri_jax.plan.devices import find_gpu, find_vulkan, for_gpu
from colibri_jax.plan.figures import layout_of, memory_flag
from colibri_jax.plan.footprint import IMPORT_LEFTOVER_BYTES, MADE_PICTURES_BYTES, held_pictures_bytes, server_bytes
from colibri_jax.plan.machine import Link, Machine, probe_machine
from colibri_jax.plan.mappings import mapping_shortage
from colibri_jax.plan.measure.rates import RateBook
from colibri_jax.plan.plan import Plan
from colibri_jax.plan.planner import affordable_batch, plan_for
from colibri_jax.plan.speed import PROMPT_TOKENS
from colibri_jax.settings.configuration import Configuration, ModelName, configure
from colibri_jax.settings.fields import expand, number, parse_fields, setting, size, switch, whole
from colibri_jax.settings.schema import OWN_MTP, Serving, Settings
from colibri_jax.store.importing.staging import shortages
from colibri_jax.store.locate import Located, Where, locate, locate_predictor, locate_vision, locate_with, vision_source
from colibri_jax.store.manifest import is_store
from colibri_jax.store.outline import Outline
from colibri_jax.store.records.routing import heat_path, read_routing
from colibri_jax.store.sources.source import FLOATS
from colibri_jax.store.sources.towers import NoTowerError

BODY_SIZES, BODY_DIVISOR = (8 * MIB, 16 * MIB, 32 * MIB), 256  # The largest that is within this part of the budget.
VOCABULARY_PADDING = 1024  # How far models with one tokenizer may differ in the rows of their embeddings.


def _rate(value: Any) -> int:
    nbytes = size(value.strip().removesuffix("/s") if isinstance(value, str) else round(number(0, 1e18)(value)))
    if not nbytes:
        raise SettingsError("A rate must be above zero. Write a rate like 3.5G or 500MB/s.")
    return nbytes


def _latency(value: Any) -> float:
    """Seconds from a number of them, or from text with a unit."""
    if not isinstance(value, str):
        return number(0, 10)(value)
    if not (found := re.fullmatch(r"\s*([\d.]{1,20})\s*(s|ms|us|µs)\s*", value)):
        raise SettingsError(f"{value!r:.80} is not a time with its unit, like 0.2ms or 30us.")
    return number(0, 1e7)(found[1]) * {"s": 1, "ms": 1e-3}.get(found[2], 1e-6)


@dataclass(frozen=True)
class WhatIf:
    """What only a plan takes."""

    hosts: int | None = setting(None, whole(1, 256), "Plan for so many hosts like this one.")
    network_latency: float = setting(Link().latency_s, _latency, "From one host to another, such as 0.2ms or 30us.")
    network_rate: float = setting(Link().bytes_s, _rate, "What their link carries a second. Default: 117MB.")
    disk_rate: int | None = setting(None, _rate, "Plan as if the disk read this much a second, such as 3.5G.")
    gpu_rate: int | None = setting(
        None, _rate, "Plan as if the GPU's memory had this bandwidth on its data sheet, such as 500G."
    )
    link_rate: int | None = setting(None, _rate, "Plan as if the host uploaded this much a second to it, such as 25G.")
    gpu_tflops: float | None = setting(
        None, number(1e-6, 1e6), "Plan as if its products reached so many TFLOPS in a prompt. Default: by --gpu-rate."
    )
    prompt_tokens: int | None = setting(
        None, whole(1, 1 << 26), "Predict the first token's time for so long a prompt. Default: 512, or as many as fit."
    )
    target_tok_s: float | None = setting(None, number(1e-6, 1e6), "Find the memory that this decode speed needs.")
    remeasure: bool = setting(False, switch, "Measure the machine's rates again.")

    @property
    def describes_card(self) -> bool:
        return bool(self.gpu_rate or self.link_rate or self.gpu_tflops)


def make_plan(model: ModelName | None = None, **keywords: Any) -> Plan:
    """What `load` would do with these arguments, how fast it would be, and what would help. No weights are read.

    It also takes the fields of `WhatIf`, such as `disk_rate` and `hosts`. A folder needs only its `config.json`.
    """
    what_if = {name: keywords.pop(name, None) for name in WhatIf.__dataclass_fields__}
    configuration = configure({"model": model, **keywords}, "the keywords")
    return survey(configuration, WhatIf(**parse_fields(WhatIf, what_if)), whole_process=False)


def survey(configuration: Configuration, what_if: WhatIf, whole_process: bool, serves: bool = False) -> Plan:
    settings, machine = look_at_machine(configuration.settings, what_if, whole_process)
    located = locate_with(configuration.model, settings, to_plan=True)
    outline = located.outline
    refuse_predictor(outline)
    companions = locate_companions(configuration.serving, settings, outline, to_plan=True) if serves else []
    encoders = [each.outline for each in companions]
    _, request_bytes = serving_for(configuration, settings, machine, located, encoders) if serves else (None, 0)
    machine = machine.setting_aside(request_bytes, sum(each.fetch_bytes for each in (located, *companions)))
    draft = locate_draft(configuration.model, settings, outline, to_plan=True)
    machine = replace(machine, draft=draft.outline if draft else None)
    machine = beside(machine, share_out(outline, encoders, machine, settings))
    require_answerable(what_if, plan_for(outline, machine, settings), machine)  # Before the probes take their time.
    if serves and "batch_size" not in configuration.named:
        settings = replace(settings, batch_size=affordable_batch(outline, machine, settings))
    book = RateBook(what_if.remeasure)
    if is_painter(outline.family):
        case_for(located, machine, settings, what_if, book)
        advice = None
    else:
        with_remedies = case_for(located, machine, settings, what_if, book, smaller_models(outline))
        advice = advise(with_remedies, what_if.target_tok_s).advice
    case = case_for(located, machine, settings, what_if, book.settled())  # With the rates that a run would use.
    plan = with_least_for_all(case.plan())
    if not isinstance(source := vision_source(configuration.model, located, settings), NoTowerError):
        plan = _with_vision(plan, source, case, book.settled())
    shortage = mapping_shortage(plan, machine, outline)
    cautions = *filter(None, [shortage]), *_import_cautions(plan, machine, located, companions)
    return replace(plan, advice=advice, warnings=(*plan.warnings, *cautions))


def _with_vision(plan: Plan, source: Where, case: Case, book: RateBook) -> Plan:
    """A tower that cannot be had leaves the plan for text as it is."""
    from colibri_jax.plan.vision import plan_vision

    if plan.shares > 1:
        return replace(plan, warnings=(*plan.warnings, "A model that hosts or devices share reads no pictures."))
    try:
        vision = plan_vision(locate_vision(source, case.settings), case, plan, book)
    except ColibriError as error:
        return replace(plan, warnings=(*plan.warnings, f"Pictures are not planned. {error}"))
    if plan.budget_bytes < vision.least_budget_bytes:
        warning = f"Reading a large picture needs {memory_flag(plan, vision.least_budget_bytes)}."
        return replace(plan, vision=vision, warnings=(*plan.warnings, warning))
    return replace(plan, vision=vision)


def serving_for(
    configuration: Configuration, settings: Settings, machine: Machine, located: Located, encoders: Sequence[Outline]
) -> tuple[Serving, int]:
    """A server's settings, and the memory for its requests. Where pictures may come, bodies grow with the budget."""
    serving, outline = configuration.serving, located.outline
    has_tower = not isinstance(vision_source(configuration.model, located, settings), ModelError)
    if not (has_tower or is_painter(outline.family)):
        return serving, server_bytes(outline, settings, serving, encoders)
    if "max_body" not in configuration.named:
        share = (settings.memory or machine.available_bytes) // BODY_DIVISOR
        affordable = [size for size in BODY_SIZES if size <= share]
        serving = replace(serving, max_body=max(affordable, default=serving.max_body))
    pictures_bytes = held_pictures_bytes(serving) + (0 if has_tower else MADE_PICTURES_BYTES)
    return serving, server_bytes(outline, settings, serving, encoders) + pictures_bytes


def look_at_machine(settings: Settings, what_if: WhatIf, whole_process: bool) -> tuple[Settings, Machine]:
    """The machine before any model is looked at, and the settings as they apply to it."""
    settings = replace(settings, num_hosts=what_if.hosts or settings.num_hosts)
    gpu, vulkan = find_gpu(settings, whole_process, to_plan=True), find_vulkan(settings)
    link = Link(what_if.network_latency, what_if.network_rate)
    machine = replace(probe_machine(whole_process), gpu=gpu, vulkan=vulkan, link=link)
    return for_gpu(settings, gpu if gpu and gpu.devices else None), machine


def case_for(
    located: Located,
    machine: Machine,
    settings: Settings,
    what_if: WhatIf,
    book: RateBook,
    smaller: Mapping[str, Outline] | None = None,
) -> Case:
    """The model on the machine, with its disk, its recorded routing, and the rates of its encodings and `smaller`'s."""
    outline, smaller = located.outline, smaller or {}
    encodings = {encoding for each in (outline, *smaller.values()) for encoding in each.encodings}
    rates = book.measured(located.spread(), encodings, machine, settings, what_if.disk_rate)
    if what_if.describes_card:
        card = supposed_card(what_if.gpu_rate, what_if.link_rate, what_if.gpu_tflops, rates.card)
        rates = replace(rates, card=card)
    machine = replace(machine, disk=describe_disk(located.weights_path), rates=rates)
    routing = read_routing(heat_path(located.path, settings), outline)
    return Case(outline, machine, settings, routing, smaller, what_if.prompt_tokens or PROMPT_TOKENS)


def require_answerable(what_if: WhatIf, plan: Plan, machine: Machine) -> None:
    if plan.image and (what_if.prompt_tokens or what_if.target_tok_s):
        raise SettingsError(f"{plan.model} makes pictures, and no tokens. Plan it with --size and --steps.")
    if what_if.prompt_tokens and what_if.prompt_tokens > plan.context:
        raise SettingsError(
            f"A prompt of {what_if.prompt_tokens} tokens does not fit a context of {plan.context}. Raise --context, "
            "or lower --prompt-tokens."
        )
    if what_if.describes_card and not (machine.gpu and layout_of(plan).backend.runs_on_card):
        found, cure = ("plain JAX", "Leave them out") if machine.gpu else ("the CPU", "Suppose one with --gpu-memory")
        raise SettingsError(
            f"gpu_rate, link_rate and gpu_tflops are for a GPU with the CUDA kernels, and this plan is for {found}. "
            f"{cure}."
        )


def locate_draft(name: ModelName, settings: Settings, model: Outline, to_plan: bool = False) -> Located | None:
    """A draft's precision never reaches the answer, so float weights are imported as q8_0, which is twice as fast."""
    if (draft_name := settings.draft) is None or not settings.speculation or model.config.is_encoder:
        return None
    if not choose_backend(settings.kernels).is_batch_invariant:
        raise SettingsError("A draft model needs the C++ kernels: plain JAX rounds a pass with drafts differently.")

    def find(quantize: str | None) -> Located:
        if draft_name == OWN_MTP:
            predictor_of(model.family)  # Refuses another family before anything is read.
            return locate_predictor(name, settings, quantize, to_plan)
        return locate(draft_name, settings.cold_dir, quantize, to_plan=to_plan, mirror=settings.mirror)

    draft = find(None)
    _require_match(draft.outline, model)
    is_stored = draft_name != OWN_MTP and (is_url(draft_name) or is_store(expand(draft_name)))
    return find("q8_0") if draft.outline.encodings <= FLOATS.keys() and not is_stored else draft


def refuse_predictor(model: Outline) -> None:
    if is_tower(model.family):
        raise ModelError(f"{model.name} is only a model's vision tower. Pass that model.")
    if is_predictor(model.family):
        raise ModelError(f"{model.name} is only a model's MTP layer. Pass that model, and this as its --draft.")


def _require_match(draft: Outline, model: Outline) -> None:
    def design(outline: Outline) -> str:
        hidden_width, config = predictor_of(outline.family).hidden_width(outline.config), outline.config
        return f"{outline.family.gguf_architecture} with {hidden_width} hidden values and {config.vocabulary} tokens"

    if is_predictor(draft.family) and design(draft) != design(model):
        raise SettingsError(
            f"The draft {draft.name} is the MTP layer of a {design(draft)}, and {model.name} is a {design(model)}. "
            "Choose the model's own."
        )
    theirs, ours = draft.config.vocabulary, model.config.vocabulary
    if abs(theirs - ours) > VOCABULARY_PADDING:
        raise SettingsError(
            f"The draft {draft.name} has {theirs} tokens and {model.name} has {ours}. "
            "Choose a draft with the same tokenizer, such as the smallest model of the family."
        )


def first_use_bytes(plan: Plan, machine: Machine, located: Located) -> int:
    """The least budget for a process that imports the model and then runs it."""
    return max(plan.least_budget_bytes + IMPORT_LEFTOVER_BYTES, machine.process_bytes + located.import_bytes)


def disk_shortages(located: Located) -> list[str]:
    """For a model that has no store yet."""
    if for_store := list(shortages(located.needed_bytes())):
        return for_store
    if not (located.download and any(shortages(located.peak_bytes()))):
        return []
    folder, peak_bytes = located.download.folder, located.download.peak_bytes
    return [
        f"The store has room, but not with the {format_size(peak_bytes)} of the download that lie in {folder} during "
        "the import. Free space or pass --cold-dir."
    ]


def _import_cautions(plan: Plan, machine: Machine, located: Located, companions: Sequence[Located]) -> Iterator[str]:
    if located.import_bytes:
        yield from _store_cautions(plan, located)
    imports = [each for each in (located, *companions) if each.import_bytes]
    if imports and plan.budget_bytes < (needed := max(first_use_bytes(plan, machine, each) for each in imports)):
        what = ", ".join(each.outline.name for each in imports) if companions else "the model"
        yield f"The first run also imports {what}, and needs {memory_flag(plan, needed)}."


def _store_cautions(plan: Plan, located: Located) -> Iterator[str]:
    if located.estimate:
        yield f"This plan is estimated. {located.estimate} `colibri plan {plan.model}` reads the real headers."
    if located.download:
        sizes = map(format_size, (located.download.nbytes, sum(located.peak_bytes().values())))
        yield "The first run downloads {}, and needs {} of disk with the store.".format(*sizes)
    yield from disk_shortages(located)
