"""Fit a source's own spelling of keys and tensors to the one that the shared parts read."""

from dataclasses import replace
from typing import Any

from colibri_jax.errors import ModelError
from colibri_jax.models.header import Fields, GgufHeader
from colibri_jax.models.weights import Weight


def renamed(weight: Weight, old: str, new: str) -> Weight:
    """With `new` in place of `old` in the names that safetensors give it."""
    origins = tuple(origin._replace(tensor=origin.tensor.replace(old, new)) for origin in weight.origins["safetensors"])
    return weight._replace(origins={**weight.origins, "safetensors": origins})


def overridden(fields: Fields, values: dict[str, Any]) -> Fields:
    return Fields({**fields.values, **values}, fields.where)


def with_one_count(header: GgufHeader, key: str) -> GgufHeader:
    """A hybrid's GGUF may list a count for each layer, with 0 where the layer has no such part."""
    if not isinstance(header.fields.get(key), list):
        return header
    counts = set(header.fields.items(key, int)) - {0}
    if len(counts) > 1:
        raise ModelError(f"{header.fields.where}: {key} differs from layer to layer, which is not supported.")
    return replace(header, fields=overridden(header.fields, {key: next(iter(counts), None)}))


def with_network_width(header: GgufHeader) -> GgufHeader:
    """For a GGUF whose `feed_forward_length` need not be that of its dense networks."""
    widths = (shape[0] for name, shape in header.shapes.items() if name.endswith(".ffn_up.weight") and shape)
    if width := next(widths, 0):
        return replace(header, fields=overridden(header.fields, {"feed_forward_length": width}))
    return with_one_count(header, "feed_forward_length")


def kinds_of_layers(fields: Fields, key: str, spellings: dict[Any, str], count: int | None = None) -> list[str]:
    """The list or the string under `key`, with each layer's entry looked up in `spellings`."""
    entries = fields.get(key)
    if not isinstance(entries, list | str) or not entries or count not in (None, len(entries)):
        raise ModelError(f"{fields.where}: {key} is {entries!r:.60}; it must have an entry for each layer.")
    for entry in entries:
        if not isinstance(entry, str | int) or entry not in spellings:
            choices = " or ".join(map(repr, spellings))
            raise ModelError(f"{fields.where}: {entry!r:.60} in {key} is not supported; only {choices} is.")
    return [spellings[entry] for entry in entries]


def places_of(kind: str, kinds: list[str]) -> tuple[int, ...]:
    return tuple(layer for layer, found in enumerate(kinds) if found == kind)
