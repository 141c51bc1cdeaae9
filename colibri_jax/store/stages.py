"""A model's blocks, grouped by when a pass over the model uses them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from colibri_jax.store.blocks import Block


@dataclass(frozen=True)
class Stages:
    """Each stage is a range of block indices. A tied embedding, a dense layer's experts and an encoder's output
    are empty ones.
    """

    embedding: range
    dense: tuple[range, ...]
    experts: tuple[range, ...]
    output: range

    def layer(self, index: int) -> list[int]:
        return [*self.dense[index], *self.experts[index]]


def find_stages(blocks: Sequence[Block], layer_count: int) -> Stages:
    found = {}
    for key, group in groupby(blocks, lambda block: (block.role, block.layer)):
        indices = [block.index for block in group]
        found[key] = range(indices[0], indices[-1] + 1)
    layers = range(layer_count)
    return Stages(
        embedding=found.get(("embedding", None), range(0)),
        dense=tuple(found["dense", layer] for layer in layers),
        experts=tuple(found.get(("expert", layer), range(0)) for layer in layers),
        output=found.get(("output", None), range(0)),
    )
