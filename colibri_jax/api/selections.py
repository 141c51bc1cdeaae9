"""Check the positions, layers and experts that a user picks."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from colibri_jax.errors import PromptError, SettingsError
from colibri_jax.store.outline import Outline


def indices(chosen: Iterable[Any] | None, count: int, what: str) -> list[int]:
    """All, if none are chosen. A negative one counts from the end."""
    if chosen is None:
        return list(range(count))
    if not isinstance(values := listed(chosen), list) or not values:
        raise SettingsError(f"Give a list with at least one {what}, not {chosen!r:.80}.")
    for value in values:
        if not is_whole(value) or not -count <= int(value) < count:
            raise SettingsError(f"There is no {what} {value!r:.80}: the {what}s are 0 to {count - 1}.")
    return [int(value) % count for value in values]


def listed(chosen: Any) -> Any:
    """A list of Python's own values, which can be read again. What is not iterable stays a single value."""
    values = _plain(chosen)
    return list(map(_plain, values)) if isinstance(values, Iterable) else values


def is_whole(value: Any) -> bool:
    """A boolean is not: a mask would be taken for the indices 0 and 1."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def is_batch(token_ids: Any) -> bool:
    if hasattr(token_ids, "ndim"):
        return token_ids.ndim == 2 and len(token_ids) > 0
    return isinstance(token_ids, list | tuple) and any(np.ndim(np.asarray(each, object)) for each in token_ids[:1])


def rows_of(chosen: Iterable[int] | None, lengths: Sequence[int], what: str = "logits") -> list[list[int]]:
    if chosen is None and min(lengths) != max(lengths):
        raise PromptError(
            f"The sequences have from {min(lengths)} to {max(lengths)} tokens, so their {what} make no array. "
            "Pass positions, such as [-1]."
        )
    chosen = listed(chosen)
    return [indices(chosen, length, "position") for length in lengths]


def expert_masks(masked: Mapping[int, Iterable[int]], outline: Outline) -> dict[int, NDArray[np.bool_]]:
    config = outline.config
    if not isinstance(masked, Mapping) or (masked and not config.experts):
        raise SettingsError("masked_experts maps each layer to a list of its experts, in a model that has experts.")
    masks: dict[int, NDArray[np.bool_]] = {}
    for key, experts in masked.items():
        (layer,) = indices([key], config.layers, "layer")
        mask = masks.setdefault(layer, np.zeros(config.experts, bool))
        if (chosen := listed(experts)) != []:
            mask[indices(chosen, config.experts, "expert")] = True
        spec = outline.layers[layer].experts
        if mask.any() and spec and not spec.is_scored:
            raise SettingsError(f"Layer {layer} does not pick its experts by score, so none can be masked there.")
        if (left := config.experts - mask.sum()) < config.top_k:
            raise SettingsError(f"That leaves layer {layer} with {left} experts, and each token takes {config.top_k}.")
    return masks
