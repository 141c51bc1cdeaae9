"""Which cached block to give up first.

A pass over the model visits its stages in order. A stage is a range of blocks, such as one layer's experts,
and time is counted in passes: 7.5 is halfway through the eighth.
"""

from collections.abc import Callable

import numpy as np

from colibri_jax.errors import SettingsError
from colibri_jax.settings import plugins
from colibri_jax.tiers.heat import Vector, update_heat
from colibri_jax.tiers.successors import Successors


class Policy:
    """Subclass it, and have `record` keep `worth` up to date. The block of the lowest worth is evicted first.

    Its methods are called by one thread at a time, the one that runs the model. `worth` is read after each `record`.
    """

    def __init__(self, blocks: int) -> None:
        self.worth: Vector = np.full(blocks, -1.0)

    def record(self, stage: slice, shares: Vector, tokens: float, now: float) -> None:
        """A stage was visited by `tokens` tokens, of which `shares` used each of its blocks."""

    def expect(self, stage: slice, shares: Vector, tokens: float) -> None:
        """Like `record`, for the visits that earlier processes saw. It is called before any `record`."""


class Lru(Policy):
    """Evicts the block that was used longest ago."""

    def record(self, stage: slice, shares: Vector, tokens: float, now: float) -> None:
        self.worth[stage][shares > 0] = now


class Frequency(Policy):
    """Evicts the block whose next use is expected last.

    Its chance of use on a visit is a blend of its recent and its lasting frequency, moved towards what followed
    similar tokens. It cannot be used before its stage comes round again. So a dense model, where every chance is one,
    gives up the layer it has just run.
    """

    HALF_LIVES = np.array([[0.5], [24.0]])  # In tokens.
    BLEND = np.array([0.2, 0.8])
    LEAST_CHANCE = 1e-3

    def __init__(self, blocks: int) -> None:
        self.worth = np.full(blocks, -np.inf)
        self.recent_uses = np.zeros((2, blocks))
        self.recent_visits = np.zeros((2, blocks))
        self.successors = Successors(blocks)

    def record(self, stage: slice, shares: Vector, tokens: float, now: float) -> None:
        uses, visits = self.recent_uses[:, stage], self.recent_visits[:, stage]
        update_heat(uses, shares, tokens, self.HALF_LIVES)
        update_heat(visits, 1.0, tokens, self.HALF_LIVES)
        chances, is_used = self.BLEND @ (uses / visits), shares > 0
        if tokens == 1 and 0 < np.count_nonzero(is_used) < len(is_used):
            chances = self.successors.predict(stage, is_used, chances)
        self.worth[stage] = -(now + 1 / (chances + self.LEAST_CHANCE))

    def expect(self, stage: slice, shares: Vector, tokens: float) -> None:
        self.record(stage, shares, tokens, 0.0)


class Heat(Policy):
    """The share of recent tokens that used each block. It decides which blocks a device keeps."""

    HALF_LIFE_TOKENS = 64

    def __init__(self, blocks: int) -> None:
        self.worth = np.zeros(blocks)

    def record(self, stage: slice, shares: Vector, tokens: float, now: float) -> None:
        update_heat(self.worth[stage], shares, tokens, self.HALF_LIFE_TOKENS)

    def expect(self, stage: slice, shares: Vector, tokens: float) -> None:
        self.record(stage, shares, tokens, 0.0)


POLICIES: dict[str, Callable[[int], Policy]] = {"frequency": Frequency, "lru": Lru}


def is_built_in(policy: Policy) -> bool:
    """These have twins in `native/policies.h`, and change the worth of no block outside the visited stage."""
    return type(policy) in (Frequency, Lru)


def make_policy(choice: str | Callable[[int], Policy], blocks: int) -> Policy:
    policy = plugins.make(choice, POLICIES, Policy, blocks)
    if getattr(getattr(policy, "worth", None), "shape", None) != (blocks,):
        raise SettingsError(
            f"{type(policy).__name__}.worth must be an array with a number for each of the {blocks} blocks. "
            "Call super().__init__(blocks)."
        )
    return policy
