"""Decide what sits where, and predict memory and speed, from a model's headers.

`planner.plan_for` is pure, and all that it calls is. Only `survey`, `machine`, `devices` and `measure/` look at the
machine. A plan is immutable, so any thread may read it.
"""

from colibri_jax.plan.plan import Plan
from colibri_jax.plan.survey import make_plan

__all__ = ["Plan", "make_plan"]
