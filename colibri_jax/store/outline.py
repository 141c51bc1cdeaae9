"""All that headers tell about a model: enough to plan it, with no weights read."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from colibri_jax.models.config import Config
from colibri_jax.models.family import Family
from colibri_jax.store.blocks import Block


@dataclass(frozen=True)
class Outline:
    name: str  # For people: a Hugging Face name, or a file's or folder's.
    family: Family
    config: Config
    blocks: tuple[Block, ...]
    trunk: Mapping[str, tuple[int, ...]]  # The shape of each float32 trunk array, by `Weight.path`.
    tokenizer_bytes: int  # The length of the tokenizer's JSON, from which its memory is estimated.

    @property
    def trunk_bytes(self) -> int:
        return 4 * sum(map(math.prod, self.trunk.values()))

    @property
    def block_bytes(self) -> int:
        return sum(block.nbytes for block in self.blocks)
