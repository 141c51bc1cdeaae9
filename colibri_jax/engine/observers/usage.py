"""Tell the cache policy, the counters, the routing's heat and the trace which blocks a pass uses."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import Array
from numpy.typing import NDArray

from colibri_jax.engine.observers.routing import RoutingRecorder
from colibri_jax.store.outline import Outline
from colibri_jax.tiers.tiers import Tiers
from colibri_jax.tiers.trace import Tracer

Uses = NDArray[np.intp]  # For each block of a stage, how many of the step's tokens use it.


class _RoutedLayers(NamedTuple):
    layers: NDArray[np.intp]
    blocks: NDArray[np.intp]  # `[layers, experts]`


class Usage:
    """The tiers count and trace the blocks that they lease. Resident blocks need no lease, so that is done here."""

    def __init__(self, outline: Outline, tiers: Tiers, routing: RoutingRecorder) -> None:
        self._stages, self._tiers, self._routing, self._top_k = outline.stages, tiers, routing, outline.config.top_k
        self._experts = outline.config.experts
        self._dense_bytes = [sum(outline.blocks[block].nbytes for block in stage) for stage in self._stages.dense]
        self._expert_bytes = [outline.blocks[stage.start].nbytes if stage else 0 for stage in self._stages.experts]

    @property
    def wants_picks(self) -> bool:
        """Whether those of resident layers must be read back."""
        return bool(self._tiers.tracer) or self._routing.sees_all

    def refresh(self) -> None:
        """When the resident blocks have changed."""
        stages, resident = self._stages, self._tiers.resident
        routed = [layer for layer, stage in enumerate(stages.experts) if stage]
        hot = [layer for layer in routed if resident.issuperset(stages.layer(layer))]
        self._streamed, self._hot = self._routed_layers(sorted({*routed} - {*hot})), self._routed_layers(hot)

    def position(self, layer: int, is_routed: bool = False) -> float:
        """How far a pass has come at this layer's stage. The embedding is at 0, and the output matrix below 1."""
        return (layer + (1.5 if is_routed else 1)) / (len(self._stages.dense) + 2)

    def begin_pass(self, first_position: int, count: int) -> None:
        if self._tiers.tracer:
            self._tiers.tracer.begin_pass(first_position, count)

    def end_pass(self) -> None:
        if self._tiers.tracer:
            self._tiers.tracer.end_pass()

    def record_embedding(self, stage: range, uses: Uses, count: int) -> list[int]:
        """Gives the blocks to lease."""
        if self._stages.embedding and stage.start not in self._tiers.resident:
            self._tiers.record(stage, 0.0, uses / count, count)
        return self._used_blocks(stage, uses, count)

    def embedded(self, stage: range, count: int) -> None:
        """A tied embedding's blocks come again as the output matrix, and then every token uses each."""
        if self._tiers.tracer and count > 1:
            self._tiers.tracer.chosen(dict.fromkeys(stage, count))

    def streamed_dense(self, layer: int, count: int) -> None:
        stage = self._stages.dense[layer]
        self._tiers.record(stage, self.position(layer), np.ones(len(stage)), count)

    def resident_dense(self, layer: int) -> None:
        self._tiers.accounts.hit(self._stages.dense[layer], self._tiers.compute_tier)

    def resident_output(self) -> None:
        self._tiers.accounts.hit(self._stages.output, self._tiers.compute_tier)

    def walked(self, uses: NDArray[np.int32], count: int) -> None:
        """After a pass that leased for itself, and so has told the policy and the trace. `uses` is by block."""
        if len(self._streamed.layers):
            self._routing.observe(self._streamed.layers, uses[self._streamed.blocks], count)
        if len(self._hot.layers) and self._routing.sees_all:
            self._routing.warm(self._hot.layers, uses[self._hot.blocks], count)

    def record_experts(self, layer: int, picks: NDArray[np.int32]) -> list[int]:
        """Of a streamed layer, with a row of picks for each real token. Gives the blocks to lease."""
        stage, count = self._stages.experts[layer], len(picks)
        uses = np.bincount(picks.ravel(), minlength=len(stage))
        self._tiers.record(stage, self.position(layer, is_routed=True), uses / count, count)
        self._routing.observe([layer], uses[None], count)
        return self._used_blocks(stage, uses, count)

    def resident_layers(self, layers: range, picks: Sequence[Array | None], count: int) -> None:
        """`picks` has an entry for each layer, which is read only if `wants_picks`."""
        if self._tiers.tracer:
            self._trace_resident(self._tiers.tracer, layers, picks, count)
        if self._routing.sees_all:
            routed = {layer: each for layer, each in zip(layers, picks, strict=True) if each is not None}
            self._routing.observe_resident({layer: np.asarray(each)[:count] for layer, each in routed.items()})
        # So as to read nothing back, this takes the tokens to share no expert.
        span, used_experts = slice(layers.start, layers.stop), min(count * self._top_k, self._experts)
        self._tiers.accounts.count(sum(self._dense_bytes[span]) + used_experts * sum(self._expert_bytes[span]))

    def record_output(self, sequences: int) -> None:
        stage = self._stages.output
        if not self._tiers.resident.issuperset(stage):
            self._tiers.record(stage, self.position(len(self._stages.dense)), np.ones(len(stage)), sequences)

    def _routed_layers(self, layers: Sequence[int]) -> _RoutedLayers:
        return _RoutedLayers(np.array(layers, np.intp), np.array([self._stages.experts[layer] for layer in layers]))

    def _trace_resident(self, tracer: Tracer, layers: range, picks: Sequence[Array | None], count: int) -> None:
        blocks: list[int] = []
        for layer, layer_picks in zip(layers, picks, strict=True):
            blocks += self._stages.dense[layer]
            if layer_picks is None:
                continue
            stage, experts = self._stages.experts[layer], np.asarray(layer_picks)
            if count == 1:
                blocks += [stage[expert] for expert in experts[0].tolist()]
            else:
                blocks += self._used_blocks(stage, np.bincount(experts[:count].ravel()), count)
        tracer.resident(blocks, self._tiers.compute_tier)

    def _used_blocks(self, stage: range, uses: Uses, count: int) -> list[int]:
        blocks = (np.flatnonzero(uses) + stage.start).tolist()
        if self._tiers.tracer and count > 1:
            self._tiers.tracer.chosen(dict(zip(blocks, uses[uses > 0].tolist(), strict=True)))
        return blocks
