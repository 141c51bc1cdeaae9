"""Run a stack: jit its functions, and lend it the weights of one layer after another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

from colibri_jax.engine.jit.compiling import Jitted
from colibri_jax.engine.jit.functions import Functions
from colibri_jax.engine.lookahead import DENSE_STAGES_AHEAD
from colibri_jax.engine.weights import Weights
from colibri_jax.models.family import Params
from colibri_jax.plan.turns import Demand
from colibri_jax.store.outline import Outline
from colibri_jax.tiers.tiers import Tiers

T = TypeVar("T")


@dataclass
class StackRunner:
    """A `Runner` for one turn."""

    outline: Outline
    demand: Demand
    functions: Functions
    weights: Weights
    tiers: Tiers
    prefetches: bool
    between_calls: Callable[[], None]  # It may raise to cancel.
    between_layers: Callable[[], None]
    _jitted: dict[Callable[..., Any], Jitted] = field(default_factory=dict)
    _passes: int = 0

    def call(self, function: Callable[..., T], *arguments: Any, donates: bool = False) -> T:
        if function not in self._jitted:
            self._jitted[function] = self.functions.of_stack(function, self.demand.config, donates)
        result = jax.block_until_ready(self._jitted[function](*arguments))
        self.between_calls()
        return result

    def zeros(self, *shape: int) -> Array:
        return self.functions.zeros(shape, np.float32)

    def layer(self, index: int, compute: Callable[[Params], T]) -> T:
        self.between_layers()
        layer, results = self.demand.layers[index], []
        self._passes += index == 0

        def with_weights(_: None, leased: Sequence[int]) -> None:
            results.append(compute(self.weights.layer(layer)))

        self._use(self.outline.stages.dense[layer], with_weights, True, self._cold_after(index))
        return results.pop()

    def trunk(self, index: int) -> Params:
        return self.weights.trunk[self.demand.layers[index]]

    def look_up(self, tokens: NDArray[np.int32]) -> Array:
        stage, vectors = self.outline.stages.embedding, self.zeros(len(tokens), self.demand.config.width)
        block_rows = self.outline.blocks[stage.start].parts[0].packing.rows

        def look_up(_: None, leased: Sequence[int]) -> None:
            nonlocal vectors
            for block in leased:
                rows, indices = self.weights.rows(block), tokens - (block - stage.start) * block_rows
                vectors = jax.block_until_ready(self.functions.look_up(vectors, rows, indices))

        self._use((stage.start + np.unique(tokens[tokens >= 0] // block_rows)).tolist(), look_up, False, ())
        return vectors

    def forget(self) -> None:
        self._jitted.clear()

    def _use(
        self, blocks: Sequence[int], step: Callable[[None, Sequence[int]], None], together: bool, ahead: Sequence[int]
    ) -> None:
        if self.tiers.resident.issuperset(blocks):
            self.tiers.accounts.hit(blocks, self.tiers.compute_tier)
            step(None, blocks)
        else:
            self.tiers.fold(blocks, step, None, together=together, ahead=ahead)

    def _cold_after(self, index: int) -> list[int]:
        """The blocks of the next layers that are not hot, on into the next pass if there is one."""
        layers, dense = self.demand.layers, self.outline.stages.dense
        coming = [*layers[index + 1 :], *(layers[:index] if self._passes < self.demand.work.passes else ())]
        cold = [dense[layer] for layer in coming if not self.tiers.resident.issuperset(dense[layer])]
        return [block for stage in cold[:DENSE_STAGES_AHEAD] for block in stage] if self.prefetches else []
