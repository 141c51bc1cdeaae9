"""What a plan says of a Vulkan device."""

from collections.abc import Iterator

from colibri_jax.gpu.vulkan import Kind, VulkanGpu
from colibri_jax.notation.sizes import format_size, whole_mib
from colibri_jax.plan.plan import Plan
from colibri_jax.plan.results import VulkanPlan
from colibri_jax.plan.vulkan_split import VulkanSplitter, experts_of
from colibri_jax.store.outline import Outline
from colibri_jax.tiers.placement import DevicePlacement


def describe_vulkan(splitter: VulkanSplitter, placement: DevicePlacement) -> VulkanPlan:
    assert placement.vulkan
    listed = splitter.gpu.listed
    return VulkanPlan(
        device=listed.label,
        memory="imported" if splitter.imports else "shared" if listed.is_unified else "own",
        budget_bytes=splitter.budget_bytes,
        least_budget_bytes=splitter.least_bytes,
        nbytes=placement.slot_bytes and placement.slot_bytes + placement.vulkan.scratch.nbytes,
        kept_bytes=placement.cache_bytes,
        kept_experts=sum(placement.cache_slots.values()),
        experts=sum(map(len, splitter.outline.stages.experts)),
    )


def vulkan_notices(outline: Outline, gpu: VulkanGpu, plan: Plan) -> Iterator[str]:
    experts, name = experts_of(outline), gpu.listed.name
    if not experts:
        yield f"A Vulkan device computes routed experts, and {outline.name} has none, so the CPU computes it all."
    for obstacle in dict.fromkeys(each.obstacle for each in experts if each.obstacle):
        staying_bytes = sum(each.block_count * each.block.nbytes for each in experts if each.obstacle == obstacle)
        yield f"{format_size(staying_bytes)} of the experts stay on the CPU: {obstacle}."
    if not (vulkan := plan.vulkan):
        return
    if not vulkan.kept_experts:
        is_own_fault = vulkan.budget_bytes < vulkan.least_budget_bytes
        cure = (
            f"Give it --gpu-memory {whole_mib(vulkan.least_budget_bytes)} or more" if is_own_fault else "Raise --memory"
        )
        yield f"The {name} has no room for an expert, so the CPU computes them all. {cure}."
        return
    if gpu.listed.kind == Kind.SOFTWARE:
        yield f"The {name} is software that runs on the CPU. It is of use for tests alone."
    if not gpu.is_exact:
        yield f"The {name} rounds differently from the CPU, so an answer's last bits depend on where its experts are."
    if plan.speed and vulkan.cpu_decode_tok_s and vulkan.cpu_decode_tok_s > plan.speed.decode_tok_s:
        speeds = f"{vulkan.cpu_decode_tok_s:.2f} against {plan.speed.decode_tok_s:.2f} tok/s"
        yield f"The CPU alone is predicted to decode faster, at {speeds}. Pass --device cpu."
