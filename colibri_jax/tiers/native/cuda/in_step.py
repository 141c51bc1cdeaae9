"""Leases within a jitted function that runs on a GPU. They are those of `../in_step.py`, with three differences.

The stages come one after another, since a handler would have to wait for the GPU to read an operand. A lease lets go of
its blocks when the next begins. And one call both leases the picked experts and computes them, since a loop around a
lease would wait for the GPU at each turn.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from colibri_jax.kernels.cuda import products
from colibri_jax.kernels.cuda.launches import Call
from colibri_jax.kernels.cuda.modules import Modules
from colibri_jax.kernels.formulas import Formula
from colibri_jax.kernels.operands import Experts
from colibri_jax.tiers.native.in_step import Ticket


class _Layer(NamedTuple):
    """As in handlers.cc."""

    real_tokens: int
    picks: int
    guesses: int
    x: int
    outputs: int
    top_k: int
    width: int


@dataclass(frozen=True)
class CardLeases:
    modules: Modules
    number: int  # Of the tier.

    def lease_all(self, ticket: Ticket, wanted: Sequence[Any], after: Any) -> tuple[Ticket, list[Array]]:
        """Hold all of the next stage's blocks. Each of `wanted` is one block and an offset."""
        call = Call()
        is_known = all(isinstance(place, np.ndarray) for place in wanted)
        for operand in ticket.real_tokens, (np if is_known else jnp).stack(wanted), *jax.tree.leaves(after):
            call.operand(operand)
        results = call.result((), np.int32), call.result((len(wanted), 2), np.int32)
        count, places = call.make("colibri_device_lease_all", results, device=np.int32(self.number))
        return ticket._replace(real_tokens=count), list(places)

    def compute_picked(
        self,
        ticket: Ticket,
        outputs: Array,
        x: Array,
        picks: Array,
        guesses: Array | None,
        groups: Sequence[Experts],
        activation: Formula,
        after: Any,
    ) -> tuple[Ticket, Array]:
        """As `Ops.experts` for all picks of the next stage. The places of `groups` name blocks."""
        call = Call()
        out, inputs, chosen = call.in_place(outputs), products.Inputs(self.modules, call, x), call.operand(picks)
        count, guessed, top_k = call.result((), np.int32), call.optional(guesses), picks.shape[1]
        wave, tables = [], []
        for experts in groups:
            places = call.result(experts.places.shape, np.int32)
            tables += [call.operand(experts.places), places]
            wave += products.expert_launches(
                self.modules, call, inputs, chosen, top_k, experts, places, activation, out
            )
        for operand in ticket.real_tokens, *jax.tree.leaves(after):
            call.operand(operand)
        layer = _Layer._make([*map(call.index, (count, chosen, guessed, inputs.floats, out)), top_k, x.shape[1]])
        attributes = call.encode(inputs.launches, "prelude_") | call.encode(wave)
        attributes |= {"device": np.int32(self.number), "layer": np.array([*layer, *map(call.index, tables)], np.int64)}
        real_tokens, outputs = call.make("colibri_device_compute_picked", [count, out], **attributes)
        return ticket._replace(real_tokens=real_tokens), outputs

    def are_at_hand(self, ticket: Ticket, experts: int, ahead: int) -> Array:
        """As `Tiers.are_at_hand`, of the next routed stage or of one so many further on."""
        call = Call()
        call.operand(ticket.real_tokens)
        answers, where = call.result((experts,), np.int32), {"device": np.int32(self.number), "ahead": np.int32(ahead)}
        return call.make("colibri_device_are_at_hand", [answers], **where)[0] != 0
