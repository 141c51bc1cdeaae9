"""How a matrix's encoded rows are arranged in memory.

`rows` is GGUF's layout: one row after another. `panels` holds the same bytes with 16 rows interleaved
unit by unit, so that a vector register takes one unit of each row and every lane sums one output, with no
sum across lanes. The last panel is filled up with rows of zero bytes.
"""

from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8
from numpy.typing import NDArray

from colibri_jax.formats.encoding import Encoding
from colibri_jax.formats.registry import ENCODINGS
from colibri_jax.notation.sizes import round_up

PANEL_ROWS = 16

Layout = Literal["rows", "panels"]


@dataclass(frozen=True)
class Packing:
    """All that is needed to read a matrix from its bytes."""

    encoding: str
    layout: Layout
    rows: int
    columns: int

    @property
    def nbytes(self) -> int:
        rows = round_up(self.rows, PANEL_ROWS) if self.layout == "panels" else self.rows
        return rows * ENCODINGS[self.encoding].row_bytes(self.columns)


def to_panels(rows: NDArray[np.uint8], encoding: Encoding) -> NDArray[np.uint8]:
    """Rearrange `[rows, row bytes]` into the flat bytes of the panel layout."""
    if missing := -len(rows) % PANEL_ROWS:
        rows = np.pad(rows, ((0, missing), (0, 0)))
    source = np.ascontiguousarray(rows).reshape(len(rows) // PANEL_ROWS, PANEL_ROWS, -1, encoding.group_bytes)
    panels, _, groups, _ = source.shape
    target = np.empty((panels, groups, PANEL_ROWS * encoding.group_bytes), np.uint8)
    start = 0
    for count, unit in encoding.fields:
        end = start + count * unit
        units = target[..., start * PANEL_ROWS : end * PANEL_ROWS].view(f"u{unit}")
        units.reshape(panels, groups, count, PANEL_ROWS)[...] = np.moveaxis(
            source[..., start:end].view(f"u{unit}"), 1, 3
        )
        start = end
    return target.reshape(-1)


def encoded_rows(data: UInt8[Array, " bytes"], packing: Packing) -> UInt8[Array, "rows groups group_bytes"]:
    """A matrix's bytes in GGUF's order, whichever layout they are in."""
    encoding = ENCODINGS[packing.encoding]
    groups = packing.columns // encoding.group_weights
    if packing.layout == "rows":
        return data.reshape(packing.rows, groups, encoding.group_bytes)
    panels = data.reshape(-1, groups, PANEL_ROWS * encoding.group_bytes)
    fields, start = [], 0
    for count, unit in encoding.fields:
        end = start + count * unit * PANEL_ROWS
        units = panels[..., start:end].reshape(-1, groups, count, PANEL_ROWS, unit)
        fields.append(jnp.moveaxis(units, 3, 1).reshape(-1, groups, count * unit))
        start = end
    return jnp.concatenate(fields, axis=-1)[: packing.rows]


def dequantize(data: UInt8[Array, " bytes"], packing: Packing) -> Float[Array, "rows columns"]:
    weights = ENCODINGS[packing.encoding].dequantize(encoded_rows(data, packing))
    return weights.reshape(packing.rows, packing.columns)
