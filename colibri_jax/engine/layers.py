"""Take a pass through one layer, or through a run of resident ones."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from jax import Array

from colibri_jax.engine.cache import StateCache
from colibri_jax.engine.experts import ExpertRunner
from colibri_jax.engine.jit.compiling import Fixed
from colibri_jax.engine.jit.functions import Functions, Wanted
from colibri_jax.engine.lookahead import Lookahead
from colibri_jax.engine.observers.taps import Taps
from colibri_jax.engine.observers.usage import Usage
from colibri_jax.engine.weights import Weights
from colibri_jax.kernels.operands import Batch
from colibri_jax.models.family import Carry, LayerOutput
from colibri_jax.store.outline import Outline
from colibri_jax.tiers.tiers import Tiers

RUN_TOKENS = 1  # A longer step has no use for a run's lower overhead, and would have to compile it.


@dataclass(slots=True)
class Pass:
    """A step on its way through the layers."""

    batch: Batch
    count: int  # Of its tokens, without the padding.
    carry: Carry
    expert_outputs: Array  # `[tokens, top_k, width]`. Each routed layer fills this one buffer again.


@dataclass
class LayerRunner:
    outline: Outline
    functions: Functions
    weights: Weights
    cache: StateCache
    tiers: Tiers
    experts: ExpertRunner
    lookahead: Lookahead
    usage: Usage
    taps: Taps
    _runs: dict[int, tuple[range, Fixed]] = field(default_factory=dict)  # By their first layer.

    def fuse_resident_runs(self) -> None:
        """Have each stretch of resident layers computed in one call. Call it again when they change."""
        self.functions.resident_run.forget()
        self._runs = {}
        for is_resident, group in groupby(range(self.outline.config.layers), self.weights.is_resident):
            layers = list(group)
            if is_resident and len(layers) > 1:
                run = range(layers[0], layers[-1] + 1)
                self._runs[run.start] = run, self.weights.run(run, self.outline.layers)

    def run(self, layer: int, current: Pass) -> int:
        """Gives the last layer that it has computed."""
        if not self.weights.is_resident(layer) or self.taps.see_attended:
            self._streamed_layer(layer, current)
        elif current.count <= RUN_TOKENS and layer in self._runs and not self.taps.is_set:
            return self._resident_run(layer, current)
        else:
            self._resident_layer(layer, current)
        return layer

    def _streamed_layer(self, layer: int, current: Pass) -> None:
        """Attention and the router in one call, then the experts as they arrive, then their sum."""
        (current.carry, _, routed), next_picks = self._before_experts(layer, current)
        if routed is None:
            return
        self.taps.attended(layer, self.outline.family, current.carry, current.count)
        self.taps.routed(layer, routed.routing, current.count)
        current.expert_outputs = self.experts.run(
            layer, current.count, routed.x, routed.routing.experts, next_picks, current.expert_outputs
        )
        current.carry = self.functions.after_experts(current.carry, routed, current.expert_outputs)

    def _before_experts(self, layer: int, current: Pass) -> tuple[LayerOutput, Array | None]:
        """Also gives what the next layer's router picks for these tokens, if its experts are to be prefetched."""
        stages, following = self.outline.stages, layer + 1
        prefetches = self.lookahead.wants_picks(following) and not self.weights.is_resident(following)
        next_router = self.weights.trunk[following] if prefetches else None

        def compute(_: object, leased: Sequence[int]) -> tuple[LayerOutput, Array | None]:
            spec, params, state = self.outline.layers[layer], self.weights.layer(layer), self.cache.arrays[layer]
            output, next_picks = self.functions.before_experts(
                spec, params, current.carry, state, current.batch, next_router
            )
            self.cache.arrays[layer] = output.state
            return output, next_picks

        dense = stages.dense[layer]
        if self.tiers.resident.issuperset(dense):
            self.usage.resident_dense(layer)
            return compute(None, dense)
        self.usage.streamed_dense(layer, current.count)
        ahead = [*self.tiers.reading_ahead(stages.experts[layer]), *self.lookahead.certain_after(layer)]
        no_result: Any = None
        return self.tiers.fold(dense, compute, no_result, together=True, ahead=ahead)

    def _resident_layer(self, layer: int, current: Pass) -> None:
        arrays = self.cache.arrays
        current.carry, arrays[layer], current.expert_outputs, routing = self.functions.resident_layer(
            self.outline.layers[layer],
            self.weights.layer(layer),
            self.weights.resident_experts[layer],
            current.carry,
            arrays[layer],
            current.expert_outputs,
            current.batch,
        )
        if routing:
            self.taps.routed(layer, routing, current.count)
        self.usage.resident_layers(range(layer, layer + 1), [routing.experts if routing else None], current.count)

    def _resident_run(self, first: int, current: Pass) -> int:
        layers, run = self._runs[first]
        arrays, span, wanted = self.cache.arrays, slice(layers.start, layers.stop), Wanted(self.usage.wants_picks)
        current.carry, arrays[span], current.expert_outputs, picks = self.functions.resident_run(
            run, run.operands, current.carry, arrays[span], current.expert_outputs, current.batch, wanted
        )
        self.usage.resident_layers(layers, picks, current.count)
        return layers[-1]
