"""The noise levels of flow matching with Euler's steps, as a diffusers scheduler's config describes them."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from colibri_jax.errors import ModelError
from colibri_jax.models.header import Fields, require
from colibri_jax.models.stacks.stack import Floats

USUAL_STEPS, MAX_STEPS = 40, 250
_OTHER_SAMPLERS = (
    "invert_sigmas",
    "use_karras_sigmas",
    "use_exponential_sigmas",
    "use_beta_sigmas",
    "stochastic_sampling",
)


@dataclass(frozen=True)
class Schedule:
    """A shift above 1 spends more of the steps at high noise."""

    shifts: tuple[float, float]  # At the two `token_counts`. It is linear in the tokens, and goes on beyond them.
    token_counts: tuple[int, int]
    is_logarithmic: bool  # Whether `shifts` are the logarithms.
    last_level: float  # The levels are stretched to end here, unless it is 0.
    fixed_levels: tuple[float, ...]  # A distilled model's own, before the shift.

    def steps(self, asked: int | None) -> int:
        return len(self.fixed_levels) or asked or USUAL_STEPS

    def levels(self, steps: int, tokens: int) -> Floats:
        """One for each step, and then 0."""
        even = np.array(self.fixed_levels or np.linspace(1, 1 / steps, steps), np.float32)
        (low, high), (few, many) = self.shifts, self.token_counts
        shift = low + (high - low) * (tokens - few) / (many - few)
        shift = math.exp(min(shift, 80)) if self.is_logarithmic else shift
        levels = shift / (shift + (1 / even - 1))
        if self.last_level and levels[-1] < 1:  # A single step has nothing to stretch.
            levels = 1 - (1 - levels) / ((1 - levels[-1]) / (1 - self.last_level))
        return np.append(levels, 0).astype(np.float32)

    @classmethod
    def from_hf(cls, scheduler: Fields, index: Fields) -> Self:
        require(scheduler, "_class_name", ("FlowMatchEulerDiscreteScheduler",))
        require(scheduler, "num_train_timesteps", (1000,))
        require(scheduler, "time_shift_type", ("exponential", "linear"))
        for key in _OTHER_SAMPLERS:
            require(scheduler, key, (False,))
        is_dynamic = bool(scheduler.get("use_dynamic_shifting"))
        shifts = (scheduler.number("shift", 1.0),) * 2
        if is_dynamic:
            shifts = scheduler.number("base_shift", 0.5), scheduler.number("max_shift", 1.15)
        counts = scheduler.count("base_image_seq_len", 256), scheduler.count("max_image_seq_len", 4096)
        last_level = scheduler.number("shift_terminal") if scheduler.get("shift_terminal") else 0.0
        fixed = (
            index.numbers("sample_sigmas", len(index.items("sample_sigmas", object)))
            if index.get("sample_sigmas")
            else []
        )
        if counts[0] == counts[1] or last_level >= 1:
            raise ModelError(f"{scheduler.where}: the two sequence lengths must differ, and shift_terminal be below 1.")
        if len(fixed) > MAX_STEPS or max(fixed, default=1) > 1:
            raise ModelError(f"{index.where}: sample_sigmas must be at most {MAX_STEPS} numbers, and none above 1.")
        is_logarithmic = is_dynamic and scheduler.get("time_shift_type") != "linear"
        return cls(shifts, counts, is_logarithmic, last_level, tuple(map(float, fixed)))
