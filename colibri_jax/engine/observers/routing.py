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

Layers = list[int] | NDArray[np.intp]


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

    def observe(self, layers: Layers, uses: NDArray[np.integer], tokens: int) -> None:
        """Of streamed layers. `uses` has a row for each, which counts the step's tokens that chose each expert."""
        if tokens == 1:
            self._seen.uses[layers] += uses
            heat = self.heat[layers]
            rows, picks = np.nonzero(uses)
            ranks = (heat[rows] >= heat[rows, picks, None]).sum(axis=1) - 1  # Of the picked experts; 0 for the hottest.
            self._seen.ranks[:] += np.bincount(ranks, minlength=heat.shape[1])
        self.warm(layers, uses, tokens)

    def warm(self, layers: Layers, uses: NDArray[np.integer], tokens: int) -> None:
        """The same for the heat alone."""
        heat = self.heat[layers]
        update_heat(heat, uses / tokens, tokens, HALF_LIFE_TOKENS)
        self.heat[layers] = heat

    def observe_resident(self, picks: Mapping[int, NDArray[np.int32]]) -> None:
        """Each layer's are `[tokens, top_k]`."""
        if picks:
            stacked, experts = np.array(list(picks.values())), self.heat.shape[1]
            cells = stacked + experts * np.arange(len(picks))[:, None, None]  # Indices into the flat `uses`.
            uses = np.bincount(cells.ravel(), minlength=len(picks) * experts).reshape(-1, experts)
            self.warm(list(picks), uses, stacked.shape[1])

    def save(self) -> None:
        seen, earlier, config = self._seen, self.earlier, self._store.outline.config
        if not (self._path and seen.ranks.any()):
            return
        if earlier:
            kept = min(1, REMEMBERED_TOKENS * config.layers * config.top_k / max(earlier.ranks.sum(), 1))
            seen = RoutingRecord(seen.uses + kept * earlier.uses, seen.ranks + kept * earlier.ranks)
        write_routing(self._path, seen)
