"""Decide what sits where, from a model's outline, the machine and the settings."""

from colibri_jax.plan.machine import Machine
from colibri_jax.plan.plan import Plan
from colibri_jax.plan.planner import make_plan

__all__ = ["Machine", "Plan", "make_plan"]
