"""All that headers tell about a model: enough to plan it, with no weights read."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibri_jax.kernels.backend import Workload
from colibri_jax.models.family import Family, LayerSpec, ModelConfig, ngrams_of
from colibri_jax.models.state import State
from colibri_jax.store.blocks import Block
from colibri_jax.store.stages import Stages, find_stages
from colibri_jax.store.tables import Table


class ExpertShard(NamedTuple):
    """The experts that one host or device computes. The first shard, the lead, also has all that is no expert."""

    number: int = 0
    total: int = 1

    @property
    def is_lead(self) -> bool:
        return self.number == 0

    def owns(self, expert: int | None) -> bool:
        return (expert or 0) % self.total == self.number


@dataclass(frozen=True)
class Outline:
    name: str  # For people: a Hugging Face name, or a file's or folder's.
    family: Family[Any]
    config: ModelConfig
    blocks: tuple[Block, ...]
    trunk: Mapping[str, tuple[int, ...]]  # The shape of each float32 trunk array, by `Weight.path`.
    tokenizer_bytes: int  # The length of the tokenizer's JSON, from which its memory is estimated.
    shard: ExpertShard = ExpertShard()
    tables: tuple[Table, ...] = ()
    has_unigram_tokenizer: bool = False

    @property
    def unigram_pieces(self) -> int:
        """The library keeps a Unigram vocabulary in a trie, which takes far more memory than its JSON suggests."""
        return self.config.vocabulary if self.has_unigram_tokenizer and self.tokenizer_bytes else 0

    def for_shard(self, shard: ExpertShard) -> "Outline":
        """The model as one shard sees it. The blocks of other shards keep their indices, and have no size."""
        if shard == self.shard:
            return self
        return replace(self, shard=shard, tokenizer_bytes=self.tokenizer_bytes if shard.is_lead else 0)

    @cached_property
    def segments(self) -> tuple[Block, ...]:
        """Of the tables. Their indices go on from those of the blocks."""
        places = ((table, first_row) for table in self.tables for first_row in table.first_rows)
        return tuple(table.segment(index, row) for index, (table, row) in enumerate(places, len(self.blocks)))

    @cached_property
    def stored_blocks(self) -> tuple[Block, ...]:
        """All that lie on disk."""
        return self.blocks + self.segments

    @cached_property
    def stages(self) -> Stages:
        return find_stages(self.blocks, self.config.layers)

    @cached_property
    def layers(self) -> tuple[LayerSpec, ...]:
        return tuple(self.family.layers(self.config))

    @cached_property
    def late_blocks(self) -> list[range]:
        """For each layer, those of its dense blocks that are leased again after its experts."""
        found = []
        for spec, dense in zip(self.layers, self.stages.dense, strict=True):
            names = spec.experts.late_matrices if spec.experts else ()
            holding = (index for index in dense if any(part.name in names for part in self.blocks[index].parts))
            found.append(range(next(holding, dense.stop), dense.stop))
        return found

    @cached_property
    def states(self) -> list[State]:
        """What each layer keeps here. Only the lead keeps anything."""
        return [layer.state if self.shard.is_lead else State() for layer in self.layers]

    @cached_property
    def is_recurrent(self) -> bool:
        return any(state.recurrent for state in self.states)

    @cached_property
    def workload(self) -> Workload:
        return self.family.workload(self.config)

    @cached_property
    def call_weights(self) -> int:
        """The most weights that one call reads: a layer's dense part, one token's experts, or any single block."""
        dense = (sum(self.blocks[index].weights for index in stage) for stage in self.stages.dense)
        others = (block.weights * (self.config.top_k if block.role == "expert" else 1) for block, _ in self.kinds)
        return max(*dense, *others)

    @cached_property
    def sizes(self) -> NDArray[np.int64]:
        """The bytes of each block."""
        return np.array([block.nbytes if self.shard.owns(block.expert) else 0 for block in self.blocks], np.int64)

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
    def table_bytes(self) -> int:
        return sum(table.nbytes for table in self.tables)

    @cached_property
    def table_rows_per_token(self) -> int:
        pick_rows, config = self.family.pick_rows, self.config
        picks = pick_rows(config, ngrams_of((), [0], config.ngram_tokens)) if pick_rows else {}
        return sum(picks[table.name].size for table in self.tables)

    @cached_property
    def stored_bytes(self) -> int:
        return self.block_bytes + sum(segment.nbytes for segment in self.segments)

    @cached_property
    def in_place_bytes(self) -> int:
        """Of the blocks that stay in a GGUF, and so take no room in the store."""
        of_tables = sum(segment.nbytes for segment in self.segments if segment.in_place)
        return of_tables + sum(block.nbytes * count for block, count in self.kinds if block.in_place)
