"""Copy pages out of the KV cache and into it, for prefix reuse."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from colibri_jax.engine.cache import StateCache
from colibri_jax.engine.jit.functions import Functions
from colibri_jax.engine.turn import Turn


class Pages:
    """A page travels as its parts: what each paged array of each layer holds of it."""

    def __init__(self, cache: StateCache, functions: Functions, turn: Turn) -> None:
        self._cache, self._functions, self._turn = cache, functions, turn
        self._part_counts = {layer: len(state.paged) for layer, state in enumerate(cache.states) if state.paged}

    def read(self, page: int) -> Iterator[NDArray[Any]]:
        for layer, count in self._part_counts.items():
            with self._turn.take():
                parts = self._functions.read_page(self._cache.arrays[layer][:count], np.int32(page))
                jax.block_until_ready(parts)
            yield from map(np.asarray, parts)

    def write(self, page: int, parts: Iterable[NDArray[Any]]) -> None:
        remaining = iter(parts)
        try:
            for layer, count in self._part_counts.items():
                layer_parts = tuple(islice(remaining, count))  # Outside the turn, since they may come from `read`.
                with self._turn.take():
                    arrays = self._cache.arrays[layer]
                    paged = jax.block_until_ready(
                        self._functions.write_page(arrays[:count], np.int32(page), layer_parts)
                    )
                    self._cache.arrays[layer] = (*paged, *arrays[count:])
        except BaseException:
            self._cache.recover({})
            raise

    def parts_of(self, data: memoryview) -> Iterator[NDArray[Any]]:
        """From a page's bytes, as they lie on disk."""
        cache = self._cache
        values: NDArray[Any] = np.frombuffer(data, cache.dtype)
        for shape in (paged.shape_in(cache.dtype) for state in cache.states for paged in state.paged):
            part, values = np.split(values, [math.prod(shape)])
            yield part.reshape(shape)
