"""Take a pass through layers that lease their own blocks, with no Python between attention, reads and experts."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array
from jax.stages import Compiled

from colibri_jax.engine.cache import StateCache
from colibri_jax.engine.caller import Caller
from colibri_jax.engine.feeds import Pass
from colibri_jax.engine.jit.compiling import Fixed
from colibri_jax.engine.jit.functions import Functions
from colibri_jax.engine.jit.layers import LeasedLayer, LeasedPreference, PassOutput, WholeModel
from colibri_jax.engine.jit.steering import PREFERENCE
from colibri_jax.engine.lookahead import DENSE_STAGES_AHEAD, Lookahead
from colibri_jax.engine.observers.usage import Usage
from colibri_jax.engine.weights import Weights
from colibri_jax.kernels.operands import Batch
from colibri_jax.models.family import Carry, Params
from colibri_jax.store.outline import Outline
from colibri_jax.tiers.native.in_step import Ticket
from colibri_jax.tiers.tiers import Tiers
from colibri_jax.tiers.walk import Stage, Walk

# Handing a call to another thread costs up to a millisecond, as the cores' caches change hands. So after a pass that
# was as quick as this, the next is made directly, and an interrupt or a cancellation waits for its end.
QUICK_PASS_S = 0.1

T = TypeVar("T")
AfterLayer = Callable[[int], None]


class Stop(NamedTuple):
    layer: int
    blocks: range
    is_routed: bool = False
    is_late: bool = False  # Dense blocks again, after the experts.


@dataclass
class Walker:
    """Hot blocks are leased too, and are hits. So they may be let go at any moment, and nothing is compiled again."""

    outline: Outline
    functions: Functions
    weights: Weights
    cache: StateCache
    tiers: Tiers
    walk: Walk
    lookahead: Lookahead
    usage: Usage
    caller: Caller
    prefer_cached: float
    may_fetch: bool  # Whether a block may have to come from a server.
    _last_pass_s: float = field(default=math.inf, init=False)
    _resident: frozenset[int] | None = field(default=None, init=False)  # As the walk last heard.

    def refresh(self) -> None:
        """When the resident blocks may have changed."""

    def forget_weights(self) -> None:
        """When the trunk has changed."""
        self.functions.leased_pass.forget()
        for name in ("_layers", "_whole_model"):
            vars(self).pop(name, None)

    @contextmanager
    def walking(self, count: int) -> Iterator[None]:
        """Around the calls of a pass of so many tokens."""
        if self._resident is not self.tiers.resident:
            self.walk.set_stages(self._stages(), DENSE_STAGES_AHEAD if self.lookahead.prefetches else 0)
            self._resident = self.tiers.resident
        try:
            self.walk.begin(count)
            yield
        finally:
            self.walk.end()  # A call that is still running computes no further layer.
            self.caller.wait_until_idle()
        self.usage.walked(self.walk.uses, count)

    def layer(self, layer: int, current: Pass, after_layer: AfterLayer) -> None:
        batch, arrays = current.batch, self.cache.arrays
        ticket = Ticket(self._address, batch.real_tokens)
        spec = self.outline.layers[layer]
        arguments = (
            self._layers[layer],
            current.carry,
            spec.state_in(arrays, layer),
            current.expert_outputs,
            batch,
            ticket,
        )
        executable = self.functions.leased_layer.executable(arguments)

        def compute() -> None:
            current.carry, state, current.expert_outputs, _ = executable(*arguments)
            spec.put_state(arrays, layer, state)
            jax.block_until_ready(current.carry)

        self._on_other_thread(compute, after_layer)
        self.walk.check()

    def prepare(self, carry: Carry, batch: Batch) -> tuple[Compiled, tuple[Any, ...]]:
        """The compiled pass for this many tokens, and its arguments."""
        model = self._whole_model
        arguments = model, model.operands, carry, list(self.cache.arrays), batch, self._address
        return self.functions.leased_pass.executable(arguments, key=len(batch.positions)), arguments

    def whole_pass(self, carry: Carry, batch: Batch, after_layer: AfterLayer) -> PassOutput:
        executable, arguments = self.prepare(carry, batch)
        arrays, started = self.cache.arrays, time.perf_counter()

        def compute() -> PassOutput:
            arrays[:], output = executable(*arguments)
            return jax.block_until_ready(output)

        with self.walking(int(batch.real_tokens)):
            is_quick = self._last_pass_s < QUICK_PASS_S and not self.may_fetch
            output = compute() if is_quick else self._on_other_thread(compute, after_layer)
            self.walk.check()
        self._last_pass_s = time.perf_counter() - started
        return output

    def _on_other_thread(self, compute: Callable[[], T], after_layer: AfterLayer) -> T:
        return self.caller.call(compute, meanwhile=lambda: after_layer(self._stops[self.walk.stage].layer - 1))

    def _trunk(self, layer: int) -> Params:
        trunk: dict[str, Any] = dict(self.weights.trunk[layer])
        if self.prefer_cached and self._leases_experts(layer):
            experts = self.outline.stages.experts[layer]
            trunk[PREFERENCE] = LeasedPreference(np.array(experts, np.int32), np.float32(self.prefer_cached))
        return trunk

    def _is_leased(self, stop: Stop) -> bool:
        return True

    def _leases_experts(self, layer: int) -> bool:
        return self._expert_stage(layer) is not None

    def _expert_stage(self, layer: int) -> Any:
        return self._stage_at.get(Stop(layer, self.outline.stages.experts[layer], is_routed=True))

    def _stages(self) -> list[Stage]:
        resident = self.tiers.resident
        return [
            Stage(blocks, self.usage.position(layer, is_routed or is_late), is_routed, resident.issuperset(blocks))
            for layer, blocks, is_routed, is_late in self._stops
        ]

    @cached_property
    def _stops(self) -> list[Stop]:
        """The walk's stages, in order."""
        return list(filter(self._is_leased, self._all_stops))

    @cached_property
    def _all_stops(self) -> list[Stop]:
        """Each output block is one, after the layers."""
        stages, stops = self.outline.stages, []
        for layer, (dense, experts) in enumerate(zip(stages.dense, stages.experts, strict=True)):
            stops.append(Stop(layer, dense))
            if experts:
                stops.append(Stop(layer, experts, is_routed=True))
            if late := self.outline.late_blocks[layer]:
                stops.append(Stop(layer, late, is_late=True))
        return stops + list(map(self._output_stop, stages.output))

    def _output_stop(self, block: int) -> Stop:
        return Stop(self.outline.config.layers, range(block, block + 1))

    @cached_property
    def _stage_at(self) -> dict[Stop, Any]:
        """The stages' numbers."""
        return {stop: np.int32(number) for number, stop in enumerate(self._stops)}

    @cached_property
    def _address(self) -> Array:
        return jax.device_put(self.walk.address, self.tiers.cpu)

    @cached_property
    def _layers(self) -> list[LeasedLayer]:
        return list(map(self._leased_layer, range(self.outline.config.layers)))

    def _leased_layer(self, layer: int) -> LeasedLayer:
        stages, weights = self.outline.stages, self.weights
        dense_stage, leases_experts = self._stage_at.get(Stop(layer, stages.dense[layer])), self._leases_experts(layer)
        late_stage = self._stage_at.get(Stop(layer, self.outline.late_blocks[layer], is_late=True))
        guesses = leases_experts and self.lookahead.wants_picks(layer + 1) and self._leases_experts(layer + 1)
        return LeasedLayer(
            spec=self.outline.layers[layer],
            trunk=self._trunk(layer),
            dense=weights.dense(layer) if dense_stage is None else weights.dense_to_lease(layer),
            experts=weights.experts_to_lease(layer) if leases_experts else weights.experts(stages.experts[layer]),
            dense_stage=dense_stage,
            expert_stage=self._expert_stage(layer),
            next_router=self._trunk(layer + 1) if guesses else None,
            late=weights.late(layer) if late_stage is None else weights.late_to_lease(layer),
            late_stage=late_stage,
        )

    @cached_property
    def _whole_model(self) -> Fixed:
        weights, output = self.weights, self.outline.stages.output
        stages = {block: self._stage_at.get(self._output_stop(block)) for block in output}
        rows = [weights.rows(block) if stages[block] is None else weights.rows_to_lease(block) for block in output]
        return Fixed(WholeModel(self._layers, dict(weights.trunk[None]), rows, list(stages.values())))
