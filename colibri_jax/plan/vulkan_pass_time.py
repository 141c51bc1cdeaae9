"""The time of a pass on a CPU that hands some of its experts to a Vulkan device, and computes the others meanwhile."""

from dataclasses import dataclass

from colibri_jax.plan.pass_time import HitCurve, PassModel
from colibri_jax.plan.vulkan_split import movable_experts


@dataclass
class VulkanPassModel(PassModel):
    def __post_init__(self) -> None:
        super().__post_init__()
        rates, placement = self.rates, self.device.placement
        assert rates.vulkan and placement and self.plan.vulkan
        self._shares_memory = self.plan.vulkan.memory != "own"
        self._latency_s = sum(map(bool, self.outline.stages.experts)) * rates.vulkan.latency_s
        # For one token, as if either side computed all of the experts that may move.
        self._on_cpu_s = self._on_device_s = self._prompt_on_cpu_s = self._prompt_on_device_s = 0.0
        movable_bytes = 0
        for block, count, _ in movable_experts(self.outline):
            movable_bytes += count * block.nbytes
            for packing in (part.packing for part in block.parts):
                nbytes, products = (
                    count * self.chosen * each for each in (packing.nbytes, packing.rows * packing.columns)
                )
                self._on_cpu_s += nbytes / rates.decode_bytes_s[packing.encoding]
                self._on_device_s += nbytes / rates.vulkan.decode_bytes_s[packing.encoding]
                self._prompt_on_cpu_s += products / rates.prompt_products_s[packing.encoding]
                self._prompt_on_device_s += products / rates.vulkan.prompt_products_s[packing.encoding]
        self._kept_share = placement.cache_bytes / movable_bytes

    def decode_products_s(self, hit_curve: HitCurve) -> float:
        """Two sides that read one memory are together no faster than the faster alone."""
        hits, efficiency = hit_curve(self._kept_share), self.fit.product_efficiency
        on_cpu_s = self._on_cpu_s / efficiency
        experts_s = max((1 - hits) * on_cpu_s, self._latency_s + hits * self._on_device_s)
        if self._shares_memory:
            experts_s = max(experts_s, min(on_cpu_s, self._on_device_s))
        return self.decode_s / efficiency - on_cpu_s + experts_s

    def prompt_products_s(self) -> float:
        """A prompt spreads over all experts, so heat counts for little."""
        share, efficiency = self._kept_share, self.fit.prompt_efficiency
        on_cpu_s = self._prompt_on_cpu_s / efficiency
        return self.prompt_s / efficiency - on_cpu_s + max((1 - share) * on_cpu_s, share * self._prompt_on_device_s)
