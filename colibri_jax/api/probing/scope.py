"""Which points, layers and tokens a tap is for."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from colibri_jax.api.selections import indices, is_whole, listed
from colibri_jax.engine.feeds import Indices
from colibri_jax.engine.jit.points import Point, why_absent
from colibri_jax.engine.observers.taps import Site
from colibri_jax.errors import ModelError, SettingsError
from colibri_jax.store.outline import Outline

POSITION_BITS = 32


def checked_point(point: Any) -> Point:
    if not isinstance(point, str) or point not in get_args(Point):
        raise SettingsError(f"There is no point {point!r:.80}. The points are {', '.join(get_args(Point))}.")
    return point  # type: ignore[return-value]


def layers_with(point: Point, chosen: Iterable[int] | None, outline: Outline) -> list[int]:
    """If none are chosen, all that have this point."""
    layers = dict.fromkeys(indices(chosen, outline.config.layers, "layer"))
    causes = {layer: why_absent(outline, layer, point) for layer in layers}
    found = [layer for layer, cause in causes.items() if not cause]
    if not found or (chosen is not None and len(found) < len(causes)):
        layer, cause = next((layer, cause) for layer, cause in causes.items() if cause)
        others = "" if chosen is not None else " Nor has any other layer."
        raise ModelError(f"Layer {layer} has no {point}, because {cause}.{others}")
    return found


def counted_from_start(chosen: Any, what: str) -> tuple[int, ...] | None:
    """For numbers whose end is not known yet."""
    if chosen is None:
        return None
    values = listed(chosen)
    if not (isinstance(values, list) and values and all(is_whole(each) and 0 <= each < 1 << 31 for each in values)):
        raise SettingsError(f"{what} must be a list of whole numbers that count from 0, not {chosen!r:.80}.")
    return tuple(values)


def token_keys(sequences: Indices | int, positions: Indices | Sequence[int]) -> NDArray[np.int64]:
    """One number for each token of a batch, ordered by sequence and then by position."""
    return (np.asarray(sequences, np.int64) << POSITION_BITS) + np.asarray(positions, np.int64)


def is_among(keys: NDArray[np.int64], sorted_keys: NDArray[np.int64]) -> NDArray[np.bool_]:
    """As `np.isin`, which would sort a whole corpus's keys again for each pass."""
    return sorted_keys.take(np.searchsorted(sorted_keys, keys), mode="clip") == keys


@dataclass(frozen=True)
class TokenChoice:
    """Whatever is None leaves nothing out."""

    sequences: Sequence[int] | None = None
    positions: Sequence[int] | None = None
    keys: NDArray[np.int64] | None = None  # Sorted.

    @classmethod
    def in_batch(cls, batch: Sequence[Sequence[int]], positions: Iterable[int] | None) -> "TokenChoice":
        """A negative position counts from each sequence's end."""
        chosen = listed(positions)
        keys = [token_keys(index, indices(chosen, len(tokens), "position")) for index, tokens in enumerate(batch)]
        return cls(keys=np.unique(np.concatenate(keys)))

    def rows(self, site: Site) -> Indices:
        is_chosen = np.ones(len(site.positions), bool)
        for found, wanted in (site.sequences, self.sequences), (site.positions, self.positions):
            if wanted is not None:
                is_chosen &= np.isin(found, wanted)
        if self.keys is not None:
            is_chosen &= is_among(token_keys(site.sequences, site.positions), self.keys)
        return np.flatnonzero(is_chosen)
