"""A plan, as users get it."""

from dataclasses import asdict, dataclass
from typing import Any

from colibri_jax.notation.tables import data_frame
from colibri_jax.plan.display import as_html, as_text
from colibri_jax.plan.figures import Figures

_JSON_KEYS = (
    "model verdict reason mem_available_bytes reserve_bytes budget_bytes least_budget_bytes weights_bytes gap_bytes "
    "runtime_bytes trunk_bytes kv_bytes scratch_bytes hot_limit_bytes hot_bytes ring_bytes cache_bytes device_bytes "
    "host_bytes cold_bytes layer_bytes hot_layers hot_layer_indices context batch_size chunk_tokens kv_dtype "
    "predicted_peak_bytes predicted_decode_tok_s draft_bytes gpu_bytes gpu_budget_bytes shares "
    "other_devices_bytes warnings usual_peak_bytes device_hot_bytes device_cache_bytes device_ring_bytes "
    "gpu_scratch_bytes table_bytes"
)


@dataclass(frozen=True, repr=False)
class Plan(Figures):
    """Prints as a table, in a terminal and in a notebook."""

    _other_devices: tuple["Plan", ...] = ()

    def to_json(self) -> dict[str, Any]:
        parts: dict[str, Any] = {
            "speed": self.speed and asdict(self.speed),
            "advice": self.advice and asdict(self.advice),
            "image": self.image and asdict(self.image),
            "vision": self.vision and asdict(self.vision),
            "vulkan": self.vulkan and asdict(self.vulkan),
        }
        parts["companions"] = list(map(asdict, self.companions))
        return {key: getattr(self, key) for key in _JSON_KEYS.split()} | parts

    def to_pandas(self) -> Any:
        """One row, so that several plans can be concatenated. The predicted speeds are columns too."""
        values = self.to_json()
        speed = values.pop("speed") or {}
        del values["advice"], values["companions"], values["image"], values["vision"], values["vulkan"]
        return data_frame([values | {f"speed.{key}": value for key, value in speed.items()}])

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)


def plans_of_other_devices(plan: Plan) -> tuple[Plan, ...]:
    """One for each of this host's devices after the first."""
    return plan._other_devices
