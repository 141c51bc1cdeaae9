"""Refuse a plan that its budget cannot hold."""

from colibri_jax.errors import BudgetError
from colibri_jax.notation.sizes import format_size
from colibri_jax.plan.figures import layout_of, memory_flag
from colibri_jax.plan.plan import Plan


def require_budget(plan: Plan, needed_bytes: int, purpose: str, rounding_bytes: int = 0) -> None:
    if plan.gpu_bytes > plan.gpu_budget_bytes:
        raise BudgetError(
            f"The GPU has {format_size(plan.gpu_budget_bytes)} for {plan.model}, and {plan.reason}. Its KV cache takes "
            f"{format_size(plan.kv_bytes)}. End other programs on the GPU, lower --context, --chunk-tokens or "
            "--gpu-layers, or pass --device cpu.",
            plan.gpu_bytes,
        )
    if plan.budget_bytes >= needed_bytes - rounding_bytes:
        return
    models = " and ".join([plan.model, *(companion.model for companion in plan.companions)])
    message = (
        f"The budget is {format_size(max(plan.budget_bytes, 0))} (from {plan.budget_origin}); to {purpose} "
        f"{models} with these settings, the smallest that works is {memory_flag(plan, needed_bytes)}."
    )
    if "run" in purpose:
        if plan.image:
            message += f" That is for a picture of {plan.image.width}x{plan.image.height}, which --size sets."
        elif layout_of(plan).is_encoder:
            message += (
                f" A text of {plan.context} tokens takes {format_size(plan.scratch_bytes)}, which --context sets."
            )
        else:
            message += (
                f" The KV cache for {plan.context} tokens takes {format_size(plan.kv_bytes)}, which --context sets."
            )
        if plan.hot_layers or plan.cache_bytes > plan.ring_bytes:
            asked = format_size(plan.hot_bytes + plan.cache_bytes)
            message += f" hot_layers, cache_size or turning tiering off keep {asked} of weights in memory."
    raise BudgetError(message, needed_bytes + layout_of(plan).stated_reserve_bytes)
