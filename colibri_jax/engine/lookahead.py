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
        # The stages that every pass uses whole and that may be on disk, by layer. The output matrix follows the last.
        self._cold_stages: list[tuple[int, range]] = []

    @property
    def prefetches(self) -> bool:
        return self._prefetcher is not None

    def refresh(self) -> None:
        """When the resident blocks have changed."""
        certain = enumerate([*self._stages.dense, self._stages.output])
        self._cold_stages = [(layer, stage) for layer, stage in certain if not self._tiers.resident.issuperset(stage)]

    def wants_picks(self, layer: int) -> bool:
        """Whether it has a use for what this layer's router picks one layer early."""
        experts = self._stages.experts
        return self._prefetcher is not None and layer < len(experts) and bool(experts[layer])

    def certain_after(self, layer: int) -> list[int]:
        """The blocks that are sure to be used after this layer, on into the next pass."""
        blocks: list[int] = []
        if self._prefetcher is None:
            return blocks
        stage_count = 0
        for _, stage in sorted(self._cold_stages, key=lambda entry: entry[0] <= layer):  # Later layers first.
            # A block that the host has must still be uploaded to a device.
            if self._tiers.device_pool or self._tiers.missing(stage):
                blocks += stage
                stage_count += 1
            if stage_count == DENSE_STAGES_AHEAD:
                break
        return blocks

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
