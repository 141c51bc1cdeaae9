"""Which blocks deserve an empty cache."""

import numpy as np

from colibri_jax.store.outline import Outline
from colibri_jax.store.records.routing import RoutingRecord


def preload_order(outline: Outline, routing: RoutingRecord | None) -> list[int]:
    """What every token uses, then the experts that were used most; with no record, as many from each layer."""
    stages = outline.stages
    order = [block for stage in (stages.output, *stages.dense) for block in stage]
    routed = [(stage, layer) for layer, stage in enumerate(stages.experts) if stage]
    if routed:
        blocks = np.array([stage for stage, _ in routed]).T.ravel()
        uses = routing.uses[[layer for _, layer in routed]].T.ravel() if routing else np.zeros(len(blocks))
        order += blocks[np.argsort(-uses, kind="stable")].tolist()
    return [*order, *stages.embedding]
