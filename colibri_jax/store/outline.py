"""All that headers tell about a model: enough to plan it, with no weights read."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibri_jax.models.config import Config
from colibri_jax.models.family import Family
from colibri_jax.models.state import State
from colibri_jax.store.blocks import Block
from colibri_jax.store.stages import Stages, find_stages


class ExpertShard(NamedTuple):
    """One of several parts of a model that hosts or devices compute. The first, the lead, has all but the experts."""

    number: int = 0
    among: int = 1

    def owns(self, expert: int | None) -> bool:
        return (expert or 0) % self.among == self.number


@dataclass(frozen=True)
class Outline:
    name: str  # For people: a Hugging Face name, or a file's or folder's.
    family: Family
    config: Config
    blocks: tuple[Block, ...]
    trunk: Mapping[str, tuple[int, ...]]  # The shape of each float32 trunk array, by `Weight.path`.
    tokenizer_bytes: int  # The length of the tokenizer's JSON, from which its memory is estimated.
    share: ExpertShard = ExpertShard()

    def shared(self, share: ExpertShard) -> "Outline":
        """The model as one share sees it. The blocks of other shares keep their indices, and have no size."""
        if share == self.share:
            return self
        return replace(self, share=share, tokenizer_bytes=0 if share.number else self.tokenizer_bytes)

    @cached_property
    def stages(self) -> Stages:
        return find_stages(self.blocks, self.config.layers)

    @cached_property
    def states(self) -> list[State]:
        layers = range(self.config.layers)
        return [State() if self.share.number else self.family.state(self.config, layer) for layer in layers]

    @cached_property
    def sizes(self) -> NDArray[np.int64]:
        """The bytes of each block."""
        return np.array([block.nbytes * self.share.owns(block.expert) for block in self.blocks], np.int64)

    @cached_property
    def kinds(self) -> list[tuple[Block, int]]:
        """One block of each arrangement and role, with how many there are. A large model has few of these."""
        alike: dict[tuple[int, str], list[Block]] = defaultdict(list)
        for block in self.blocks:
            alike[id(block.parts), block.role].append(block)
        return [(blocks[0], len(blocks)) for blocks in alike.values()]

    @cached_property
    def encodings(self) -> set[str]:
        return {part.packing.encoding for block, _ in self.kinds for part in block.parts}

    @cached_property
    def trunk_bytes(self) -> int:
        return 4 * sum(map(math.prod, self.trunk.values()))

    @property
    def block_bytes(self) -> int:
        return int(self.sizes.sum())

    @property
    def in_place_bytes(self) -> int:
        """Of the blocks that stay in a GGUF, and so take no room in the store."""
        return sum(block.nbytes * count for block, count in self.kinds if block.in_place)
