"""An ablation's spec: a base configuration, what to ask, and what to vary."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from colibri_jax.errors import SettingsError
from colibri_jax.lab.ablations.masks import mask_text, parse_mask
from colibri_jax.notation.sizes import MIB, format_size
from colibri_jax.settings.config_files import Entry, read_text, yaml_entries
from colibri_jax.settings.configuration import from_anywhere, spelled
from colibri_jax.settings.fields import choice, model_name, number, setting, size, suggestion, switch, whole
from colibri_jax.settings.schema import Settings

MAX_BYTES = 1 * MIB
MAX_VARIANTS = 500
DEFAULT = ("default", "null", "~", "")  # Among the values to vary, these stand for leaving the setting out.
PROMPTS = (
    "Explain how a suspension bridge carries its load.",
    "Write a Python function that merges two sorted lists.",
)


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise SettingsError(f"{value!r:.80} is not a text.")
    return value


def _texts(value: Any) -> tuple[str, ...]:
    return tuple(map(_text, value if isinstance(value, list) and value else [value]))


@dataclass(frozen=True)
class Conditions:
    """What a trial depends on besides the engine's settings. Each may vary as they do."""

    model: str = setting("", lambda value: from_anywhere(model_name(value)), "What to run.")
    cache: str = setting("cold", choice("cold", "warm", "hot"), "What has happened before the first request.")
    memory_limit: int | None = setting(None, size, "A cgroup's limit on the trial.")
    prompt_tokens: int | None = setting(None, whole(1, 1 << 26), "Ask with prose of this length, not the prompts.")
    max_tokens: int = setting(32, whole(2, 1 << 26), "The length of each answer.")
    rounds: int | None = setting(None, whole(2, 1000), "Take the prompts as the turns of one conversation.")
    concurrency: int = setting(1, whole(1, 1024), "How many requests are made at once.")
    raw: bool = setting(False, switch, "Skip the chat template.")
    temperature: float = setting(0.0, number(0, 100), "Of the answers.")
    seed: int = setting(0, whole(0, (1 << 63) - 1), "Of the answers.")
    masked_experts: str | None = setting(None, parse_mask, "Experts that no router may pick, as LAYERS:EXPERTS.")
    trace: bool = setting(False, switch, "Keep each trial's trace in the run folder.")


@dataclass(frozen=True)
class Method:
    name: str = setting("ablation", _text, "The report's title.")
    prompts: tuple[str, ...] = setting(PROMPTS, _texts, "Asked in turn.")
    repeats: int = setting(3, whole(1, 100), "Trials of each variant.")
    grid: bool = setting(False, switch, "Try every combination of what varies, and not each alone.")
    timeout_s: float = setting(3600.0, number(0.001, 1e6), "After which a trial is stopped.")
    quality: bool = setting(False, switch, "Measure perplexity, and KL divergence from the baseline.")
    quality_text: str | None = setting(None, _text, "To measure them on.")


_CONDITIONS, _METHOD = ({f.name: f.metadata["parse"] for f in dataclasses.fields(s)} for s in (Conditions, Method))
_SECTIONS = ("base", "vary", "baseline")


@dataclass(frozen=True)
class Spec:
    """The values are plain data. `base` holds conditions as well as settings."""

    method: Method
    base: dict[str, Any]
    vary: dict[str, list[Any]]
    baseline: dict[str, Any] | None  # Changes to the base. Empty means untiered; None means no baseline.

    def to_yaml(self) -> str:
        method = {k: list(v) if isinstance(v, tuple) else v for k, v in vars(self.method).items() if v is not None}
        vary = {name: [_as_item(value) for value in values] for name, values in self.vary.items()}
        baseline = "none" if self.baseline is None else self.baseline or "untiered"
        values = {**method, "base": self.base, "vary": vary, "baseline": baseline}
        return yaml.safe_dump(values, sort_keys=False, width=120)


def split(values: Mapping[str, Any]) -> tuple[dict[str, Any], Conditions]:
    """The engine's settings, and the rest."""
    conditions = Conditions(**{name: value for name, value in values.items() if name in _CONDITIONS})
    return {name: value for name, value in values.items() if name not in _CONDITIONS}, conditions


def read_spec(source: Path | Mapping[str, Any], model: str | os.PathLike[str] | None = None) -> Spec:
    """`model` takes the place of the spec's."""
    if isinstance(source, Mapping):
        text, where, name = yaml.safe_dump(_plain(source), sort_keys=False), "the spec", Method.name
        if len(text) > MAX_BYTES:
            raise SettingsError(f"The spec is larger than {format_size(MAX_BYTES)}, the limit.")
    else:
        text, where, name = read_text(source, MAX_BYTES, "spec"), str(source), source.stem
    method: dict[str, Any] = {"name": name}
    sections: dict[str, list[Entry]] = {section: [] for section in _SECTIONS}
    has_baseline, seen = True, set()
    for entry in yaml_entries(text, where):
        key = entry.key.lower().replace("-", "_")
        if key in seen:
            raise SettingsError(f"{entry.key} is given twice (in {entry.where}). Keep one of them.")
        seen.add(key)
        section, _, inner = key.partition(".")
        if section in _SECTIONS and inner:
            sections[section].append(entry._replace(key=inner))
        elif section in _CONDITIONS and (not inner or section == "masked_experts"):
            sections["base"].append(entry._replace(key=key))
        elif key == "baseline" and entry.value is not None:
            has_baseline = _parse(choice("untiered", "none"), entry) == "untiered"
        elif key not in (*_METHOD, *_SECTIONS) or (key in _SECTIONS and entry.value is not None):
            raise SettingsError(_unknown(entry, key))
        elif entry.value is not None:
            method[key] = _parse(_METHOD[key], entry)
    is_masked = any(entry.key == "masked_experts" for entries in sections.values() for entry in entries)
    method.setdefault("quality", is_masked or "quality_text" in method)
    if model and any(entry.key == "model" for entry in sections["vary"]):
        raise SettingsError(f"{where} varies the model, so --model cannot take its place. Edit the list in the spec.")
    if empty := [entry for entry in sections["baseline"] if entry.value is None]:
        raise SettingsError(f"baseline.{empty[0].key} has no value (in {empty[0].where}).")
    base = _values(sections["base"]) | ({"model": from_anywhere(model)} if model else {})
    baseline = _values(sections["baseline"]) if has_baseline else None
    return _checked(Spec(Method(**method), base, _axes(sections["vary"]), baseline), where)


def _checked(spec: Spec, where: str) -> Spec:
    models = spec.vary.get("model", [None])
    if "model" not in spec.base:
        if None in models:
            raise SettingsError(f"{where} names no model. Set `model`, or pass --model.")
        spec.base["model"] = models[0]
    if not spec.vary:
        raise SettingsError(f"{where} varies nothing. Add a section such as `vary: {{hot_layers: [0, 8, all]}}`.")
    count = (math.prod if spec.method.grid else sum)(map(len, spec.vary.values()))
    if count > MAX_VARIANTS:
        raise SettingsError(f"{where} makes {count} variants; the limit is {MAX_VARIANTS}.")
    named = {name for part in (spec.base, spec.vary, spec.baseline or {}) for name in part}
    if "rounds" in named and ("prompt_tokens" in named or spec.base.get("raw") or any(spec.vary.get("raw", ()))):
        raise SettingsError(f"{where} sets rounds, which is a chat over the prompts. Leave out prompt_tokens and raw.")
    return spec


def _axes(entries: Sequence[Entry]) -> dict[str, list[Any]]:
    axes: dict[str, list[Any]] = {}
    for entry in entries:
        if not isinstance(entry.value, list) or not entry.value:
            raise SettingsError(f"vary.{entry.key} needs a list of values in brackets (in {entry.where}).")
        items = [None if item.strip().lower() in DEFAULT else item for item in entry.value]
        found = [_values([entry._replace(value=item)]) for item in items]
        if (name := next((name for each in found for name in each), None)) is None or name in axes:
            raise SettingsError(f"vary.{entry.key} {'repeats ' + name if name else 'has no value'} (in {entry.where}).")
        axes[name] = values = [each.get(name) for each in found]
        if twice := [item for index, item in enumerate(entry.value) if values[index] in values[:index]]:
            raise SettingsError(f"vary.{entry.key} has the value {twice[0]} twice (in {entry.where}).")
    if None not in axes.get("masked_experts", [None]):  # What a mask costs shows only beside a run without one.
        axes["masked_experts"].insert(0, None)
    return axes


def _values(entries: Sequence[Entry]) -> dict[str, Any]:
    """Conditions, and settings in any of their spellings."""
    values: dict[str, Any] = {}
    for entry in entries:
        if (key := entry.key.lower().replace("-", "_")) in values:
            raise SettingsError(f"{entry.key} is given twice (in {entry.where}). Keep one of them.")
        if key == "heat_file":
            raise SettingsError(f"Each trial has a heat profile of its own. Leave out heat_file (in {entry.where}).")
        if key.startswith("masked_experts."):
            raise SettingsError(f'Write masked_experts as one text, such as "3:0,5 7:1" (in {entry.where}).')
        if key in _CONDITIONS and entry.value is not None:
            values[key] = _parse(_CONDITIONS[key], entry)
    return values | spelled([e for e in entries if e.key.lower().replace("-", "_") not in _CONDITIONS], _CONDITIONS)


def _parse(parser: Any, entry: Entry) -> Any:
    try:
        return parser(entry.value)
    except SettingsError as error:
        raise SettingsError(f"{entry.key}: {error} (In {entry.where}.)") from None


def _unknown(entry: Entry, key: str) -> str:
    if key in _SECTIONS:
        return f"{key} is a section, with a `setting: value` on each indented line (in {entry.where})."
    known, first = (*_METHOD, *_CONDITIONS, *_SECTIONS), key.partition(".")[0]
    cure = " It is a setting: put it under base or vary." if first in Settings.__dataclass_fields__ else ""
    cure = cure or suggestion(first, set(known) - {first}) or f" These exist: {', '.join(known)}."
    return f"A spec has no key {entry.key:.200} (in {entry.where}).{cure}"


def _as_item(value: Any) -> Any:
    """A list among the values to vary is written as text."""
    return str(value) if isinstance(value, list) else value


def _plain_masks(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [mask_text(item) if isinstance(item, Mapping) else item for item in value]
    return mask_text(value) if isinstance(value, Mapping) else value


def _plain(value: Any, depth: int = 0) -> Any:
    """A spec from Python, as it would stand in a file."""
    if depth > 8:
        raise SettingsError("The spec is nested more than 8 deep.")
    if isinstance(value, Mapping):
        items = ((key, _plain_masks(item) if key == "masked_experts" else item) for key, item in value.items())
        return {str(key): _plain(item, depth + 1) for key, item in items}
    if isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0:
        return [_as_item(_plain(item, depth + 1)) for item in value]
    if callable(value):
        path = f"{getattr(value, '__module__', '')}:{getattr(value, '__qualname__', '<>')}"
        if path.startswith("__main__") or "<" in path:
            raise SettingsError(f"Each trial is a new process, which cannot import {path}. Put the class in a module.")
        return path
    return value if value is None or type(value) in (bool, int, float) else str(value)
