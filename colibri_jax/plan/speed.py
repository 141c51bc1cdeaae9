"""Predict a plan's speed from the bytes that a token moves and the rates that the machine has shown."""

from dataclasses import replace

import numpy as np

from colibri_jax.plan.card_pass_time import CardPassModel
from colibri_jax.plan.card_rates import TFLOPS, supposed_card
from colibri_jax.plan.figures import layout_of
from colibri_jax.plan.machine import Machine
from colibri_jax.plan.pass_time import EARLY_TOKENS, HitCurve, PassModel, Splits
from colibri_jax.plan.plan import Plan
from colibri_jax.plan.results import Speed
from colibri_jax.plan.vulkan_pass_time import VulkanPassModel
from colibri_jax.settings.schema import Settings
from colibri_jax.store.outline import Outline
from colibri_jax.store.records.routing import RoutingRecord

PROMPT_TOKENS = 512

# A cache with a share s of the experts serves 1 - (1 - s)^k of their uses. Uniform routing has k = 1.
PRIOR_EXPONENTS = (1, 2, 3)
LEAST_RECORDED_TOKENS = 32


def predict_speed(
    outline: Outline,
    plan: Plan,
    splits: Splits,
    settings: Settings,
    machine: Machine,
    routing: RoutingRecord | None,
    prompt_tokens: int,
) -> Speed:
    rates = machine.rates
    assert rates
    card = (rates.card or supposed_card()) if machine.gpu and layout_of(plan).backend.runs_on_card else None
    facts = outline, plan, *splits, settings, rates, machine.link, machine.fit
    on_cpu = VulkanPassModel if plan.vulkan and plan.vulkan.kept_experts and rates.vulkan else PassModel
    model = CardPassModel(*facts, card) if card else on_cpu(*facts)
    curves, origin = _hit_curves(outline, routing)
    low, usual, high = (model.decode(min(EARLY_TOKENS, plan.context), curve, is_first=True) for curve in curves)
    tokens = min(prompt_tokens, plan.context)
    prefill = model.prefill(tokens)
    speed = Speed(
        decode_tok_s=1 / usual.seconds,
        decode_range_tok_s=(1 / low.seconds, 1 / high.seconds),
        full_decode_tok_s=1 / model.decode(plan.context, curves[1]).seconds,
        prompt_tokens=tokens,
        prefill_tok_s=tokens / prefill.seconds,
        ttft_s=prefill.seconds,
        bound=usual.bound,
        prefill_bound=prefill.bound,
        disk_bytes_per_token=int(usual.disk_bytes),
        hit_rate=1 - usual.disk_bytes / model.used_bytes,
        expert_hit_range=(low.expert_hits, high.expert_hits) if model.cold_expert_bytes else None,
        hit_rate_origin=origin,
        disk_bytes_s=rates.disk_bytes_s,
        memory_bytes_s=rates.memory_bytes_s,
    )
    if outline.config.is_encoder:
        speed = _of_encoder(speed, model)
    if not card:
        return speed
    return replace(
        speed,
        gpu_hit_rate=max(1 - (usual.uploaded_bytes + usual.host_computed_bytes) / model.used_bytes, 0),
        uploaded_bytes_per_token=int(usual.uploaded_bytes),
        host_computed_bytes_per_token=int(usual.host_computed_bytes),
        gpu_bytes_s=card.memory.per_s,
        gpu_rate_origin=card.memory.origin,
        link_bytes_s=card.link.per_s,
        link_rate_origin=card.link.origin,
        gpu_tflops=card.products.per_s / TFLOPS,
        gpu_tflops_origin=card.products.origin,
    )


def _of_encoder(speed: Speed, model: PassModel) -> Speed:
    """An encoder does not decode. Each of its speeds is that of full steps of texts, once the cache has filled."""
    chunk, outline = model.plan.chunk_tokens, model.outline
    first, two = model.prefill(chunk), model.prefill(2 * chunk)
    scoring = outline.config.layers * outline.workload.attention_products * speed.prompt_tokens
    tok_s = 1 / ((two.seconds - first.seconds) / chunk + model.attention_s(scoring))
    disk_bytes = two.disk_bytes - first.disk_bytes
    return replace(
        speed,
        decode_tok_s=tok_s,
        full_decode_tok_s=tok_s,
        prefill_tok_s=tok_s,
        decode_range_tok_s=(tok_s, tok_s),
        bound=two.bound,
        prefill_bound=two.bound,
        disk_bytes_per_token=int(disk_bytes / chunk),
        hit_rate=max(1 - disk_bytes / model.used_bytes, 0),
    )


def _hit_curves(outline: Outline, routing: RoutingRecord | None) -> tuple[list[HitCurve], str]:
    """The least, the likely and the most hits for each share of the experts, and where these come from."""

    def prior(exponent: int) -> HitCurve:
        return lambda share: 1 - (1 - share) ** exponent

    config = outline.config
    tokens = routing.uses.sum(axis=1).max() / config.top_k if routing and routing.ranks.any() else 0
    if not routing or tokens < LEAST_RECORDED_TOKENS:
        return list(map(prior, PRIOR_EXPONENTS)), "a prior: between uniform and strongly skewed routing"
    served = np.concatenate([[0], np.cumsum(routing.ranks)]) / routing.ranks.sum()
    shares = np.linspace(0, 1, len(served))
    return [lambda share: float(np.interp(share, shares, served))] * 3, f"the routing of {tokens:.0f} recorded tokens"
