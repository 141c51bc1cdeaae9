"""What an ablation asked of which settings, and how it measured."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from colibri_jax.errors import SettingsError
from colibri_jax.lab.ablations.results import Result
from colibri_jax.lab.ablations.run_folder import SPEC, Run
from colibri_jax.lab.ablations.spec import read_spec
from colibri_jax.lab.ablations.variants import spell_value
from colibri_jax.notation.sizes import format_size

PROMPT_CHARACTERS, SHOWN_PROMPTS = 100, 8

Lines = Iterator[tuple[str, str]]


def workload(folder: Path, run: Run, results: Sequence[Result]) -> Lines:
    """Where variants differ, each value is listed."""
    asked = [variant.conditions for variant in run.variants]
    yield "model", _each(store.get("model") for store in run.stores.values()) or _each(c.get("model") for c in asked)
    if not all(conditions.get("prompt_tokens") for conditions in asked):
        yield from _prompts(folder)
    if lengths := [conditions["prompt_tokens"] for conditions in asked if conditions.get("prompt_tokens")]:
        yield "prompt", f"English prose, of {_each(lengths)} tokens"
    if done := [result for result in results if result.good]:
        requests = _each(len(result.good[0].requests) for result in done)
        prompts, answers = _each(r.prompt_tokens for r in done), _each(r.generated_tokens for r in done)
        yield "each trial", f"{requests} requests, with {prompts} prompt tokens and {answers} generated in all"
    varied = {axis for variant in run.variants for axis in variant.changes}
    stated = {"model", "prompt_tokens", *varied}
    yield "conditions", _pairs({key: value for key, value in asked[-1].items() if key not in stated})
    yield "base settings", _pairs(_shared([each.settings for each in run.variants if each.changes], varied))
    yield "varied", ", ".join(sorted(varied))
    for name in dict.fromkeys(variant.baseline or run.variants[0].name for variant in run.variants):
        for settings in (variant.settings for variant in run.variants if variant.name == name):
            yield "baseline", f"{name}, with {_pairs(settings)}"


def method(run: Run) -> Lines:
    yield "trials", f"{run.repeats} of each, as fresh processes in turn; the median, ± half the range"
    compiled = (variant.settings.get("compile_cache", True) for variant in run.variants)
    yield "compiling", _each("before the trials" if is_kept else "in each trial" for is_kept in compiled)
    yield "store", _each(f"{s.get('model')} ({s.get('content')}) on {s.get('disk')}" for s in run.stores.values())
    free = format_size(run.available_bytes)
    yield "machine", f"{run.machine.get('cpu')}, {run.machine.get('threads')} threads, {free} free"
    yield "software", ", ".join(f"{name} {version}" for name, version in run.versions.items() if version)
    yield "began", run.started


def _prompts(folder: Path) -> Lines:
    try:
        prompts = read_spec(folder / SPEC).method.prompts
    except SettingsError as error:
        yield "prompts", f"unknown: {error}"
        return
    for text in prompts[:SHOWN_PROMPTS]:
        yield "prompt", text if len(text) <= PROMPT_CHARACTERS else f"{text[:PROMPT_CHARACTERS]}…"
    if len(prompts) > SHOWN_PROMPTS:
        yield "", f"and {len(prompts) - SHOWN_PROMPTS} more, in {SPEC}"


def _shared(settings: Sequence[Mapping[str, Any]], varied: set[str]) -> dict[str, Any]:
    pairs = (pair for each in settings[:1] for pair in each.items() if pair[0] not in varied)
    return {key: value for key, value in pairs if all(other.get(key) == value for other in settings)}


def _pairs(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={spell_value(key, value)}" for key, value in values.items() if value is not None)


def _each(values: Iterable[Any]) -> str:
    return " / ".join(dict.fromkeys(map(str, values)))
