"""Tell a trace what the model's blocks are called, and what the plan needs."""

from typing import Any

from colibri_jax.plan import Plan
from colibri_jax.plan.figures import layout_of
from colibri_jax.settings.fields import expand
from colibri_jax.settings.schema import Settings
from colibri_jax.store.store import Store
from colibri_jax.tiers.trace import Tracer

_PLAN_KEYS = ("weights_bytes", "runtime_bytes", "draft_bytes", "kv_bytes", "gpu_budget_bytes", "shares")


def open_tracer(store: Store, plan: Plan, settings: Settings) -> Tracer | None:
    if settings.trace is None:
        return None
    outline, config = store.outline, store.outline.config

    def describe(index: int) -> dict[str, Any]:
        block = outline.blocks[index]
        layer = {"embedding": -1, "output": config.layers}.get(block.role, block.layer)
        return {"layer": layer, "expert": block.expert, "role": block.role, "block": index, "bytes": block.nbytes}

    header = {
        "model": outline.name,
        "store": store.manifest.digest,
        "layers": config.layers,
        "experts": config.experts,
        "reader": settings.reader,
        **plan_header(plan),
    }
    if settings.prefer_cached:
        header["prefer_cached"] = settings.prefer_cached
    return Tracer(expand(settings.trace), header, describe)


def plan_header(plan: Plan) -> dict[str, Any]:
    return {
        "budget_bytes": plan.budget_bytes,
        "hot_layers": plan.hot_layers,
        "one_call": layout_of(plan).one_call.most_tokens > 0,
        "plan": {key: getattr(plan, key) for key in _PLAN_KEYS},
        **({"is_encoder": True} if layout_of(plan).is_encoder else {}),
    }
