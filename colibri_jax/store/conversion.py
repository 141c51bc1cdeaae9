"""Match a family's weights with a source's tensors, and turn the tensors into blocks and trunk arrays."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibri_jax.errors import ModelError, SettingsError
from colibri_jax.formats.packing import PANEL_ROWS, to_panels
from colibri_jax.formats.quantize import quantize
from colibri_jax.formats.registry import ENCODINGS
from colibri_jax.models.layers import DERIVED_TENSORS
from colibri_jax.models.weights import Weight
from colibri_jax.sizes import MIB
from colibri_jax.store.blocks import Block, cut_blocks
from colibri_jax.store.extents import Bytes
from colibri_jax.store.outline import Outline
from colibri_jax.store.source import FLOATS, Source, Tensor, read_floats, read_rows

SLICE_BYTES = 1 * MIB  # How much of a tensor is read and rearranged at a time.


class Found(NamedTuple):
    tensor: Tensor
    first_row: int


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
        found = _find(weight, source)
        if weight.role == "trunk":
            trunk[weight.path], shapes[weight.path] = found, weight.shape
            continue
        matrices[weight.layer, weight.expert, weight.name] = found
        encoding = _stored_encoding(found.tensor, target)
        encoded.append((weight, encoding))
        if target and encoding != target:
            kept.append(found.tensor.name)
    _refuse_unused(source, {found.tensor.name for found in (*matrices.values(), *trunk.values())})
    outline = Outline(source.name, source.family, source.config, cut_blocks(encoded), shapes, source.tokenizer_bytes)
    return Conversion(outline, matrices, trunk, tuple(dict.fromkeys(kept)))


def fill_block(conversion: Conversion, block: Block, buffer: Bytes) -> None:
    """Write a block's parts into a buffer of zeros."""
    for part in block.parts:
        tensor, first_row = conversion.matrices[block.layer, block.expert, part.name]
        encoding = ENCODINGS[part.packing.encoding]
        step = max(SLICE_BYTES // (tensor.row_bytes * PANEL_ROWS), 1) * PANEL_ROWS
        offset = part.offset
        for done in range(0, part.packing.rows, step):
            rows = (tensor, first_row + part.first_row + done, min(step, part.packing.rows - done))
            data = read_rows(*rows) if encoding.name == tensor.encoding else quantize(read_floats(*rows), encoding.name)
            panels = to_panels(data, encoding)
            buffer[offset : offset + len(panels)] = panels
            offset += len(panels)


def trunk_arrays(conversion: Conversion) -> dict[str, NDArray[np.float32]]:
    return {
        path: read_floats(*conversion.trunk[path], math.prod(shape[:-1])).reshape(shape)
        for path, shape in conversion.outline.trunk.items()
    }


def _find(weight: Weight, source: Source) -> Found:
    origins = weight.origins[source.kind]
    origin = next((origin for origin in origins if origin.tensor in source.tensors), None)
    if origin is None:
        raise ModelError(
            f"{source.name} lacks the tensor {origins[0].tensor}, which a {source.family.model_type} model of its "
            "config needs. Check that the download is complete."
        )
    tensor = source.tensors[origin.tensor]
    if tensor.shape != origin.shape:
        raise ModelError(
            f"The tensor {tensor.name} in {tensor.path} has the shape {tensor.shape}; the model's config calls for "
            f"{origin.shape}. Check that config and weights belong together."
        )
    if tensor.encoding not in ENCODINGS:
        raise ModelError(
            f"The tensor {tensor.name} in {tensor.path} is {tensor.encoding:.60}, which is not supported. "
            f"Use a file of this model made of these: {', '.join(ENCODINGS)}."
        )
    return Found(tensor, origin.first_row)


def _stored_encoding(tensor: Tensor, target: str | None) -> str:
    if target and tensor.encoding not in FLOATS:
        raise SettingsError(
            f"{tensor.path} is already quantized ({tensor.name} is {tensor.encoding}), and quantizing twice would "
            "lose more. Leave out --quantize, or pass the model's floating-point weights."
        )
    return target if target and tensor.shape[-1] % ENCODINGS[target].group_weights == 0 else tensor.encoding


def _refuse_unused(source: Source, used: set[str]) -> None:
    """A tensor that no layer reads belongs to a variant of the family, which would give wrong text without it."""
    spare = (*DERIVED_TENSORS, "lm_head.weight") if source.config.tied_embedding else DERIVED_TENSORS
    if unused := [name for name in source.tensors if name not in used and not name.endswith(spare)]:
        more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise ModelError(
            f"{source.name} has the tensor {unused[0]:.120}{more}, which a {source.family.model_type} model of its "
            "config does not use. This variant of the architecture is not supported."
        )
