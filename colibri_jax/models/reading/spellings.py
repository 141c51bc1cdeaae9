"""Fit a source's own spelling of keys and tensors to the one that the shared parts read."""

from collections.abc import Collection, Container
from typing import Any

from colibri_jax.errors import ModelError
from colibri_jax.models.header import Fields, GgufHeader, require
from colibri_jax.models.weights import Weight

# Kinds of layer that transformers has renamed. Published configs keep the earlier names.
_EARLIER_KINDS = {
    "attention": "full_attention",
    "mamba": "linear_attention",
    "deepseek_sparse_attention": "indexed_attention",
    "qwen_sparse_attention": "indexed_attention",
}


def renamed(weight: Weight, old: str, new: str) -> Weight:
    """With `new` in place of `old` in the names that safetensors give it."""
    origins = tuple(origin._replace(tensor=origin.tensor.replace(old, new)) for origin in weight.origins["safetensors"])
    return weight.found_at("safetensors", *origins)


def with_one_added(weight: Weight) -> Weight:
    """For a model whose safetensors hold each norm's gain less one. They never hold DeltaNet's own so."""
    if not weight.name.endswith("_norm") or weight.name == "delta_norm":
        return weight
    origins = (origin._replace(change="plus_one") for origin in weight.origins["safetensors"])
    return weight.found_at("safetensors", *origins)


def with_network_width(header: GgufHeader) -> GgufHeader:
    """For a GGUF whose `feed_forward_length` need not be that of its dense networks."""
    widths = (shape[0] for name, shape in header.shapes.items() if name.endswith(".ffn_up.weight") and shape)
    if width := next(widths, 0):
        return header.overridden({"feed_forward_length": width})
    return header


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


def entries_by_layer(fields: Fields, key: str, kind: type, layers: int) -> list[Any]:
    """Empty if there is no list. One may go on over the layers that predict further tokens."""
    entries = fields.items(key, kind)
    if 0 < len(entries) < layers:
        raise ModelError(f"{fields.where}: {key} has {len(entries)} entries; it must have an entry for each layer.")
    return entries[:layers]


def layers_of_kind(
    fields: Fields, key: str, kind: str, others: Collection[str], layers: int, usual: Container[int]
) -> tuple[int, ...]:
    """The layers that the list under `key` gives this kind, and none of the `others`. Without a list, the `usual`."""
    kinds = [_EARLIER_KINDS.get(entry, entry) for entry in entries_by_layer(fields, key, str, layers)]
    for found in kinds:
        require(fields.overridden({key: found}), key, (kind, *others))
    return places_of(kind, kinds) if kinds else tuple(layer for layer in range(layers) if layer in usual)


def gguf_swiglu_limit(fields: Fields) -> float:
    """GGUF may give one for each layer, and others for the shared experts."""
    limits: set[float] = set()
    for key in "swiglu_clamp_exp", "swiglu_clamp_shexp":
        if isinstance(values := fields.get(key), list):
            limits.update(fields.numbers(key, len(values)))
        elif values is not None:
            limits.add(fields.number(key))
    if len(limits) != 1:
        raise ModelError(
            f"{fields.where}: its experts have {len(limits)} swiglu_clamp limits; exactly one is supported."
        )
    return limits.pop()
