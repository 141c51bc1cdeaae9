"""A leased layer on a GPU. What is hot there needs no lease, so its places name slots and its stage is None."""

from dataclasses import dataclass
from typing import Any

from jax import Array

from colibri_jax.engine.jit.layers import Layers, LeasedLayer, T, places_of, with_places, with_preference
from colibri_jax.kernels.operands import Batch
from colibri_jax.models.family import Carry, Params, StateArrays
from colibri_jax.tiers.native.cuda.in_step import CardLeases
from colibri_jax.tiers.native.in_step import Ticket


@dataclass(frozen=True)
class CardLayers(Layers):
    leases: CardLeases

    def leased_layer(
        self, layer: LeasedLayer, carry: Carry, state: StateArrays, outputs: Array, batch: Batch, ticket: Ticket
    ) -> tuple[Carry, StateArrays, Array, Ticket]:
        ticket, dense = self.lease_rows(ticket, layer.dense_stage, layer.dense, after=(carry, outputs))
        batch = batch._replace(real_tokens=ticket.real_tokens)
        params = {**self._with_preference(layer.trunk, ticket, ahead=0), **dense}
        next_router = layer.next_router and self._with_preference(layer.next_router, ticket, ahead=1)
        output, guesses = self.before_experts(layer.spec, params, carry, state, batch, next_router)
        carry, state, routed = output
        if routed is None:
            return carry, state, outputs, ticket
        assert layer.spec.experts
        picks = routed.routing.experts
        if layer.expert_stage is None:
            outputs = self.experts(outputs, layer.spec.experts, routed.x, picks, layer.experts)
        else:
            ticket, outputs = self.leases.compute_picked(
                ticket,
                outputs,
                routed.x,
                picks,
                guesses,
                layer.experts,
                layer.spec.experts.activation,
                after=output,
            )
        return self.finish_leased(layer, output, outputs, batch, ticket)

    def lease_rows(self, ticket: Ticket, stage: Any, tree: T, after: Any) -> tuple[Ticket, T]:
        if stage is None:
            return ticket, tree
        ticket, places = self.leases.lease_all(ticket, places_of(tree), after)
        return ticket, with_places(tree, places)

    def _with_preference(self, trunk: Params, ticket: Ticket, ahead: int) -> Params:
        return with_preference(trunk, lambda blocks: self.leases.are_at_hand(ticket, len(blocks), ahead))
