"""Decide what sits where, and predict memory and speed, from a model's headers."""

from colibri_jax.plan.plan import Plan
from colibri_jax.plan.survey import make_plan

__all__ = ["Plan", "make_plan"]
