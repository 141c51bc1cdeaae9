"""Predict the next token's experts from what followed the earlier tokens that were routed like this one."""

import numpy as np
from numpy.typing import NDArray

from colibri_jax.tiers.heat import Vector

REMEMBERED_TOKENS = 64  # A bit for each.
_AGES = np.arange(REMEMBERED_TOKENS, dtype=np.uint64)

# These were chosen on the routing of Granite 3.1, which `python -m experiments.routing` replays. None is sensitive.
# `native/policies.h` has the same.
LIKENESS_CARRY = 0.75  # From one stage to the next, since tokens that were alike in one are likely to be in the next.
SHARPNESS = 8  # A token's vote is its likeness to this power.
SECOND_SUCCESSOR = 0.5  # The weight of the token after the next.
PRIOR_VOTES = 0.3  # The votes that a block's plain frequency has.


class Successors:
    def __init__(self, blocks: int) -> None:
        self.history = np.zeros(blocks, np.uint64)  # Bit n is set if a block was used n tokens ago.
        self.likeness = np.zeros(REMEMBERED_TOKENS)  # Of the token of each age to this one, from 0 to 1.

    def predict(self, stage: slice, is_used: NDArray[np.bool_], frequency: Vector) -> Vector:
        """Note a token's uses, and give each block's chance that the next token uses it."""
        self.history[stage] = self.history[stage] << np.uint64(1) | is_used
        was_used = (self.history[stage, None] >> _AGES & np.uint64(1)).astype(np.float64)
        overlap = was_used[is_used].mean(axis=0)
        self.likeness += (1 - LIKENESS_CARRY) * (overlap - self.likeness)
        weights, votes = self.likeness**SHARPNESS, np.zeros(REMEMBERED_TOKENS)
        votes[:-1] += weights[1:]  # A token's successor is one younger.
        votes[:-2] += SECOND_SUCCESSOR * weights[2:]
        return (was_used @ votes + PRIOR_VOTES * frequency) / (votes.sum() + PRIOR_VOTES)
