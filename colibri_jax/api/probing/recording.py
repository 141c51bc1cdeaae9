"""Keep the values at one point, for whatever tokens are computed."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from colibri_jax.api.probing.frames import Spell, require_rows, token_columns
from colibri_jax.api.probing.scope import TokenChoice
from colibri_jax.engine.engine import Engine
from colibri_jax.engine.feeds import Indices
from colibri_jax.engine.jit.points import PICK_POINTS, Point
from colibri_jax.engine.observers.taps import Allowance, Site, Values
from colibri_jax.errors import ColibriError, SettingsError
from colibri_jax.notation.tables import data_frame
from colibri_jax.store.extents import aligned_array

PIECE_BYTES = 1024  # The Python objects around a piece's numbers.

# For each point: the name of its values' second axis in a table, if that has a row for each, and of their column.
COLUMNS: dict[Point, tuple[str | None, str]] = {
    "heads": ("head", "norm"),
    "router_logits": ("expert", "logit"),
    "expert_weights": ("rank", "weight"),
    "expert_outputs": ("rank", "norm"),
}


class Recording(Mapping[int, jax.Array]):
    """By layer, the values at one point: `[tokens, ...]`. It is filled when its `with` block ends.

    `calls`, `sequences`, `positions` and `token_ids` say which tokens those are, and they are sorted by the first
    three. At the points that have a value for each pick, `experts[layer]` is `[tokens, top_k]`.
    """

    def __init__(self, point: Point, spell: Spell) -> None:
        self.point, self._spell = point, spell
        self.calls = self.sequences = self.positions = self.token_ids = np.empty(0, np.intp)
        self.experts: dict[int, jax.Array] = {}
        self._values: dict[int, jax.Array] | None = None

    def __getitem__(self, layer: int) -> jax.Array:
        if layer not in self._filled:
            raise KeyError(f"Layer {layer!r} was not recorded. These were: {list(self)}.")
        return self._filled[layer]

    def __iter__(self) -> Iterator[int]:
        return iter(self._filled)

    def __len__(self) -> int:
        return len(self._filled)

    def __repr__(self) -> str:
        if self._values is None:
            return f"Recording of {self.point}, unfinished"
        return f"Recording of {self.point} for {len(self.positions)} tokens in layers {list(self)}"

    def to_pandas(self) -> Any:
        """A row for each layer and token, and each head, expert or pick. A vector is given as its `norm`."""
        unit, measure = COLUMNS.get(self.point, (None, "norm"))
        require_rows(sum(values.shape[0] * (values.shape[1] if unit else 1) for values in self.values()))
        tokens = {"call": self.calls} | token_columns(self.sequences, self.positions, self.token_ids, self._spell)
        parts = []
        for layer, values in self.items():
            numbers = np.linalg.norm(values, axis=-1) if measure == "norm" else np.asarray(values)
            rows, units = np.indices(numbers.reshape(len(numbers), -1).shape).reshape(2, -1)
            part = {"layer": np.full(len(rows), layer)} | {name: column[rows] for name, column in tokens.items()}
            if unit:
                part[unit] = units
            if self.experts:
                part["expert"] = np.ravel(self.experts[layer])
            parts.append(part | {measure: numbers.ravel()})
        if not parts:
            return data_frame({name: [] for name in ("layer", *tokens, measure)})
        return data_frame({name: np.concatenate([part[name] for part in parts]) for name in parts[0]})

    @property
    def _filled(self) -> dict[int, jax.Array]:
        if self._values is None:
            raise ColibriError("A recording can be read only after its `with` block has ended without an error.")
        return self._values


class Piece(NamedTuple):
    """What one pass gave in one layer."""

    request: int
    site: Site
    values: Values


class Recorder:
    """The tap that fills a `Recording`."""

    def __init__(self, engine: Engine, point: Point, layers: Sequence[int], tokens: TokenChoice) -> None:
        self.point, self.layers, self._tokens, self._taps = point, layers, tokens, engine.taps
        self.allowance = Allowance(engine.tiers, f"the recording of {point}")
        # By layer and by the number of the pass. One that failed is replaced by the next, which has its number.
        self._pieces: dict[int, dict[int, Piece]] = {layer: {} for layer in layers}

    def visit(self, values: Values, site: Site) -> None:
        pieces, number = self._pieces[site.layer], self._taps.pass_number
        pieces.pop(number, None)
        if len(rows := self._tokens.rows(site)):
            site = site.only(rows)
            labels_bytes = sum(labels.nbytes for labels in site[1:] if isinstance(labels, np.ndarray))
            self.allowance.draw(len(rows) * values[0].nbytes + labels_bytes + PIECE_BYTES)
            pieces[number] = Piece(self._taps.request, site, values[rows])

    def fill(self, recording: Recording) -> None:
        """Layer by layer, so that only one is held twice."""
        values = {}
        for layer in self.layers:
            by_pass = self._pieces.pop(layer)
            by_pass.pop(self._taps.pass_number, None)
            if not (pieces := list(by_pass.values())):
                continue
            labels = np.hstack([(np.full(len(each.values), each.request), *each.site[1:4]) for each in pieces])
            order = np.lexsort(labels[2::-1])
            requests, recording.sequences, recording.positions, recording.token_ids = labels[:, order]
            recording.calls = np.unique(requests, return_inverse=True)[1]
            values[layer] = _joined([piece.values for piece in pieces], order)
            if self.point in PICK_POINTS:
                recording.experts[layer] = _joined([np.asarray(piece.site.experts) for piece in pieces], order)
        recording._values = values


def require_recording(source: Any) -> Recording:
    if not isinstance(source, Recording) or not len(source):
        raise SettingsError(f"A patch takes a Recording of some tokens, as `activations` gives, not {source!r:.80}.")
    return source


def _joined(parts: Sequence[NDArray[Any]], order: Indices) -> jax.Array:
    whole = aligned_array((len(order), *parts[0].shape[1:]), parts[0].dtype)
    places, start = np.argsort(order), 0
    for part in parts:
        whole[places[start : start + len(part)]] = part
        start += len(part)
    return jax.device_put(whole, may_alias=True)
