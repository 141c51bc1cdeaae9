"""Leases within a jitted function.

XLA may run calls in any order that their operands allow. So each lease takes the `Ticket` that the last one gave, and
as `after` whatever was computed from the blocks that it lets go.

A failed read or a cancellation makes the ticket's `real_tokens` zero, and kernels then have no tokens to compute.
An error from a handler would lose the KV cache's donated arrays.

`wanted` is a list of arrays whose rows each start with a block's index. A lease gives them back as *places*, with the
block's slot there instead.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array

T = TypeVar("T")

_COUNT, _FLAG = jax.ShapeDtypeStruct((), np.int32), jax.ShapeDtypeStruct((), np.bool_)


class Ticket(NamedTuple):
    walk: Array  # `Walk.address`. It is an operand, since an attribute would be compiled in.
    real_tokens: Array


def lease_all(ticket: Ticket, stage: Array, wanted: Sequence[Array], after: Any) -> tuple[Ticket, list[Array], Array]:
    """Hold all of a stage's blocks until the next lease. Also tells whether the next `fold_picked` wants guesses."""
    count, wants_guesses, *places = _call("lease_all", [*ticket, stage], wanted, after)
    return ticket._replace(real_tokens=count), places, wants_guesses


def fold_picked(
    ticket: Ticket,
    stage: Array,
    picks: Array,
    guesses: Array | None,
    wanted: Sequence[Array],
    after: Any,
    step: Callable[[T, Sequence[Array]], T],
    state: T,
) -> tuple[Ticket, T]:
    """As `Tiers.fold`: call `step` on the picked blocks as they arrive. The slot of any other block is -1.

    `picks` and `guesses` are `[tokens, top_k]` indices into this stage and into the next routed one. The last to
    arrive are held until the next lease.
    """
    no_guesses = np.empty((0, picks.shape[1]), np.int32)
    operands = [*ticket, stage, picks, no_guesses if guesses is None else guesses]
    count, has_more, *places = _call("lease_picked", operands, wanted, after)

    def lease_more_and_compute(loop: tuple[Array, Array, T]) -> tuple[Array, Array, T]:
        _, count, state = loop
        count, has_more, *places = _call("lease_more", [ticket.walk, count], wanted, state)
        return has_more, count, step(state, places)

    # The first turn stands outside the loop, so a layer that misses nothing never enters it.
    loop = has_more, count, step(state, places)
    _, count, state = jax.lax.while_loop(lambda loop: loop[0], lease_more_and_compute, loop)
    return ticket._replace(real_tokens=count), state


def release(ticket: Ticket, after: Any) -> Ticket:
    """Let go of the blocks that `lease_all` holds."""
    count, _ = _call("lease_more", ticket, [], after)
    return ticket._replace(real_tokens=count)


def are_at_hand(ticket: Ticket, blocks: Array) -> Array:
    """As `Tiers.are_at_hand`, since the lease that gave this ticket."""
    return jax.ffi.ffi_call("colibri_are_at_hand", jax.ShapeDtypeStruct(blocks.shape, np.bool_))(*ticket, blocks)


def _call(name: str, operands: Sequence[Any], wanted: Sequence[Array], after: Any) -> Any:
    places = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in wanted]
    call = jax.ffi.ffi_call(f"colibri_{name}", [_COUNT, _FLAG, *places])
    return call(*operands, *wanted, *jax.tree.leaves(after))
