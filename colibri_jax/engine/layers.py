"""Take a pass through one layer from Python, or through a whole model that is resident.

A streamed layer here is the plain twin of `Layers.leased_layer`, and serves whatever that cannot: other shards,
plain JAX, taps inside a layer, and a user's own policy or prefetcher.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from colibri_jax.engine.cache import StateCache
from colibri_jax.engine.experts import ExpertRunner
from colibri_jax.engine.feeds import Pass
from colibri_jax.engine.jit.compiling import Fixed
from colibri_jax.engine.jit.functions import Functions
from colibri_jax.engine.jit.layers import PassOutput, Wanted
from colibri_jax.engine.jit.steering import PREFERENCE, Preference
from colibri_jax.engine.lookahead import Lookahead
from colibri_jax.engine.observers.taps import Taps
from colibri_jax.engine.observers.usage import Usage
from colibri_jax.engine.weights import Weights
from colibri_jax.kernels.operands import Batch
from colibri_jax.models.family import Carry, LayerOutput, Params, Routed
from colibri_jax.store.outline import Outline
from colibri_jax.tiers.tiers import Tiers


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
    prefer_cached: float
    _whole_model: Fixed | None = None

    def forget_weights(self) -> None:
        """When the trunk or the resident blocks have changed."""
        self.functions.resident_pass.forget()
        self._whole_model = None

    def layer(self, layer: int, current: Pass) -> None:
        if self.weights.is_resident(layer) and not self.taps.splits(layer):
            self._resident_layer(layer, current)
        else:
            self._streamed_layer(layer, current)

    def fill_state(self, layer: int, current: Pass) -> None:
        """Only as much of a last layer as later tokens need: its experts write no state."""
        jax.block_until_ready(self._before_experts(layer, current))

    def resident_pass(self, carry: Carry, batch: Batch) -> PassOutput:
        model = self._whole_model = self._whole_model or Fixed(self.weights.whole_model())
        arrays, wanted = self.cache.arrays, Wanted(self.usage.wants_picks)
        arguments = model, model.operands, carry, list(arrays), batch, wanted
        executable = self.functions.resident_pass.executable(arguments, key=(len(batch.positions), wanted))
        arrays[:], output, picks = executable(*arguments)
        self.usage.resident_layers(range(len(arrays)), picks, int(batch.real_tokens))
        self.usage.resident_output()
        return output

    def _streamed_layer(self, layer: int, current: Pass) -> None:
        """Attention and the router in one call, then the experts as they arrive, then their sum."""
        (current.carry, _, routed), next_picks = self._before_experts(layer, current)
        if routed is None:
            return
        self.taps.attended(layer, self.outline.family, current.carry)
        routed = self.taps.routed(layer, routed)
        current.expert_outputs = self.experts.run(
            layer, current.count, routed.x, routed.routing.experts, next_picks, current.expert_outputs
        )
        outputs = self.taps.visit(layer, "expert_outputs", current.expert_outputs, routed.routing.experts)
        if self.functions.finish:
            self._finish(layer, current, routed, outputs)
        else:
            current.carry = self.functions.after_experts(current.carry, routed, outputs)

    def _finish(self, layer: int, current: Pass, routed: Routed, outputs: Array) -> None:
        spec, arrays = self.outline.layers[layer], self.cache.arrays

        def compute(_: object, leased: Sequence[int]) -> Carry:
            assert self.functions.finish
            params, state = self.weights.trunk[layer] | self.weights.late(layer), spec.state_in(arrays, layer)
            carry, state = self.functions.finish(spec, params, current.carry, state, routed, outputs, current.batch)
            spec.put_state(arrays, layer, state)
            return carry

        late = self.outline.late_blocks[layer]
        is_at_hand = self.tiers.resident.issuperset(late)
        current.carry = compute(None, late) if is_at_hand else self.tiers.fold(late, compute, None, together=True)

    def _before_experts(self, layer: int, current: Pass) -> tuple[LayerOutput, Array | None]:
        """Also gives what the next layer's router picks for these tokens, if its experts are to be prefetched."""
        stages, following = self.outline.stages, layer + 1
        prefetches = self.lookahead.wants_picks(following) and not self.weights.is_resident(following)
        next_router = self._with_preference(following, self.weights.trunk[following]) if prefetches else None

        def compute(_: object, leased: Sequence[int]) -> tuple[LayerOutput, Array | None]:
            spec = self.outline.layers[layer]
            state = spec.state_in(self.cache.arrays, layer)
            params = self._with_preference(layer, self.weights.layer(layer))
            arguments = spec, params, current.carry, state, current.batch
            if pauses := self.taps.pauses(layer):
                output = self.functions.pausing_before_experts(partial(self.taps.visit, layer), *arguments, pauses)
                next_picks = self.functions.guess(next_router, output.carry, current.batch) if next_router else None
            else:
                output, next_picks = self.functions.before_experts(*arguments, next_router)
            spec.put_state(self.cache.arrays, layer, output.state)
            return output, next_picks

        dense = stages.dense[layer]
        if self.tiers.resident.issuperset(dense):
            self.usage.resident_dense(layer)
            return compute(None, dense)
        self.usage.streamed_dense(layer, current.count)
        ahead = [*self.tiers.prefetching(stages.experts[layer]), *self.lookahead.certain_after(layer)]
        no_result: Any = None
        return self.tiers.fold(dense, compute, no_result, together=True, ahead=ahead)

    def _with_preference(self, layer: int, params: Params) -> Params:
        if not (self.prefer_cached and (experts := self.outline.stages.experts[layer])):
            return params
        return {**params, PREFERENCE: Preference(self.tiers.are_at_hand(experts), np.float32(self.prefer_cached))}

    def _resident_layer(self, layer: int, current: Pass) -> None:
        arrays, resident = self.cache.arrays, self.weights.resident_layers[layer]
        current.carry, state, current.expert_outputs, routing = self.functions.resident_layer(
            resident, current.carry, resident.spec.state_in(arrays, layer), current.expert_outputs, current.batch
        )
        resident.spec.put_state(arrays, layer, state)
        if routing:
            self.taps.visit(layer, "expert_weights", routing.weights, routing.experts)
        self.usage.resident_layers(range(layer, layer + 1), [routing.experts if routing else None], current.count)
