"""A routed layer within a jitted function, when a Vulkan device has some of its experts. See `../in_step.py`."""

from typing import Any

import jax
import numpy as np
from jax import Array

from colibri_jax.tiers.native.in_step import Ticket
from colibri_jax.tiers.native.vulkan.library import HANDLER


def compute_picked(
    ticket: Ticket, stage: Array, outputs: Array, x: Array, picks: Array, guesses: Array | None, after: Any
) -> tuple[Ticket, Array]:
    """Lease the picked experts, and fill `outputs` with what each makes of its token, wherever it is."""
    results = jax.ShapeDtypeStruct(outputs.shape, outputs.dtype), jax.ShapeDtypeStruct((), np.int32)
    call = jax.ffi.ffi_call(HANDLER, results, input_output_aliases={0: 0})
    given = np.empty((0, picks.shape[1]), np.int32) if guesses is None else guesses
    outputs, count = call(outputs, *ticket, stage, x, picks, given, *jax.tree.leaves(after))
    return ticket._replace(real_tokens=count), outputs
