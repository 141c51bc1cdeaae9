"""Divide the memory that is left for weights into hot blocks, a read ring and a cache."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from colibri_jax.errors import SettingsError
from colibri_jax.notation.sizes import format_size, whole_mib
from colibri_jax.plan.hot_layers import ladder, spread
from colibri_jax.settings.schema import Settings
from colibri_jax.store.outline import Outline
from colibri_jax.store.readers.registry import READERS

Stages = Sequence[range]  # The planner makes blocks hot a whole stage at a time.


@dataclass(frozen=True)
class Split:
    hot: Stages
    ring_bytes: int  # Slots that cold blocks pass through.
    cache_bytes: int  # Beyond the ring, while the KV cache is full and a whole chunk is in flight.


class Splitter:
    def __init__(self, outline: Outline, settings: Settings, on_device: Stages = ()) -> None:
        """What is hot `on_device` takes no room here."""
        self._outline, self._settings, self._stages = outline, settings, outline.stages
        self._layers = outline.config.layers
        self._sizes = outline.sizes
        self._sizes = self.cold_sizes(on_device)
        self._starts = [0, *np.cumsum(self._sizes).tolist()]
        self._dense_bytes = {stage: self.size([stage]) for stage in self._stages.dense}
        self.total_bytes = self._starts[-1]
        limit = settings.hot_layer_limit
        self.limit_bytes = int(limit * outline.block_bytes) if isinstance(limit, Fraction) else limit
        # Whether the cache has a set size, so that it may not grow into memory that is left over.
        sized = any(value is not None for value in (settings.hot_layers, settings.cache_size, settings.placement))
        self.is_capped = sized or READERS[settings.reader].kernel_caches
        count = settings.hot_layers
        self._rungs = ladder(self._layers, count, self._usual_bytes) if isinstance(count, int) else []

    def size(self, stages: Stages) -> int:
        return sum(self._starts[stage.stop] - self._starts[stage.start] for stage in stages)

    def blocks(self, stages: Stages) -> tuple[int, ...]:
        return tuple(block for stage in stages for block in stage if self._starts[block + 1] > self._starts[block])

    def least_ring(self, hot: Stages) -> int:
        """The largest single lease: all of one layer's dense blocks, or any one block."""
        kept = set(hot)
        cold_dense = [nbytes for stage, nbytes in self._dense_bytes.items() if stage not in kept]
        return max([int(self.cold_sizes(hot).max()), *cold_dense])

    def full_ring(self, hot: Stages) -> int:
        """Room to read the next layer's blocks while this one's are in use."""
        sizes, first_expert = self.cold_sizes(hot), self._outline.shard.number
        expert = int(max((sizes[stage[first_expert]] for stage in self._stages.experts if stage), default=0))
        return min(2 * (self.least_ring(hot) + expert * self._outline.config.top_k), int(sizes.sum()))

    def _usual_bytes(self, layers: Sequence[int]) -> int:
        """What the weights take with these hot layers, if the budget does not bind."""
        hot = self._everything() if len(layers) == self._layers else [self._stages.output, *self._whole(layers)]
        return min(self.size(hot) + self.full_ring(hot) + (self._settings.cache_size or 0), self.total_bytes)

    def used_bytes(self, split: Split) -> int:
        return self.size(split.hot) + split.ring_bytes + split.cache_bytes

    def descent(self, split: Split) -> list[int]:
        """The weights' memory from an untiered model's down to this split's, by way of each count of hot layers."""
        if isinstance(named := self._settings.hot_layers, tuple):
            cold = [layer for layer in range(self._layers) if layer not in named]
            steps = (self._usual_bytes([*set(named), *cold[count:]]) for count in range(len(cold) + 1))
            return list(accumulate(steps, min))
        return [rung.nbytes for rung in self._rungs] or [self.total_bytes, self.used_bytes(split)]

    def least_bytes(self) -> int:
        """The least memory for weights with which the settings can be met."""
        hot = self.requested()
        least = min(self.size(hot) + self.least_ring(hot) + (self._settings.cache_size or 0), self.total_bytes)
        if self.limit_bytes is not None and self.limit_bytes < least:
            raise SettingsError(
                f"hot_layer_limit is {format_size(self.limit_bytes)}, but the hot layers, the cache and the read ring "
                f"need {format_size(least)}. Raise it to {whole_mib(least)}, or ask for less."
            )
        return least

    def split(self, room_bytes: int) -> Split:
        settings, stages = self._settings, self._stages
        room = room_bytes if self.limit_bytes is None else min(room_bytes, self.limit_bytes)
        granted = settings.cache_size or 0

        def fits(hot: Stages) -> bool:
            return min(self.size(hot) + self.full_ring(hot) + granted, self.total_bytes) <= room

        hot = self.requested()
        is_open = settings.hot_layers is None and settings.placement is None
        if settings.placement is None and stages.output not in hot and fits(extended := [stages.output, *hot]):
            hot = extended
        # A stated cache stands in for hot layers. It does not for the dense parts between experts, which are small.
        is_free = is_open and (settings.cache_size is None or granted >= self.total_bytes)
        if is_free and self.total_bytes <= room:
            hot = self._everything()
        elif is_free or (is_open and self._outline.config.experts):
            # All dense layers may fit where one fewer does not, since the ring shrinks with the last.
            first, counts = hot, range(1, self._layers)
            count = bisect_left(counts, True, key=lambda count: not fits([*first, *self._dense(count)]))
            hot = every if fits(every := [*first, *self._dense(self._layers)]) else [*first, *self._dense(count)]

        left = min(room, self._rungs[-1].nbytes if self._rungs else self.total_bytes) - self.size(hot)
        ring = min(self.full_ring(hot), max(left - granted, self.least_ring(hot)))
        return Split(hot, ring, min(granted, left - ring) if self.is_capped else left - ring)

    def requested(self) -> Stages:
        if self._settings.placement:
            return [*self._placed("device"), *self._placed("host")]
        named = self._settings.hot_layers if isinstance(self._settings.hot_layers, tuple) else ()
        layers = self._rungs[-1].layers if self._rungs else named
        return self._everything() if len(layers) == self._layers else self._whole(layers)

    def _whole(self, layers: Sequence[int]) -> Stages:
        return [stage for part in (self._stages.dense, self._stages.experts) for i in layers if (stage := part[i])]

    def _placed(self, tier: str) -> Iterator[range]:
        """The stages that the user put in this tier, and the single blocks of those that are there in part."""
        for stage in self._everything():
            blocks = [block for block in stage if self._settings.placement[block] == tier]
            yield from [stage] if len(blocks) == len(stage) else (range(block, block + 1) for block in blocks)

    def _everything(self) -> Stages:
        """What every token uses comes first."""
        stages = self._stages
        return [stage for stage in (stages.output, *stages.dense, *stages.experts, stages.embedding) if stage]

    def _dense(self, count: int) -> Stages:
        return [self._stages.dense[layer] for layer in spread(count, self._layers)]

    def cold_sizes(self, hot: Stages) -> NDArray[np.int64]:
        sizes = self._sizes.copy()
        for stage in hot:
            sizes[stage.start : stage.stop] = 0
        return sizes
