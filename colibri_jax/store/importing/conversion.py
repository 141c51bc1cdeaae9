"""Turn a source's tensors into blocks and trunk arrays."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from colibri_jax.errors import ModelError
from colibri_jax.formats.packing import PANEL_ROWS, to_panels
from colibri_jax.formats.quantize import quantize
from colibri_jax.formats.registry import ENCODINGS
from colibri_jax.machine.memory import collector_paused
from colibri_jax.models.weights import Origin, SourceKind, Weight
from colibri_jax.notation.sizes import MIB
from colibri_jax.settings.mixes import Mix, parse_mix
from colibri_jax.store.blocks import Block, cut_blocks
from colibri_jax.store.extents import Bytes
from colibri_jax.store.importing.precision import require_applied, stored_encoding, wanted_encoding
from colibri_jax.store.outline import Outline
from colibri_jax.store.sources.matching import Found, find, refuse_unused
from colibri_jax.store.sources.sharded import Sharded, find_table
from colibri_jax.store.sources.source import FLOATS, Source
from colibri_jax.store.tables import new_table, seal

SLICE_BYTES = 1 * MIB  # How much of a tensor is read and rearranged at a time.


@dataclass(frozen=True)
class Conversion:
    outline: Outline
    matrices: Mapping[tuple[int | None, int | None, str], Found | Sharded]  # By layer, expert and name.
    trunk: Mapping[str, Found]  # By `Weight.path`.
    notices: tuple[str, ...]  # Where the store differs from what was asked for.

    @property
    def transposed_values(self) -> int:
        """Of the largest tensor that is transposed. One at a time is held as floats."""
        matrices = (found for found in self.matrices.values() if isinstance(found, Found))
        return max((math.prod(found.tensor.shape) for found in matrices if found.origin.transposed), default=0)

    @property
    def has_quantized_trunk(self) -> bool:
        return any(found.tensor.encoding not in FLOATS for found in self.trunk.values())

    @property
    def tensor_names(self) -> set[str]:
        """Of those that it reads."""
        weights = (*self.matrices.values(), *self.trunk.values())
        return {
            each.tensor.name for found in weights for each in (found.shards if isinstance(found, Sharded) else [found])
        }


@collector_paused()
def plan_conversion(source: Source, target: str | None) -> Conversion:
    """Check the source against its family, from headers alone. `target` is the `quantize` setting."""
    mix = parse_mix(target) if target else Mix(None, {})
    matrices, trunk, shapes, encoded, tables = {}, {}, {}, [], []
    # The tensors that cannot have the wanted encoding, as an ordered set of names, by wanted and stored encoding.
    misfits: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    is_applied = False
    no_origins: dict[SourceKind, tuple[Origin, ...]] = {}
    for weight in source.family.weights(source.config):
        if weight.role == "trunk":
            trunk[weight.path], shapes[weight.path] = find(weight, source), weight.shape
            continue
        found = find_table(weight, source) if weight.role == "table" else find(weight, source)
        matrices[weight.layer, weight.expert, weight.name] = found
        wanted = wanted_encoding(mix, weight, source.config.layers)
        encoding = stored_encoding(weight, found.tensor, wanted)
        if weight.role == "table":
            tables.append(new_table(weight.name, encoding, *weight.shape))
        else:
            # Its origins would be most of the memory.
            bare = Weight(weight.name, weight.shape, weight.role, no_origins, weight.layer, weight.expert)
            encoded.append((bare, encoding))
        is_applied |= wanted is not None
        if wanted and encoding != wanted:
            misfits[wanted, encoding][found.tensor.name] = None
    require_applied(source.name, target, is_applied)
    outline = Outline(
        source.name,
        source.family,
        source.config,
        cut_blocks(encoded),
        shapes,
        source.tokenizer_bytes,
        tables=tuple(tables),
        has_unigram_tokenizer=source.has_unigram_tokenizer,
    )
    notices = tuple(
        f"{len(names)} tensors, {next(iter(names))} among them, are stored as {encoding}: {wanted} needs rows that are "
        f"a multiple of {ENCODINGS[wanted].group_weights} long."
        for (wanted, encoding), names in misfits.items()
    )
    conversion = Conversion(outline, matrices, trunk, notices)
    refuse_unused(source, conversion.tensor_names)
    return conversion


def fill_block(conversion: Conversion, block: Block, buffer: Bytes) -> None:
    """Write a block's parts into a buffer of zeros."""
    for part in block.parts:
        found = conversion.matrices[block.layer, block.expert, part.name]
        if isinstance(found, Found):
            found = found.holding(part.first_row, part.packing.rows)
        tensor = found.tensor
        encoding = ENCODINGS[part.packing.encoding]
        step = max(SLICE_BYTES // (tensor.row_bytes * PANEL_ROWS), 1) * PANEL_ROWS
        offset = part.offset
        for done in range(0, part.packing.rows, step):
            first, count = part.first_row + done, min(step, part.packing.rows - done)
            if encoding.name == tensor.encoding:
                data = found.rows(first, count)
            else:
                data = _quantized(found, first, count, encoding.name)
            packed = to_panels(data, encoding) if part.packing.layout == "panels" else data.reshape(-1)
            buffer[offset : offset + len(packed)] = packed
            offset += len(packed)
    if block.role == "table":
        seal(buffer, block.index)


def _quantized(found: Found | Sharded, first: int, count: int, encoding: str) -> Bytes:
    floats = found.floats(first, count)
    if not np.isfinite(floats).all():
        raise ModelError(
            f"The tensor {found.tensor.name} in {found.tensor.path} has weights that are not finite numbers, so it "
            "cannot be quantized. Download it again."
        )
    return quantize(floats, encoding)


def trunk_arrays(conversion: Conversion) -> dict[str, NDArray[np.float32]]:
    return {path: conversion.trunk[path].array(shape) for path, shape in conversion.outline.trunk.items()}
