"""From a spec to the variants that are run."""

import dataclasses
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from colibri_jax.kernels.registry import PLAIN_KERNELS, choose_backend
from colibri_jax.lab.ablations.run_folder import Variant
from colibri_jax.lab.ablations.spec import Conditions, Spec, split
from colibri_jax.notation.sizes import exact_size
from colibri_jax.settings.schema import Settings

# These have no effect once everything is loaded.
_TIERING = (
    "hot_layers",
    "hot_layer_limit",
    "cache_size",
    "preload",
    "prefetch",
    "prefetcher",
    "policy",
    "prefer_cached",
)
_ROOM = ("memory", "reserve", "memory_limit", "device_memory", "gpu_memory", "gpu_layers", "reader", "pin")
# A variant is compared with a baseline that has the same of these.
_WORKLOAD = ("cache", "prompt_tokens", "max_tokens", "rounds", "concurrency", "raw", "temperature", "seed")
_DEFAULTS = {field.name: field.default for schema in (Settings, Conditions) for field in dataclasses.fields(schema)}
_DEFAULTS |= {"speculation": False, "prefix_reuse": False}


def variants_of(spec: Spec) -> list[Variant]:
    """The baselines come first. A variant that is the same as its baseline serves as it."""
    wanted = [(changes, _complete(spec, spec.base | changes)) for changes in _changes(spec)]
    baselines: list[Variant] = []
    variants: list[Variant] = []
    for changes, values in wanted:
        name = None
        if spec.baseline is not None:
            workload = {key: value for key, value in changes.items() if key in _WORKLOAD}
            plain = _baseline(spec, workload)
            name = next(
                (_name(own) for own, other in wanted if _effective_settings(other) == _effective_settings(plain)), None
            )
            if name is None:
                name = ", ".join(filter(None, ["baseline" if spec.baseline else "untiered", _name(workload)]))
                if name not in (each.name for each in baselines):
                    baselines.append(_variant(name, {}, plain, name))
        variants.append(_variant(_name(changes), changes, values, name))
    return baselines + variants


def answer_key(variant: Variant) -> str:
    """Everything that may affect the output. Variants with equal keys must give the same output."""
    return f"{unmasked_answer_key(variant)} {variant.conditions.get('masked_experts')}"


def unmasked_answer_key(variant: Variant) -> str:
    settings, conditions = variant.settings, variant.conditions
    keys = ["device", "host_compute", "prefer_cached", "kernels", "kv_dtype", "quantize", "context"]
    # The spec does not tell whose GPU it is, and another maker's runs plain JAX.
    kernels = settings.get("kernels") or (PLAIN_KERNELS if settings.get("device") == "gpu" else None)
    if not choose_backend(kernels).is_batch_invariant:
        keys.append("chunk_tokens")
    asked = [conditions.get(key, _DEFAULTS[key]) for key in ("model", *_WORKLOAD) if key != "cache"]
    return repr(([settings.get(key) for key in keys], asked))


def _changes(spec: Spec) -> Iterator[dict[str, Any]]:
    if spec.method.grid:
        return (dict(zip(spec.vary, values, strict=True)) for values in product(*spec.vary.values()))
    return ({name: value} for name, values in spec.vary.items() for value in values)


def _baseline(spec: Spec, workload: Mapping[str, Any]) -> dict[str, Any]:
    changes = spec.baseline or {"tiering": False, **dict.fromkeys(_TIERING + _ROOM)}
    return _complete(spec, {**spec.base, **changes, **workload})


def _complete(spec: Spec, given: Mapping[str, Any]) -> dict[str, Any]:
    """Speculation and prefix reuse would blur any other effect, so they are off unless the spec asks for them."""
    values = {name: value for name, value in given.items() if value is not None}
    values.setdefault("model", spec.base["model"])
    values.setdefault("speculation", "draft" in given or "speculation" in given)
    values.setdefault("prefix_reuse", "prefix_reuse" in given)
    # A GPU rounds differently, so no variant may come to one, or leave one, by a side effect of another setting.
    for_gpu = {"gpu_memory", "gpu_layers"} & {*spec.vary, *filter(spec.base.get, spec.base)}
    values.setdefault("device", "gpu" if for_gpu and values.get("gpu_layers") != 0 else "cpu")
    if values.get("concurrency", 1) > 1:
        values.setdefault("batch_size", values["concurrency"])
    if "prompt_tokens" in values:
        values.setdefault("context", values["prompt_tokens"] + values.get("max_tokens", Conditions.max_tokens))
    return values


def _effective_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    if values.get("hot_layers") == "all" or values.get("tiering") is False:
        values = {name: value for name, value in values.items() if name not in _TIERING} | {"tiering": False}
    return {name: value for name, value in values.items() if value != _DEFAULTS[name]}


def _variant(name: str, changes: dict[str, Any], values: Mapping[str, Any], baseline: str | None) -> Variant:
    settings, conditions = split(values)
    return Variant(name, changes, settings, vars(conditions), baseline)


def _name(changes: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={spell_value(key, value)}" for key, value in changes.items())


def spell_value(key: str, value: Any) -> str:
    if value is None:
        return "none" if key == "masked_experts" else "default"
    if isinstance(value, bool):
        return "on" if value else "off"
    return exact_size(value) if key == "memory_limit" else str(value)
