"""Take a pass through layers that lease their own blocks on a GPU."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from colibri_jax.engine.feeds import Pass
from colibri_jax.engine.jit.layers import PassOutput
from colibri_jax.engine.walker import AfterLayer, Stop, Walker
from colibri_jax.kernels.operands import Batch
from colibri_jax.models.family import Carry


@dataclass
class CardWalker(Walker):
    """A lease interrupts the GPU's queue of kernels, so hot blocks take none unless their uses are to be reported.

    Their slots are then compiled in. That holds, since a GPU's hot blocks are never let go.
    """

    _compiled_for: frozenset[int] | None = field(default=None, init=False)

    def refresh(self) -> None:
        if self._compiled_for is not self.tiers.resident:
            self._compiled_for = self.tiers.resident
            for name in ("_stops", "_stage_at"):
                vars(self).pop(name, None)
            self.forget_weights()

    def layer(self, layer: int, current: Pass, after_layer: AfterLayer) -> None:
        super().layer(layer, current, after_layer)
        self._count_unleased(range(layer, layer + 1), current.count)

    def whole_pass(self, carry: Carry, batch: Batch, after_layer: AfterLayer) -> PassOutput:
        output = super().whole_pass(carry, batch, after_layer)
        self._count_unleased(range(self.outline.config.layers + 1), int(batch.real_tokens))
        return output

    def _is_leased(self, stop: Stop) -> bool:
        if stop.is_routed:
            return self.usage.wants_picks or not self.weights.is_resident(stop.layer)
        return bool(self.tiers.tracer) or not self.tiers.resident.issuperset(stop.blocks)

    def _count_unleased(self, layers: range, count: int) -> None:
        """So as to read nothing back, this takes the tokens to share no expert."""
        sizes, top_k = self.tiers.sizes, self.outline.config.top_k
        stops = (stop for stop in self._all_stops if stop.layer in layers and stop not in self._stage_at)
        used = (block for stop in stops for block in (stop.blocks[: count * top_k] if stop.is_routed else stop.blocks))
        self.tiers.accounts.count(sum(sizes[block] for block in used))

    @cached_property
    def _address(self) -> Any:
        return None
