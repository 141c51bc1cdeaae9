"""What the planner decided."""

from dataclasses import asdict, dataclass, field
from typing import Any

from colibri_jax.notation.sizes import format_size, whole_mib
from colibri_jax.notation.tables import data_frame
from colibri_jax.plan.results import Advice, Speed
from colibri_jax.store.outline import ExpertShard
from colibri_jax.tiers.placement import Placement

SLOW_TOK_S = 1.0

_JSON_KEYS = (
    "model verdict reason mem_available_bytes reserve_bytes budget_bytes least_budget_bytes weights_bytes gap_bytes "
    "runtime_bytes trunk_bytes kv_bytes scratch_bytes hot_limit_bytes hot_bytes ring_bytes cache_bytes device_bytes "
    "host_bytes cold_bytes layer_bytes hot_layers hot_layer_indices context batch_size chunk_tokens kv_dtype "
    "predicted_peak_bytes predicted_decode_tok_s draft_bytes gpu_bytes gpu_budget_bytes shares "
    "other_devices_bytes warnings"
)


@dataclass(frozen=True, repr=False)
class Plan:
    """Prints as a table, in a terminal and in a notebook."""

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
    _placement: Placement = field(repr=False)
    gpu_bytes: int = 0  # All that it takes of a GPU's own memory, which is outside the budget.
    gpu_budget_bytes: int = 0
    other_devices_bytes: int = 0  # The part of the budget that their shares take.
    _is_on_gpu: bool = False
    _share: ExpertShard = ExpertShard()
    _others: tuple["Plan", ...] = ()  # For this host's other devices.
    _device_kept_bytes: int = 0  # `device_bytes` less its ring.
    _device_charge_bytes: int = 0  # What the device tier takes of the budget.
    _stated_reserve_bytes: int = 0
    speed: Speed | None = None  # Absent if the machine's rates are not known, or the budget is too small.
    advice: Advice | None = None  # From `make_plan`; loading a model does not spend the time.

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
        return self._share.among

    @property
    def host_bytes(self) -> int:
        return self.trunk_bytes + self.hot_bytes + self.cache_bytes

    @property
    def cold_bytes(self) -> int:
        """The weights that are on disk alone once the cache and the context are full."""
        return max(self.weights_bytes - self.host_bytes - self._device_kept_bytes, 0)

    @property
    def _working_bytes(self) -> int:
        own = self.runtime_bytes + self.draft_bytes + self.scratch_bytes + self.kv_bytes * (not self.gpu_bytes)
        return own + self._device_charge_bytes + self.other_devices_bytes

    @property
    def hot_layers(self) -> int:
        return len(self.hot_layer_indices)

    @property
    def predicted_peak_bytes(self) -> int:
        return self._working_bytes + self.ring_bytes + self.host_bytes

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
            return f"the least memory that works is {self._flag_for(self.least_budget_bytes)}"
        if self.speed and self.verdict == "slow":
            reads = f", from which each token reads {format_size(self.speed.disk_bytes_per_token)}"
            return f"under {SLOW_TOK_S:g} tok/s, bound by {self.speed.bound}{reads * (self.speed.bound == 'disk')}"
        if self.cold_bytes:
            return f"{format_size(self.cold_bytes)} of {format_size(self.weights_bytes)} stream from disk"
        return "all weights stay in memory, so tiering is not needed"

    def _flag_for(self, budget_bytes: int) -> str:
        """A stated memory keeps only a stated reserve."""
        return f"--memory {whole_mib(budget_bytes + self._stated_reserve_bytes)}"

    def to_json(self) -> dict[str, Any]:
        parts = {"speed": self.speed and asdict(self.speed), "advice": self.advice and asdict(self.advice)}
        return {key: getattr(self, key) for key in _JSON_KEYS.split()} | parts

    def to_pandas(self) -> Any:
        """One row, so that several plans can be concatenated. The predicted speeds are columns too."""
        values = self.to_json()
        speed, _ = values.pop("speed") or {}, values.pop("advice")
        return data_frame([values | {f"speed.{key}": value for key, value in speed.items()}])

    def __repr__(self) -> str:
        from colibri_jax.plan.display import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        from colibri_jax.plan.display import as_html

        return as_html(self)
