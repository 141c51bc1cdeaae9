"""The sampling that a model's publisher recommends, by the names of `Sampling`'s options."""

import logging
from collections.abc import Mapping
from typing import Any

log = logging.getLogger(__name__)

# For each option: its key in a GGUF, after `general.sampling.`, and the least and the most that it may be.
_OPTIONS = {
    "temperature": ("temp", 0, 100),
    "top_k": ("top_k", 0, 1 << 31),
    "top_p": ("top_p", 0, 1),
    "min_p": ("min_p", 0, 1),
    "repetition_penalty": ("penalty_repeat", 0.01, 100),
}
_FLOAT32_DIGITS = 6  # A GGUF holds 0.6 as 0.60000002.


def from_generation_config(config: Mapping[str, Any]) -> dict[str, float]:
    values = _checked({name: config.get(name) for name in _OPTIONS})
    if config.get("do_sample") is False:
        return values | {"temperature": 0.0}
    return _with_temperature(values, samples=bool(config.get("do_sample")))


def from_gguf_metadata(metadata: Mapping[str, Any]) -> dict[str, float]:
    values = {name: metadata.get(f"general.sampling.{key}") for name, (key, *_) in _OPTIONS.items()}
    return _with_temperature(_checked(values), samples=False)


def _with_temperature(values: dict[str, float], samples: bool) -> dict[str, float]:
    """A model that is meant to sample, and names no temperature, means 1."""
    return {"temperature": 1.0} | values if samples or values.keys() & {"top_k", "top_p", "min_p"} else values


def _checked(values: Mapping[str, Any]) -> dict[str, float]:
    """A bad value is no reason to refuse the weights."""
    kept: dict[str, float] = {}
    for name, value in values.items():
        _, least, most = _OPTIONS[name]
        if value is None or (name == "top_k" and value == -1):  # vLLM's way to say none.
            continue
        if type(value) in (int, float) and least <= value <= most:
            kept[name] = int(value) if name == "top_k" else round(float(value), _FLOAT32_DIGITS)
        else:
            log.warning(
                "The model's own %s is %.80r, which is not from %g to %g. It is left out.", name, value, least, most
            )
    return kept
