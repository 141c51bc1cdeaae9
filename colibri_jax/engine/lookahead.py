"""Which blocks to prefetch while others are computed, soonest first. `tiers/native/walk.cc` has its twin."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from colibri_jax.errors import SettingsError
from colibri_jax.store.stages import Stages
from colibri_jax.tiers.prefetchers import Prefetcher
from colibri_jax.tiers.tiers import Tiers

DENSE_STAGES_AHEAD = 2  # Two reads in the queue keep the disk busy while one stage is computed.

Picks = NDArray[np.int32]  # `[tokens, top_k]`


class Lookahead:
    """Without a prefetcher, nothing is prefetched."""

    def __init__(self, stages: Stages, tiers: Tiers, prefetcher: Prefetcher | None) -> None:
        self._stages, self._tiers, self._prefetcher = stages, tiers, prefetcher
        # The blocks that every pass uses and that may be on disk, in order. The output matrix follows the last layer.
        self._certain = [*stages.dense, stages.output]
        self._cold_blocks = self._cold_layers = np.empty(0, np.int32)

    @property
    def prefetches(self) -> bool:
        return self._prefetcher is not None

    def refresh(self) -> None:
        """When the resident blocks have changed."""
        cold = [layer for layer, stage in enumerate(self._certain) if not self._tiers.resident.issuperset(stage)]
        self._cold_blocks = np.array([block for layer in cold for block in self._certain[layer]], np.int32)
        self._cold_layers = np.array([layer for layer in cold for _ in self._certain[layer]], np.int32)

    def wants_picks(self, layer: int) -> bool:
        """Whether it has a use for what this layer's router picks one layer early."""
        experts = self._stages.experts
        return self._prefetcher is not None and layer < len(experts) and bool(experts[layer])

    def certain_after(self, layer: int) -> list[int]:
        """The blocks that are sure to be used after this layer, on into the next pass."""
        if self._prefetcher is None or not len(self._cold_blocks):
            return []
        layers = self._cold_layers
        if self._tiers.device is self._tiers.host:  # Otherwise a block that the host has must still be uploaded.
            layers = layers[self._tiers.host.is_missing(self._cold_blocks)]
        soonest = sorted(dict.fromkeys(layers.tolist()), key=lambda each: each <= layer)[:DENSE_STAGES_AHEAD]
        return [block for each in soonest for block in self._certain[each]]

    def after_routing(self, layer: int, picks: Picks, next_picks: Picks | None) -> list[int]:
        """The certain blocks, and the experts that the next layer is likely to pick."""
        blocks = self.certain_after(layer)
        if self._prefetcher is None:
            return blocks
        self._prefetcher.record(layer, picks)
        if next_picks is None:
            return blocks
        needed_sooner = sum(block in self._stages.dense[layer + 1] for block in blocks)
        likely = self._expert_blocks(layer + 1, self._prefetcher.guess(layer + 1, next_picks))
        return blocks[:needed_sooner] + likely + blocks[needed_sooner:]

    def _expert_blocks(self, layer: int, predicted: Iterable[int]) -> list[int]:
        stage, experts = self._stages.experts[layer], list(dict.fromkeys(map(int, predicted)))
        if experts and not 0 <= min(experts) <= max(experts) < len(stage):
            raise SettingsError(f"The prefetcher guessed {experts!s:.80}; a layer has experts 0 to {len(stage) - 1}.")
        return [stage[expert] for expert in experts]
