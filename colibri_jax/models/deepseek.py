"""A released import path. These have moved to `families/deepseek.py`."""

from colibri_jax.models.families.deepseek import with_experts, with_gguf_experts

__all__ = ["with_experts", "with_gguf_experts"]
