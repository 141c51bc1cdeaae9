"""What the planner decided: figures for people, and a layout for the engine."""

from dataclasses import dataclass

from colibri_jax.kernels.backend import Backend
from colibri_jax.notation.sizes import format_size, whole_mib
from colibri_jax.plan.one_call import OneCall
from colibri_jax.plan.results import Advice, Companion, ImagePlan, Speed, VisionPlan, VulkanPlan
from colibri_jax.store.outline import ExpertShard
from colibri_jax.tiers.placement import Placement

SLOW_TOK_S = 1.0


@dataclass(frozen=True)
class Layout:
    """The part of a plan that is no part of the public surface. Other packages get it from `layout_of`."""

    backend: Backend
    host_backend: Backend  # The one by which the host's scratch is sized. Beside plain JAX on a GPU, the CPU's.
    placement: Placement
    shard: ExpertShard
    is_encoder: bool
    one_call: OneCall
    device_hot_bytes: int
    device_kept_bytes: int  # `device_bytes` less its ring.
    device_charge_bytes: int  # What the device tier takes of the budget.
    stated_reserve_bytes: int
    lendable_cache_bytes: int  # A cache of a set size lends nothing.
    unused_bytes: int  # The margins that a usual run leaves alone.
    resting_bytes: int = 0  # The weights of an image model's other stacks, during the denoiser's turn.


@dataclass(frozen=True, repr=False)
class Figures:
    """A `Plan`, but for its ways to show itself."""

    model: str
    mem_available_bytes: int
    reserve_bytes: int
    budget_bytes: int
    budget_origin: str
    least_budget_bytes: int
    runtime_bytes: int
    draft_bytes: int
    trunk_bytes: int
    kv_bytes: int
    scratch_bytes: int
    weights_bytes: int
    hot_bytes: int
    ring_bytes: int
    cache_bytes: int
    device_bytes: int  # Zero when device and host are one pool, which counts as the host.
    layer_bytes: tuple[int, ...]
    hot_layer_indices: tuple[int, ...]
    hot_dense_indices: tuple[int, ...]  # The layers that are hot but for their routed experts, if any.
    context: int
    batch_size: int
    chunk_tokens: int
    kv_dtype: str
    threads: int
    warnings: tuple[str, ...]
    _layout: Layout
    gpu_bytes: int = 0  # All that it takes of a GPU's own memory, which is outside the budget.
    gpu_budget_bytes: int = 0
    other_devices_bytes: int = 0  # The part of the budget that their shards take.
    table_bytes: int = 0  # They stay on disk under any budget, and are no part of `weights_bytes`.
    companions: tuple[Companion, ...] = ()  # Their memory is part of `runtime_bytes`.
    speed: Speed | None = None  # Absent if the machine's rates are not known, or the budget is too small.
    advice: Advice | None = None  # From `make_plan`; loading a model does not spend the time.
    image: ImagePlan | None = None  # Of an image model. The tiers' figures are then those of the denoiser's turn.
    vision: VisionPlan | None = None  # From `make_plan`, for a model that reads pictures.
    vulkan: VulkanPlan | None = None

    @property
    def gap_bytes(self) -> int:
        return self.weights_bytes - self.budget_bytes

    @property
    def hot_limit_bytes(self) -> int:
        """What the budget leaves for blocks."""
        return self.budget_bytes - self._working_bytes - self.trunk_bytes

    @property
    def shares(self) -> int:
        """How many hosts and devices divide the experts. The weights in this plan are those of one."""
        return self._layout.shard.total

    @property
    def host_bytes(self) -> int:
        return self.trunk_bytes + self.hot_bytes + self.cache_bytes

    @property
    def cold_bytes(self) -> int:
        """The weights that are on disk alone once the cache and the context are full."""
        layout = self._layout
        return max(self.weights_bytes - layout.resting_bytes - self.host_bytes - layout.device_kept_bytes, 0)

    @property
    def device_hot_bytes(self) -> int:
        return self._layout.device_hot_bytes

    @property
    def device_cache_bytes(self) -> int:
        return self._layout.device_kept_bytes - self.device_hot_bytes

    @property
    def device_ring_bytes(self) -> int:
        return self.device_bytes - self._layout.device_kept_bytes

    @property
    def gpu_scratch_bytes(self) -> int:
        return self.gpu_bytes and self.gpu_bytes - self.kv_bytes - self.trunk_bytes - self.device_bytes

    @property
    def _host_kv_bytes(self) -> int:
        return 0 if self.gpu_bytes else self.kv_bytes

    @property
    def _working_bytes(self) -> int:
        devices_bytes = self._layout.device_charge_bytes + self.other_devices_bytes
        return self.runtime_bytes + self.draft_bytes + self.scratch_bytes + self._host_kv_bytes + devices_bytes

    @property
    def hot_layers(self) -> int:
        return len(self.hot_layer_indices)

    @property
    def predicted_peak_bytes(self) -> int:
        """A pass is compiled while loading, when the KV cache and the scratch are still empty."""
        if self.image:
            return max(stack.peak_bytes for stack in self.image.stacks)
        still_empty_bytes = self._host_kv_bytes + self.scratch_bytes + self.ring_bytes
        still_empty_bytes += self._layout.lendable_cache_bytes
        compiling_bytes = max(self._layout.one_call.compiling_bytes - still_empty_bytes, 0)
        return self._working_bytes + self.ring_bytes + self.host_bytes + compiling_bytes

    @property
    def usual_peak_bytes(self) -> int:
        return self.predicted_peak_bytes - self._layout.unused_bytes

    @property
    def predicted_decode_tok_s(self) -> float | None:
        return self.speed.decode_tok_s if self.speed else None

    @property
    def verdict(self) -> str:
        if self.budget_bytes < self.least_budget_bytes or self.gpu_bytes > self.gpu_budget_bytes:
            return "too-small"
        if self.speed and self.speed.decode_tok_s < SLOW_TOK_S:
            return "slow"
        return "tiered" if self.cold_bytes else "fits"

    @property
    def reason(self) -> str:
        if self.gpu_bytes > self.gpu_budget_bytes:
            return f"the least GPU memory that works is {whole_mib(self.gpu_bytes)}"
        if self.verdict == "too-small":
            return f"the least memory that works is {memory_flag(self, self.least_budget_bytes)}"
        if self.speed and self.verdict == "slow":
            reason = f"under {SLOW_TOK_S:g} tok/s, bound by {self.speed.bound}"
            if self.speed.bound == "disk":
                reason += f", from which each token reads {format_size(self.speed.disk_bytes_per_token)}"
            return reason
        if self.image:
            streamed = f"{format_size(self.cold_bytes)} of the denoiser stream from disk in each step"
            return streamed if self.cold_bytes else "the denoiser stays in memory for its turn"
        if self.cold_bytes:
            return f"{format_size(self.cold_bytes)} of {format_size(self.weights_bytes)} stream from disk"
        if is_partly_on_gpu(self):
            on_gpu = format_size(self.trunk_bytes + self._layout.device_kept_bytes)
            return f"all weights stay in memory, {on_gpu} of {format_size(self.weights_bytes)} on the GPU"
        if self.vulkan and self.vulkan.kept_experts:
            return f"all weights stay in memory, {self.vulkan.kept_experts} of {self.vulkan.experts} experts on the GPU"
        if self.gpu_bytes:
            return "all weights stay on the GPU"
        return "all weights stay in memory, so tiering is not needed"


def layout_of(plan: Figures) -> Layout:
    return plan._layout


def is_partly_on_gpu(plan: Figures) -> bool:
    """Whether it uses a GPU with memory of its own, and some weights are not hot there."""
    return bool(plan.gpu_bytes) and plan.trunk_bytes + plan.device_hot_bytes < plan.weights_bytes


def memory_flag(plan: Figures, budget_bytes: int) -> str:
    """The flag that gives this budget. A stated memory keeps only a stated reserve."""
    return f"--memory {whole_mib(budget_bytes + plan._layout.stated_reserve_bytes)}"
