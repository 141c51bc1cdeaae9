"""Divide the memory that is left for weights into hot blocks, a read ring and a cache."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from colibri_jax.errors import SettingsError
from colibri_jax.plan.stages import find_stages
from colibri_jax.settings import Settings
from colibri_jax.sizes import format_size
from colibri_jax.store.outline import Outline


@dataclass(frozen=True)
class Split:
    hot: tuple[int, ...]  # Those that every token uses come first.
    ring_bytes: int  # Slots that cold blocks pass through.
    cache_bytes: int  # Beyond the ring, while the KV cache is full and a whole chunk is in flight.


def spread(count: int, among: int) -> list[int]:
    """`count` of the indices below `among`, evenly apart, so that reads have compute to hide behind."""
    return [index * among // count for index in range(count)]


class Splitter:
    def __init__(self, outline: Outline, settings: Settings) -> None:
        self.stages = find_stages(outline)
        self._outline, self._settings = outline, settings
        self._layers = outline.config.layers
        self._sizes = [block.nbytes for block in outline.blocks]
        self.total_bytes = sum(self._sizes)

    def size(self, blocks: Iterable[int]) -> int:
        return sum(self._sizes[block] for block in blocks)

    def least_ring(self, hot: Iterable[int]) -> int:
        """The largest single lease: all of one layer's dense blocks, or any one block."""
        cold = set(range(len(self._sizes))).difference(hot)
        layers = [self.size(cold.intersection(stage)) for stage in self.stages.dense]
        return max([*layers, *(self._sizes[block] for block in cold)])

    def full_ring(self, hot: Sequence[int]) -> int:
        """Room to read the next layer's blocks while this one's are in use."""
        kept = set(hot)
        cold = [stage for stage in self.stages.experts if stage and stage[0] not in kept]
        experts = max((self._sizes[stage[0]] for stage in cold), default=0) * self._outline.config.top_k
        return min(2 * (self.least_ring(hot) + experts), self.total_bytes - self.size(hot))

    def least_bytes(self) -> int:
        """The least memory for weights with which the settings can be met."""
        hot = self._requested()
        least = min(self.size(hot) + self.least_ring(hot) + (self._settings.cache_size or 0), self.total_bytes)
        if (limit := self._settings.hot_layer_limit) is not None and limit < least:
            raise SettingsError(
                f"hot_layer_limit is {format_size(limit)}, but the hot layers, the cache and the read ring need "
                f"{format_size(least)}. Raise it to {-(-least >> 20)}M, or ask for less."
            )
        return least

    def split(self, room_bytes: int) -> Split:
        settings = self._settings
        room = room_bytes if settings.hot_layer_limit is None else min(room_bytes, settings.hot_layer_limit)
        granted = settings.cache_size or 0

        def fits(hot: Sequence[int]) -> bool:
            return min(self.size(hot) + self.full_ring(hot) + granted, self.total_bytes) <= room

        hot = self._requested()
        if fits(extended := [*self.stages.output, *hot]):
            hot = extended
        if settings.hot_layers is None and self.total_bytes <= room:
            hot += [block for layer in range(self._layers) for block in self.stages.layer(layer)]
        elif settings.hot_layers is None:
            choices = ([*hot, *self._dense(count)] for count in range(self._layers, 0, -1))
            hot = next(filter(fits, choices), hot)
        if self.size(hot) + self.size(self.stages.embedding) == self.total_bytes <= room:
            hot += self.stages.embedding

        left = min(room, self.total_bytes) - self.size(hot)
        ring = min(self.full_ring(hot), max(left - granted, self.least_ring(hot)))
        cache = min(granted, left - ring) if self.is_capped else left - ring
        hot.sort(key=lambda block: ("output", "dense", "expert", "embedding").index(self._outline.blocks[block].role))
        return Split(tuple(hot), ring, cache)

    @property
    def is_capped(self) -> bool:
        """Whether the user has sized the cache, so that it may not grow into memory that is left over."""
        return self._settings.hot_layers is not None or self._settings.cache_size is not None

    def _requested(self) -> list[int]:
        count = min(self._settings.hot_layers or 0, self._layers)
        return [block for layer in spread(count, self._layers) for block in self.stages.layer(layer)]

    def _dense(self, count: int) -> list[int]:
        return [block for layer in spread(count, self._layers) for block in self.stages.dense[layer]]
