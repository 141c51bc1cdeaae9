"""The heat profile: the routing of streamed layers, for the planner and for the next process's cache."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from colibri_jax.store.records.routing import RoutingRecord, read_routing, write_routing
from colibri_jax.store.store import Store
from colibri_jax.tiers.heat import update_heat
from colibri_jax.tiers.policies import Policy

HALF_LIFE_TOKENS = 16  # Of an expert's heat. Ranking by it is close to what the default policy keeps.
REMEMBERED_TOKENS = 4096  # Older records weigh at most this much against a new one.


class RoutingRecorder:
    """`heat` is the share of recent tokens that chose each expert. Resident layers have it only with `sees_all`."""

    def __init__(self, store: Store, path: Path | None, sees_all: bool) -> None:
        config = store.outline.config
        self._store, self._path, self.sees_all = store, path, sees_all and bool(config.experts)
        self.heat = np.zeros((config.layers, config.experts))
        self._seen = RoutingRecord(np.zeros_like(self.heat), np.zeros(config.experts))
        self.earlier = read_routing(path, store.outline)

    def prime(self, policy: Policy) -> None:
        """Tell a policy what earlier processes saw."""
        outline = self._store.outline
        for stage, uses in zip(outline.stages.experts, self.earlier.uses if self.earlier else (), strict=False):
            if stage and (tokens := uses.sum() / outline.config.top_k):
                policy.expect(slice(stage.start, stage.stop), uses / tokens, tokens)

    def observe(self, layer: int, uses: NDArray[np.intp], tokens: int) -> None:
        """`uses` counts, for each expert, the tokens of this step that chose it."""
        heat = self.heat[layer]
        if tokens == 1:
            self._seen.uses[layer] += uses
            ranks = (heat >= heat[uses > 0, None]).sum(axis=1) - 1  # Of the picked experts; 0 for the hottest.
            np.add.at(self._seen.ranks, ranks, 1)
        update_heat(heat, uses / tokens, tokens, HALF_LIFE_TOKENS)

    def observe_resident(self, picks: Mapping[int, NDArray[np.int32]]) -> None:
        """Each layer's are `[tokens, top_k]`."""
        if picks:
            heat, stacked = self.heat[list(picks)], np.array(list(picks.values()))
            tokens, experts = stacked.shape[1], heat.shape[1]
            cells = stacked + experts * np.arange(len(picks))[:, None, None]  # Indices into the flat `heat`.
            uses = np.bincount(cells.ravel(), minlength=heat.size).reshape(heat.shape)
            update_heat(heat, uses / tokens, tokens, HALF_LIFE_TOKENS)
            self.heat[list(picks)] = heat

    def save(self) -> None:
        seen, earlier, config = self._seen, self.earlier, self._store.outline.config
        if not (self._path and seen.ranks.any()):
            return
        if earlier:
            kept = min(1, REMEMBERED_TOKENS * config.layers * config.top_k / max(earlier.ranks.sum(), 1))
            seen = RoutingRecord(seen.uses + kept * earlier.uses, seen.ranks + kept * earlier.ranks)
        write_routing(self._path, seen)
