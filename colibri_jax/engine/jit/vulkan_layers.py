"""A leased layer beside a Vulkan device. One call leases its experts and computes them, on both sides at once."""

from dataclasses import dataclass

from jax import Array

from colibri_jax.engine.jit.layers import Layers, LeasedLayer
from colibri_jax.models.family import LayerOutput
from colibri_jax.tiers.native.in_step import Ticket
from colibri_jax.tiers.native.vulkan.in_step import compute_picked


@dataclass(frozen=True)
class VulkanLayers(Layers):
    def leased_experts(
        self, layer: LeasedLayer, output: LayerOutput, guesses: Array | None, outputs: Array, ticket: Ticket
    ) -> tuple[Ticket, Array]:
        assert output.routed
        x, picks = output.routed.x, output.routed.routing.experts
        return compute_picked(ticket, layer.expert_stage, outputs, x, picks, guesses, after=output)
