"""A layer, and a whole pass, as pure functions: a family's arithmetic, and the leases of its weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from colibri_jax.engine.jit.compiling import Fixed
from colibri_jax.engine.jit.points import Pauses, PausingOps
from colibri_jax.engine.jit.steering import PREFERENCE, Preference, steered
from colibri_jax.kernels.operands import Batch, Experts, Matrix, Routing, Rows
from colibri_jax.kernels.ops import Ops
from colibri_jax.models.family import (
    Carry,
    ExpertSpec,
    Family,
    LastHidden,
    LayerEnd,
    LayerOutput,
    LayerSpec,
    ModelConfig,
    Params,
    Routed,
    StateArrays,
)
from colibri_jax.tiers.native import in_step
from colibri_jax.tiers.native.in_step import Ticket

T = TypeVar("T")


class ResidentLayer(NamedTuple):
    spec: LayerSpec
    params: Params
    experts: Sequence[Experts]


class LeasedPreference(NamedTuple):
    """What makes a `Preference`, once the tier has been asked."""

    expert_blocks: Any
    handicap: Any


class LeasedLayer(NamedTuple):
    """Its places name blocks in place of slots, so it is the same at every budget."""

    spec: LayerSpec
    trunk: Params
    dense: dict[str, Matrix]
    experts: Sequence[Experts]
    dense_stage: Any
    expert_stage: Any
    next_router: Params | None  # The next layer's trunk arrays, if its experts are to be prefetched.
    late: dict[str, Matrix]  # Those of the dense matrices that are read after the experts.
    late_stage: Any


class WholeModel(NamedTuple):
    layers: Sequence[ResidentLayer | LeasedLayer]
    trunk: Params  # Of no layer.
    output: Sequence[Rows]
    output_stages: Sequence[Any] = ()  # One for each of those, if they are leased.


class PassOutput(NamedTuple):
    logits: list[Array]  # For each block of the output matrix.
    hidden: Array | None  # What an MTP layer goes on from, if there is one.


@jax.tree_util.register_static
@dataclass(frozen=True)
class Wanted:
    """Whether a resident pass is to return its routers' picks."""

    picks: bool


@dataclass(frozen=True)
class Layers:
    """`outputs` is `[tokens, top_k, width]`: one buffer, which each routed layer fills again."""

    ops: Ops
    family: Family[Any]
    config: ModelConfig
    hidden_of: LastHidden | None = field(default=None, kw_only=True)

    def before_experts(
        self,
        spec: LayerSpec,
        params: Params,
        carry: Carry,
        state: StateArrays,
        batch: Batch,
        next_router: Params | None = None,
    ) -> tuple[LayerOutput, Array | None]:
        """With the next layer's trunk arrays, it also gives what that layer's router picks for this carry."""
        output = self.family.before_experts(steered(self.ops, params), self.config, spec, params, carry, state, batch)
        # The barrier keeps XLA from fusing the layer with what comes after it, which would change its rounding.
        output = jax.lax.optimization_barrier(output)
        return output, self.guess(next_router, output.carry, batch)

    def pausing_before_experts(
        self, spec: LayerSpec, params: Params, carry: Carry, state: StateArrays, batch: Batch, pauses: Pauses
    ) -> LayerOutput:
        """For `Staged`. It has no barrier, through which its last stage would copy the state."""
        ops: Any = PausingOps(steered(self.ops, params), params, pauses, getattr(self.config, "heads", 1))
        return self.family.before_experts(ops, self.config, spec, params, carry, state, batch)

    def experts(self, outputs: Array, spec: ExpertSpec, x: Array, picks: Array, groups: Sequence[Experts]) -> Array:
        for experts in groups:
            outputs = jax.lax.optimization_barrier(self.ops.experts(outputs, x, picks, experts, spec.activation))
        return outputs

    def after_experts(self, carry: Carry, routed: Routed, outputs: Array) -> Carry:
        assert self.family.after_experts
        return self.family.after_experts(self.ops, self.config, carry, routed, outputs)

    def finish(
        self,
        spec: LayerSpec,
        params: Params,
        carry: Carry,
        state: StateArrays,
        routed: Routed,
        outputs: Array,
        batch: Batch,
    ) -> tuple[Carry, StateArrays]:
        return self.family.finish(self.ops, self.config, LayerEnd(spec, params, carry, state, routed, outputs), batch)

    def before_head(self, params: Params, carry: Carry, count: Array) -> Carry:
        before_head = self.family.before_head
        return before_head(self.ops, self.config, params, carry, count) if before_head else carry

    def last_hidden(self, params: Params, carry: Carry) -> Array | None:
        return self.hidden_of(self.ops, self.config, params, carry) if self.hidden_of else None

    def head(self, params: Params, carry: Carry, matrix: Matrix, count: Array) -> Array:
        return self.family.head(self.ops, self.config, params, carry, matrix, count)

    def resident_layer(
        self, layer: ResidentLayer, carry: Carry, state: StateArrays, outputs: Array, batch: Batch
    ) -> tuple[Carry, StateArrays, Array, Routing | None]:
        (carry, state, routed), _ = self.before_experts(layer.spec, layer.params, carry, state, batch)
        if routed is None:
            return carry, state, outputs, None
        assert layer.spec.experts
        outputs = self.experts(outputs, layer.spec.experts, routed.x, routed.routing.experts, layer.experts)
        carry, state = self.finish(layer.spec, layer.params, carry, state, routed, outputs, batch)
        return carry, state, outputs, routed.routing

    def leased_layer(
        self, layer: LeasedLayer, carry: Carry, state: StateArrays, outputs: Array, batch: Batch, ticket: Ticket
    ) -> tuple[Carry, StateArrays, Array, Ticket]:
        """The same arithmetic, on blocks wherever they are."""
        ticket, places, wants_guesses = in_step.lease_all(
            ticket, layer.dense_stage, places_of(layer.dense), (carry, outputs)
        )
        dense = with_places(layer.dense, places)
        batch = batch._replace(real_tokens=ticket.real_tokens)
        trunk = with_preference(layer.trunk, partial(in_step.are_at_hand, ticket))
        output, _ = self.before_experts(layer.spec, {**trunk, **dense}, carry, state, batch)
        carry, state, routed = output
        if routed is None:
            return carry, state, outputs, in_step.release(ticket, after=output)

        guesses = None
        if layer.next_router is not None and self.family.route:
            next_router = with_preference(layer.next_router, partial(in_step.are_at_hand, ticket))
            no_guesses = np.full(routed.routing.experts.shape, -1, np.int32)
            guesses = jax.lax.cond(wants_guesses, lambda: self.guess(next_router, carry, batch), lambda: no_guesses)
        ticket, outputs = self.leased_experts(layer, output, guesses, outputs, ticket)
        return self.finish_leased(layer, output, outputs, batch, ticket)

    def leased_experts(
        self, layer: LeasedLayer, output: LayerOutput, guesses: Array | None, outputs: Array, ticket: Ticket
    ) -> tuple[Ticket, Array]:
        routed, spec = output.routed, layer.spec.experts
        assert routed and spec
        picks, wanted = routed.routing.experts, [group.places for group in layer.experts]

        def compute(outputs: Array, places: Sequence[Array]) -> Array:
            arrived = [replace(group, places=at) for group, at in zip(layer.experts, places, strict=True)]
            return self.experts(outputs, spec, routed.x, picks, arrived)

        return in_step.fold_picked(ticket, layer.expert_stage, picks, guesses, wanted, output, compute, outputs)

    def finish_leased(
        self, layer: LeasedLayer, output: LayerOutput, outputs: Array, batch: Batch, ticket: Ticket
    ) -> tuple[Carry, StateArrays, Array, Ticket]:
        (carry, state, routed), late = output, layer.late
        assert routed
        if late:
            ticket, late = self.lease_rows(ticket, layer.late_stage, late, after=(output, outputs))
        batch = batch._replace(real_tokens=ticket.real_tokens)
        carry, state = self.finish(layer.spec, {**layer.trunk, **late}, carry, state, routed, outputs, batch)
        return carry, state, outputs, ticket

    def resident_pass(
        self,
        fixed: Fixed,
        operands: Sequence[Array],
        carry: Carry,
        states: list[StateArrays],
        batch: Batch,
        wanted: Wanted,
    ) -> tuple[list[StateArrays], PassOutput, list[Array | None]]:
        """All layers and the head. Gives the states, the output, and each layer's picks."""
        model: WholeModel = fixed.tree(operands)
        compute = jax.jit(lambda *args: self.resident_layer(*args))  # Traced once for each kind of layer.
        outputs, picks = self.expert_outputs(batch), []
        for index, layer in enumerate(model.layers):
            carry, state, outputs, routing = compute(layer, carry, layer.spec.state_in(states, index), outputs, batch)
            layer.spec.put_state(states, index, state)
            picks.append(routing.experts if routing and wanted.picks else None)
        hidden = self.last_hidden(model.trunk, carry)
        carry = self.before_head(model.trunk, carry, batch.real_tokens)
        logits = [self.head(model.trunk, carry, (rows,), batch.real_tokens) for rows in model.output]
        return states, PassOutput(logits, hidden), picks

    def leased_pass(
        self,
        fixed: Fixed,
        operands: Sequence[Array],
        carry: Carry,
        states: list[StateArrays],
        batch: Batch,
        walk: Array,
    ) -> tuple[list[StateArrays], PassOutput]:
        model: WholeModel = fixed.tree(operands)
        compute = jax.jit(lambda *args: self.leased_layer(*args))
        outputs, ticket = self.expert_outputs(batch), Ticket(walk, batch.real_tokens)
        for index, layer in enumerate(model.layers):
            state = layer.spec.state_in(states, index)
            carry, state, outputs, ticket = compute(layer, carry, state, outputs, batch, ticket)
            layer.spec.put_state(states, index, state)
        hidden = self.last_hidden(model.trunk, carry)
        carry = self.before_head(model.trunk, carry, ticket.real_tokens)
        logits: list[Array] = []
        for rows, stage in zip(model.output, model.output_stages, strict=True):
            ticket, leased = self.lease_rows(ticket, stage, rows, after=logits or (carry, outputs))
            logits.append(self.head(model.trunk, carry, (leased,), ticket.real_tokens))
        return states, PassOutput(logits, hidden)

    def lease_rows(self, ticket: Ticket, stage: Any, tree: T, after: Any) -> tuple[Ticket, T]:
        """The `Rows` in `tree`, at the places where they are held until the next lease."""
        ticket, places, _ = in_step.lease_all(ticket, stage, places_of(tree), after)
        return ticket, with_places(tree, places)

    def expert_outputs(self, batch: Batch) -> Array:
        return self.ops.zeros((len(batch.positions), self.config.top_k, self.config.expert_width), jnp.float32)

    def guess(self, router: Params | None, carry: Carry, batch: Batch) -> Array | None:
        if router is None or self.family.route is None:
            return None
        return self.family.route(steered(self.ops, router), self.config, router, carry, batch).routing.experts


def places_of(tree: Any) -> list[Array]:
    return [rows.place for rows in jax.tree.leaves(tree, is_leaf=_is_rows)]


def with_places(tree: T, places: Sequence[Array]) -> T:
    remaining = iter(places)
    return jax.tree.map(lambda rows: replace(rows, place=next(remaining)), tree, is_leaf=_is_rows)


def _is_rows(node: object) -> bool:
    return isinstance(node, Rows)


def with_preference(trunk: Params, are_at_hand: Callable[[Any], Array]) -> Params:
    """Make its `LeasedPreference`, if it has one, a `Preference`. `are_at_hand` asks the tier about some blocks."""
    if PREFERENCE not in trunk:
        return trunk
    expert_blocks, handicap = trunk[PREFERENCE]
    return {**trunk, PREFERENCE: Preference(are_at_hand(expert_blocks), handicap)}
