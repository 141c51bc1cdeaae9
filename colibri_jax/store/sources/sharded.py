"""Find a table, which a source may keep in several tensors, one below another."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from colibri_jax.errors import ModelError
from colibri_jax.models.weights import SHARD_NUMBER, Origin, Weight
from colibri_jax.store.extents import Bytes
from colibri_jax.store.sources.matching import Found, find
from colibri_jax.store.sources.source import Source, Tensor


@dataclass(frozen=True)
class Sharded:
    """Reads like one `Found`."""

    shards: tuple[Found, ...]
    first_row = 0
    is_in_one_piece = False

    @property
    def tensor(self) -> Tensor:
        """The first, which has the encoding and the width of all."""
        return self.shards[0].tensor

    def rows(self, first: int, count: int) -> Bytes:
        return np.concatenate([shard.rows(*span) for shard, span in self.holding(first, count)])

    def floats(self, first: int, count: int) -> NDArray[np.float32]:
        return np.concatenate([shard.floats(*span) for shard, span in self.holding(first, count)])

    def holding(self, first: int, count: int) -> Iterator[tuple[Found, tuple[int, int]]]:
        """The shards that have some of these rows, each with the first that it has and how many."""
        for shard in self.shards:
            height = shard.origin.shape[0]
            start, stop = max(first, 0), min(first + count, height)
            if start < stop:
                yield shard, (start, stop - start)
            first -= height


def find_table(weight: Weight, source: Source) -> Found | Sharded:
    for origin in weight.origins[source.kind]:
        if SHARD_NUMBER in origin.tensor and (tensors := _numbered(origin.tensor, source)):
            return _joined(weight, tensors, source)
    return find(weight, source)


def _numbered(pattern: str, source: Source) -> dict[int, Tensor]:
    """A multimodal checkpoint has more before the name than a text model's."""
    before, _, after = pattern.removeprefix("model.").partition(SHARD_NUMBER)
    expression = re.compile(rf"(?:model\.|language_model\.)*{re.escape(before)}(\d{{1,6}}){re.escape(after)}")
    return {int(match[1]): tensor for name, tensor in source.tensors.items() if (match := expression.fullmatch(name))}


def _joined(weight: Weight, tensors: dict[int, Tensor], source: Source) -> Sharded:
    shards = []
    for _, tensor in sorted(tensors.items()):
        shape = (tensor.rows, weight.shape[1])
        shards.append(find(weight._replace(shape=shape, origins={source.kind: (Origin(tensor.name, shape),)}), source))
    first, rows = shards[0].tensor, sum(shard.tensor.rows for shard in shards)
    if rows != weight.shape[0] or max(tensors) != len(tensors) - 1:
        raise ModelError(
            f"{source.name} has {rows} rows in the {len(shards)} shards from {first.name} to number {max(tensors)}; "
            f"the model's config calls for {weight.shape[0]}. Check that the download is complete."
        )
    if other := next((shard.tensor for shard in shards if shard.tensor.encoding != first.encoding), None):
        raise ModelError(
            f"The tensor {other.name} in {other.path} is {other.encoding}, but the same table's {first.name} is "
            f"{first.encoding}. Keep the files of one model."
        )
    return Sharded(tuple(shards))
