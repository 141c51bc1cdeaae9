"""Each recipe's model in brief, to plan it with no network: a config, and the encodings by kind of matrix.

checkpoints/shapes.jsonl has a line for each, and is installed beside this file. `python -m experiments.recipe_shapes`
writes it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from colibri_jax.machine.memory import collector_paused
from colibri_jax.models.config import read_config
from colibri_jax.models.registry import find_family
from colibri_jax.models.weights import Weight
from colibri_jax.settings.mixes import Mix, parse_mix
from colibri_jax.store.blocks import Block, cut_blocks
from colibri_jax.store.importing.precision import require_applied, stored_encoding, wanted_encoding
from colibri_jax.store.outline import Outline
from colibri_jax.store.sources.source import Tensor
from colibri_jax.store.tables import new_table

FILE = Path(__file__).with_name("shapes.jsonl")

# By a matrix's role and name: its encoding, or the layers that have each of its encodings.
Encodings = Mapping[str, str | Mapping[str, list[int]]]


@dataclass(frozen=True)
class Shape:
    source: str  # The recipe's.
    family: str
    is_estimated: bool  # Whether it was derived by rule, and not read from the headers of the source's files.
    basis: str  # Where its config and its encodings come from.
    download_bytes: int
    passing_bytes: int  # The most of the download that is on disk at once, when it comes shard by shard.
    tokenizer_bytes: int
    transposed_values: int  # Of the largest tensor that an import has to transpose.
    has_quantized_trunk: bool
    encodings: Encodings
    config: Mapping[str, Any]  # As in a store's manifest.
    has_unigram_tokenizer: bool = False

    @collector_paused()
    def outline(self, quantize: str | None = None) -> Outline:
        """The model as an import would store it. A layer's first expert stands for all of them."""
        family = find_family(self.family, "safetensors", self.source)
        config = read_config(family.config_class, self.config)
        mix = parse_mix(quantize) if quantize else Mix(None, {})
        trunk, matrices, tables, is_applied = {}, [], [], False
        for weight in family.weights(config):
            if weight.expert:
                continue
            if weight.role == "trunk":
                trunk[weight.path] = weight.shape
                continue
            wanted = wanted_encoding(mix, weight, config.layers)
            tensor = Tensor(weight.path, self._encoding(weight), weight.shape, Path(self.source), 0)
            encoding = stored_encoding(weight, tensor, wanted)
            if weight.role == "table":
                tables.append(new_table(weight.name, encoding, *weight.shape))
            else:
                matrices.append((weight, encoding))
            is_applied |= wanted is not None
        require_applied(self.source, quantize, is_applied)
        blocks = _with_all_experts(cut_blocks(matrices), config.experts)
        return Outline(
            self.source,
            family,
            config,
            blocks,
            trunk,
            self.tokenizer_bytes,
            tables=tuple(tables),
            has_unigram_tokenizer=self.has_unigram_tokenizer,
        )

    def _encoding(self, weight: Weight) -> str:
        found = self.encodings[_kind(weight)]
        if isinstance(found, str):
            return found
        return next(encoding for encoding, layers in found.items() if weight.layer in layers)


@cache
def shapes() -> dict[str, Shape]:
    """By their recipes' sources."""
    return {shape.source: shape for shape in msgspec.json.Decoder(Shape).decode_lines(FILE.read_bytes())}


def encodings_by_kind(matrices: Iterable[tuple[Weight, str]]) -> Encodings:
    layers: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for weight, encoding in matrices:
        if not weight.expert:
            layers[_kind(weight)][encoding].append(weight.layer or 0)
    return {kind: dict(found) if len(found) > 1 else next(iter(found)) for kind, found in layers.items()}


def _kind(weight: Weight) -> str:
    return f"{weight.role} {weight.name}"


def _with_all_experts(sample: Iterable[Block], expert_count: int) -> tuple[Block, ...]:
    blocks: list[Block] = []
    for block in sample:
        if block.expert is None:
            blocks.append(replace(block, index=len(blocks)))
            continue
        first = len(blocks)
        blocks += (Block(first + n, block.role, block.layer, n, block.nbytes, block.parts) for n in range(expert_count))
    return tuple(blocks)
