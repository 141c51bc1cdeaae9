"""Where a user may look into a pass, or change it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from colibri_jax.engine.feeds import Indices, Readout
from colibri_jax.engine.jit.points import PICK_POINTS, TRACED_POINTS, Pauses, Point
from colibri_jax.errors import BudgetError, SettingsError
from colibri_jax.models.family import Carry, Family, Routed
from colibri_jax.notation.sizes import format_size
from colibri_jax.plan.footprint import bucket
from colibri_jax.store.extents import aligned_array
from colibri_jax.tiers.pool import NoRoomError
from colibri_jax.tiers.tiers import Tiers

ACCOUNT = "taps"
REMEDY = "Choose fewer layers or positions, lower chunk_tokens, or raise memory."

AfterLayer = Callable[[int, Array, Array], Array]
Values = NDArray[np.float32]


class Site(NamedTuple):
    """Where some values come from. Each array has an entry for each of their tokens."""

    layer: int
    sequences: Indices  # Places in the caller's batch.
    positions: Indices
    token_ids: Indices
    experts: NDArray[np.int32] | None = None  # `[tokens, top_k]`, at the points that have a value for each pick.

    def only(self, rows: Indices) -> "Site":
        experts = None if self.experts is None else self.experts[rows]
        return Site(self.layer, self.sequences[rows], self.positions[rows], self.token_ids[rows], experts)


class Tap(Protocol):
    """`values` have no padding, and are valid only during the call. An editor changes them in place."""

    @property
    def point(self) -> Point: ...

    @property
    def layers(self) -> Collection[int]: ...

    def visit(self, values: Values, site: Site) -> None: ...


class Lens(Protocol):
    def readout(self, site: Site) -> Readout | None:
        """For the logits that the head would make of what this layer passes on."""


class Allowance:
    """Memory that one tap holds, within the budget's account for all of them."""

    def __init__(self, tiers: Tiers, purpose: str) -> None:
        self._tiers, self._purpose, self._nbytes = tiers, purpose, 0

    def draw(self, nbytes: int) -> None:
        try:
            self._tiers.draw(ACCOUNT, nbytes)
        except BudgetError:
            needed = format_size(self._nbytes + nbytes)
            raise BudgetError(f"The budget has no room for {self._purpose}, at {needed} or more. {REMEDY}") from None
        self._nbytes += nbytes

    def repay(self) -> None:
        self._tiers.repay(ACCOUNT, self._nbytes)
        self._nbytes = 0


@dataclass
class Taps:
    """At each point the editors come first, in order, and the readers see what they leave."""

    after_layer: AfterLayer | None = None
    editors: Sequence[Tap] = ()
    readers: list[Tap] = field(default_factory=list)
    lens: Lens | None = None
    request: int = 0  # Tells the caller's requests apart.
    pass_number: int = 0  # Counts the tapped passes that have been completed.
    # Of the pass that runs:
    lens_inputs: list[tuple[Carry, Readout]] = field(default_factory=list)
    _site: Site = field(init=False)
    _copies: Allowance = field(init=False)
    _edited_bytes: int = 0

    @property
    def is_set(self) -> bool:
        return bool(self.after_layer or self.lens or self.needs_each_token_once)

    @property
    def needs_each_token_once(self) -> bool:
        """If so, no token may come from a cache or from another sequence, and none may be a draft."""
        return bool(self.editors or self.readers)

    @property
    def look_inside_layers(self) -> bool:
        return any(tap.point != "hidden" for tap in (*self.editors, *self.readers))

    def splits(self, layer: int) -> bool:
        """Whether Python must step in part of the way. The weights of the picks can be read afterwards."""
        taps = *self.editors, *(tap for tap in self.readers if tap.point != "expert_weights")
        return any(tap.point != "hidden" and layer in tap.layers for tap in taps)

    def pauses(self, layer: int) -> Pauses | None:
        points = tuple(point for point in TRACED_POINTS if self._wants(point, layer))
        return Pauses(points) if points else None

    @contextmanager
    def passing(self, places: Iterable[tuple[int, int, int]], tiers: Tiers) -> Iterator[None]:
        """Around a pass. `places` has each token's place in the caller's batch, its position and its id."""
        if not self.is_set:
            yield
            return
        self._site = Site(-1, *np.array(list(places), np.intp).T)
        self._copies, self._edited_bytes = Allowance(tiers, "a copy of the tapped values"), 0
        try:
            yield
            self.pass_number += 1
        except NoRoomError:
            if not (held := tiers.ledger.accounts[ACCOUNT]):
                raise
            raise BudgetError(
                f"The budget has no room to read weights beside {format_size(held)} of tapped values. {REMEDY}"
            ) from None
        finally:
            self.lens_inputs.clear()
            self._copies.repay()

    def visit(self, layer: int, point: Point, array: Array, picks: Array | None = None) -> Array:
        """The array to go on with."""
        if not self._wants(point, layer):
            return array
        count = len(self._site.positions)
        site = self._site._replace(layer=layer, experts=np.asarray(picks)[:count] if point in PICK_POINTS else None)
        values = np.asarray(array)
        if editors := _at(self.editors, point, layer):
            values = self._copy(values)
            for editor in editors:
                editor.visit(values[:count], site)
            array = jax.device_put(values, array.sharding, may_alias=True)
        for reader in _at(self.readers, point, layer):
            reader.visit(values[:count], site)
        return array

    def routed(self, layer: int, routed: Routed) -> Routed:
        experts, weights = routing = routed.routing
        return routed._replace(routing=routing._replace(weights=self.visit(layer, "expert_weights", weights, experts)))

    def attended(self, layer: int, family: Family[Any], carry: Carry) -> None:
        """This point has readers only."""
        self._visit_hidden(layer, "before_experts", family, carry)

    def passed(self, layer: int, family: Family[Any], carry: Carry) -> Carry:
        """What the next layer is to take."""
        if self.after_layer:
            carry = family.with_hidden(carry, self._after_layer(layer, family.hidden(carry)))
        carry = self._visit_hidden(layer, "hidden", family, carry)
        if self.lens and (readout := self.lens.readout(self._site._replace(layer=layer))):
            arrays, count = jax.tree.map(np.asarray, carry), len(readout.rows)
            row_bytes = sum(array[0].nbytes for array in jax.tree.leaves(arrays))
            self._copies.draw(row_bytes * (count + 2 * bucket(count)))  # The head pads them, and may transform them.
            kept = jax.tree.map(lambda array: array[readout.rows], arrays)
            self.lens_inputs.append((kept, readout._replace(rows=np.arange(count))))
        return carry

    def _wants(self, point: Point, layer: int) -> bool:
        return bool(_at((*self.editors, *self.readers), point, layer))

    def _visit_hidden(self, layer: int, point: Point, family: Family[Any], carry: Carry) -> Carry:
        if not self._wants(point, layer):
            return carry
        hidden = family.hidden(carry)
        edited = self.visit(layer, point, hidden)
        return carry if edited is hidden else family.with_hidden(carry, edited)

    def _copy(self, values: Values) -> Values:
        """The budget keeps room for the largest of a pass. An earlier one has taken its original's place, or gone."""
        if values.nbytes > self._edited_bytes:
            self._copies.draw(values.nbytes - self._edited_bytes)
            self._edited_bytes = values.nbytes
        copy = aligned_array(values.shape, np.float32)
        copy[...] = values
        return copy

    def _after_layer(self, layer: int, hidden: Array) -> Array:
        assert self.after_layer
        padded, positions = np.array(hidden), self._site.positions.astype(np.int32)
        real = padded[: len(positions)]
        altered = self.after_layer(layer, *jax.device_put((real.copy(), positions)))
        require_shape(altered, real.shape, "after_layer", "hidden states")
        real[...] = altered
        return jax.device_put(padded, hidden.sharding)


def require_shape(result: Any, shape: tuple[int, ...], function: str, given: str) -> None:
    if (found := getattr(result, "shape", None)) != shape:
        raise SettingsError(
            f"{function} was given {given} of shape {shape}, and must return an array of that shape, "
            f"not {'one of ' + str(found) if found else type(result).__name__}."
        )


def _at(taps: Sequence[Tap], point: Point, layer: int) -> list[Tap]:
    return [tap for tap in taps if tap.point == point and layer in tap.layers]
