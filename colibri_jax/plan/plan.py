"""What the planner decided, and how it is shown."""

import html
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from colibri_jax.sizes import format_size
from colibri_jax.tiers.placement import Placement

_JSON_KEYS = (
    "model verdict mem_available_bytes reserve_bytes budget_bytes least_budget_bytes weights_bytes gap_bytes "
    "runtime_bytes trunk_bytes kv_bytes scratch_bytes hot_bytes ring_bytes cache_bytes device_bytes host_bytes "
    "cold_bytes hot_layers hot_layer_indices context chunk_tokens predicted_peak_bytes predicted_decode_tok_s"
)


@dataclass(frozen=True)
class Plan:
    model: str
    mem_available_bytes: int
    reserve_bytes: int
    budget_bytes: int
    budget_origin: str
    least_budget_bytes: int
    runtime_bytes: int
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
    _placement: Placement = field(repr=False)
    predicted_decode_tok_s: float | None = None

    @property
    def gap_bytes(self) -> int:
        return self.weights_bytes - self.budget_bytes

    @property
    def host_bytes(self) -> int:
        return self.trunk_bytes + self.hot_bytes + self.cache_bytes

    @property
    def cold_bytes(self) -> int:
        """The weights that are on disk alone once the cache is full."""
        return self.weights_bytes - self.host_bytes

    @property
    def hot_layers(self) -> int:
        return len(self.hot_layer_indices)

    @property
    def predicted_peak_bytes(self) -> int:
        working = self.runtime_bytes + self.kv_bytes + self.scratch_bytes + self.ring_bytes
        return working + self.host_bytes + self.device_bytes

    @property
    def verdict(self) -> str:
        return "too-small" if self.budget_bytes < self.least_budget_bytes else "tiered" if self.cold_bytes else "fits"

    def to_json(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in _JSON_KEYS.split()}

    def __str__(self) -> str:
        lines = (f"{name:<14}{amount:>10}  {note}".rstrip() for name, amount, note in self._rows())
        return "\n".join([f"{self.model}: {self.verdict}", *lines])

    def _repr_html_(self) -> str:
        rows = "".join(f"<tr>{''.join(f'<td>{html.escape(cell)}</td>' for cell in row)}</tr>" for row in self._rows())
        return f"<table><caption>{html.escape(self.model)}: {self.verdict}</caption>{rows}</table>"

    def _rows(self) -> list[tuple[str, str, str]]:
        rows = [
            ("budget", self.budget_bytes, f"from {self.budget_origin}"),
            ("runtime", self.runtime_bytes, ""),
            ("KV cache", self.kv_bytes, f"{self.batch_size} x {self.context} tokens, {self.kv_dtype}"),
            ("scratch", self.scratch_bytes, f"chunks of {self.chunk_tokens} tokens"),
            ("read ring", self.ring_bytes, ""),
            ("weights", self.weights_bytes, ""),
            ("  device", self.device_bytes, "" if self.device_bytes else "one pool with the host"),
            ("  host", self.host_bytes, f"hot layers: {spans(self.hot_layer_indices)}"),
            ("  disk", self.cold_bytes, ""),
        ]
        return [(name, format_size(nbytes), note) for name, nbytes, note in rows]


def spans(indices: Sequence[int]) -> str:
    """Ascending numbers as `0-3, 7`."""
    runs = ([index for _, index in run] for _, run in groupby(enumerate(indices), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs) or "none"
