"""Changes to the values at a point."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from colibri_jax.api.probing.recording import Recording, require_recording
from colibri_jax.api.probing.scope import (
    TokenChoice,
    checked_point,
    counted_from_start,
    is_among,
    layers_with,
    token_keys,
)
from colibri_jax.api.selections import indices, listed
from colibri_jax.engine.jit.points import PICK_POINTS, Point
from colibri_jax.engine.observers.taps import Site, Values, require_shape
from colibri_jax.errors import SettingsError
from colibri_jax.store.outline import Outline

SLICE_BYTES = 1 << 18  # A change gets about so much at a time, which keeps its temporary arrays small.
EXPERT_POINTS: tuple[Point, ...] = ("router_logits", *PICK_POINTS)

Change = Callable[[Values, Site], ArrayLike]


@dataclass(frozen=True)
class Edit:
    """For `Model.intervene`: `change(values, site)` gives what replaces the values at `point`.

    It is given a NumPy array `[tokens, ...]` of some of the chosen tokens, with all their heads or experts. Only the
    chosen `heads` or `experts` of its result are used. A choice that is None leaves nothing out.
    """

    point: Point
    change: Change
    _: KW_ONLY
    layers: Iterable[int] | None = None
    positions: Iterable[int] | None = None
    sequences: Iterable[int] | None = None
    heads: Iterable[int] | None = None
    experts: Iterable[int] | None = None

    def __post_init__(self) -> None:
        checked_point(self.point)
        if not callable(self.change):
            raise SettingsError(f"An edit's change is a function of values and a site, not {self.change!r:.80}.")
        for name, points in ("heads", ("heads",)), ("experts", EXPERT_POINTS):
            if getattr(self, name) is not None and self.point not in points:
                raise SettingsError(f"{name} can be chosen at {', '.join(points)}, and not at {self.point}.")
        for name in "positions", "sequences", "heads", "experts":
            object.__setattr__(self, name, counted_from_start(getattr(self, name), name))
        if isinstance(layers := listed(self.layers), list):
            object.__setattr__(self, "layers", tuple(layers))

    @classmethod
    def zero(cls, point: Point, **choices: Any) -> Self:
        return cls(point, lambda values, site: np.zeros_like(values), **choices)

    @classmethod
    def scale(cls, point: Point, factor: ArrayLike, **choices: Any) -> Self:
        """`factor` is a number, or an array that broadcasts to one token's values."""
        return cls(point, _Arithmetic(np.multiply, factor), **choices)

    @classmethod
    def add(cls, point: Point, offset: ArrayLike, **choices: Any) -> Self:
        """`offset` is a number, or an array that broadcasts to one token's values."""
        return cls(point, _Arithmetic(np.add, offset), **choices)

    @classmethod
    def patch(cls, source: Recording, **choices: Any) -> Self:
        """Give each token the values that were recorded at its sequence and position, if there are any.

        A recording of one sequence serves all. A pick is patched only if that token picked the same expert then.
        """
        change = _Patch(require_recording(source))
        return cls(source.point, change, **({"layers": list(source)} | choices))


class Editor:
    """The tap that applies an `Edit` to one model."""

    def __init__(self, edit: Edit, outline: Outline) -> None:
        if not isinstance(edit, Edit):
            raise SettingsError(f"intervene takes each change as an Edit, such as Edit.zero(...), not {edit!r:.80}.")
        self.point, self.layers, self._edit = edit.point, layers_with(edit.point, edit.layers, outline), edit
        if edit.point == "before_experts":
            raise SettingsError(
                "before_experts can only be read, since the router has taken it by then. Edit attention_output."
            )
        self._experts = None if edit.experts is None else indices(edit.experts, outline.config.experts, "expert")
        sequences, positions = (None if each is None else list(each) for each in (edit.sequences, edit.positions))
        self._tokens = TokenChoice(sequences, positions)
        if isinstance(edit.change, _Patch):
            edit.change.require(self.layers, self._tokens)

    def visit(self, values: Values, site: Site) -> None:
        chosen, step = self._tokens.rows(site), max(SLICE_BYTES // values[0].nbytes, 1)
        for start in range(0, len(chosen), step):
            rows = chosen[start : start + step]
            changed = self._edit.change(given := values[rows], part := site.only(rows))
            require_shape(changed, given.shape, f"The edit of {self.point}", "values")
            values[rows] = self._finite(np.where(self._units(given, part), changed, values[rows]), site.layer)

    def _units(self, values: Values, site: Site) -> NDArray[np.bool_]:
        """Which heads, experts or picks are to change, in a shape that broadcasts to the values."""
        units = np.arange(values.shape[1])[None] if site.experts is None else site.experts
        chosen = self._experts
        if self._edit.heads is not None:
            chosen = indices(self._edit.heads, values.shape[1], "head")
        is_chosen = np.ones(units.shape, bool) if chosen is None else np.isin(units, chosen)
        return is_chosen[..., None] if values.ndim == 3 else is_chosen

    def _finite(self, values: Values, layer: int) -> Values:
        if self.point == "router_logits":  # Minus infinity is the usual way to rule an expert out.
            values = np.maximum(values, np.finfo(np.float32).min)
        if not (np.abs(values) <= np.finfo(np.float32).max).all():
            raise SettingsError(f"The edit of {self.point} in layer {layer} gave values that are not finite.")
        return values


class _Arithmetic:
    def __init__(self, operation: np.ufunc, operand: ArrayLike) -> None:
        try:
            self._operation, self._operand = operation, np.array(operand, np.float32)
        except (TypeError, ValueError):
            raise SettingsError(f"An edit scales by or adds a number or an array, not {operand!r:.80}.") from None

    def __call__(self, values: Values, site: Site) -> Values:
        try:
            return self._operation(values, np.broadcast_to(self._operand, values.shape[1:]))
        except ValueError:
            raise SettingsError(
                f"An edit's array has the shape {self._operand.shape}, which does not broadcast to that of a token's "
                f"values in layer {site.layer}, {values.shape[1:]}."
            ) from None


class _Patch:
    def __init__(self, source: Recording) -> None:
        self._source, self._is_batch = source, len(np.unique(source.sequences)) > 1
        self._keys = token_keys(source.sequences if self._is_batch else 0, source.positions)
        if (np.diff(self._keys) <= 0).any() or source.calls.any():
            raise SettingsError("A patch needs a recording of one call, with each position once. Use `activations`.")

    def require(self, layers: Iterable[int], tokens: TokenChoice) -> None:
        """Refuse a choice for which nothing was recorded, since it would change nothing."""
        source = self._source
        checks = [("layer", layers, list(source)), ("position", tokens.positions, source.positions.tolist())]
        if self._is_batch:
            checks.append(("sequence", tokens.sequences, source.sequences.tolist()))
        for what, wanted, recorded in checks:
            if missing := set(wanted or ()) - set(recorded):
                raise SettingsError(f"The recording has no {what} {min(missing)} to patch from.")

    def __call__(self, values: Values, site: Site) -> Values:
        recorded = np.asarray(self._source[site.layer])
        if recorded.shape[1:] != values.shape[1:]:
            raise SettingsError(
                f"The recording is of another model: a token's values in layer {site.layer} have the shape "
                f"{recorded.shape[1:]} there, and {values.shape[1:]} here."
            )
        keys = token_keys(site.sequences if self._is_batch else 0, site.positions)
        rows = np.flatnonzero(is_among(keys, self._keys))
        found = np.searchsorted(self._keys, keys[rows])
        if site.experts is None:
            values[rows] = recorded[found]
        else:
            picked_then = np.asarray(self._source.experts[site.layer])[found]
            token, pick, pick_then = np.nonzero(site.experts[rows, :, None] == picked_then[:, None])
            values[rows[token], pick] = recorded[found[token], pick_then]
        return values
