"""Turn a source's tensors into blocks and trunk arrays."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from colibri_jax.formats.packing import PANEL_ROWS, to_panels
from colibri_jax.formats.quantize import quantize
from colibri_jax.formats.registry import ENCODINGS
from colibri_jax.sizes import MIB
from colibri_jax.store.blocks import Block, cut_blocks
from colibri_jax.store.extents import Bytes
from colibri_jax.store.matching import Found, find, refuse_unused
from colibri_jax.store.outline import Outline
from colibri_jax.store.precision import stored_encoding
from colibri_jax.store.source import Source

SLICE_BYTES = 1 * MIB  # How much of a tensor is read and rearranged at a time.


@dataclass(frozen=True)
class Conversion:
    outline: Outline
    matrices: Mapping[tuple[int | None, int | None, str], Found]  # By layer, expert and name.
    trunk: Mapping[str, Found]  # By `Weight.path`.
    kept: tuple[str, ...]  # The tensors that were to be quantized and cannot be.


def plan_conversion(source: Source, target: str | None) -> Conversion:
    """Check the source against its family, from headers alone. `target` is the encoding to quantize to."""
    matrices, trunk, shapes, encoded, kept = {}, {}, {}, [], []
    for weight in source.family.weights(source.config):
        found = find(weight, source)
        if weight.role == "trunk":
            trunk[weight.path], shapes[weight.path] = found, weight.shape
            continue
        matrices[weight.layer, weight.expert, weight.name] = found
        encoding = stored_encoding(weight, found.tensor, target)
        encoded.append((weight, encoding))
        if target and encoding != target:
            kept.append(found.tensor.name)
    refuse_unused(source, {found.tensor.name for found in (*matrices.values(), *trunk.values())})
    outline = Outline(source.name, source.family, source.config, cut_blocks(encoded), shapes, source.tokenizer_bytes)
    return Conversion(outline, matrices, trunk, tuple(dict.fromkeys(kept)))


def fill_block(conversion: Conversion, block: Block, buffer: Bytes) -> None:
    """Write a block's parts into a buffer of zeros."""
    for part in block.parts:
        tensor = (found := conversion.matrices[block.layer, block.expert, part.name]).tensor
        encoding = ENCODINGS[part.packing.encoding]
        step = max(SLICE_BYTES // (tensor.row_bytes * PANEL_ROWS), 1) * PANEL_ROWS
        offset = part.offset
        for done in range(0, part.packing.rows, step):
            rows = part.first_row + done, min(step, part.packing.rows - done)
            data = (
                found.rows(*rows) if encoding.name == tensor.encoding else quantize(found.floats(*rows), encoding.name)
            )
            panels = to_panels(data, encoding)
            buffer[offset : offset + len(panels)] = panels
            offset += len(panels)


def trunk_arrays(conversion: Conversion) -> dict[str, NDArray[np.float32]]:
    return {path: conversion.trunk[path].array(shape) for path, shape in conversion.outline.trunk.items()}
