"""Matrices too large to hold, of which a token needs a few rows. On disk they are blocks that no tier ever sees.

Such a block is a *segment*. Its rows follow one another, through pages that each end in a checksum, so that a row is
verified by the read that fetches it. A segment in place has the GGUF's bytes, and no such checksums.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xxhash
from numpy.typing import NDArray

from colibri_jax.errors import ModelError
from colibri_jax.formats.packing import Packing
from colibri_jax.formats.registry import ENCODINGS
from colibri_jax.notation.sizes import GIB, KIB, MIB, format_size, round_up
from colibri_jax.store.blocks import ALIGNMENT, Block, Part

SEGMENT_BYTES = 16 * MIB
PAGE_BYTES = ALIGNMENT
PAGE_DATA_BYTES = PAGE_BYTES - 8
MAX_ROW_BYTES, MAX_TABLE_BYTES, MAX_TABLE_ROWS = 256 * KIB, 2048 * GIB, (1 << 31) - 1


@dataclass(frozen=True)
class Table:
    name: str
    encoding: str
    rows: int
    columns: int
    segment_rows: int  # The last segment may have fewer.
    in_place: bool = False

    def __post_init__(self) -> None:
        has_sound_rows = 0 < self.row_bytes <= MAX_ROW_BYTES and 0 < self.segment_rows <= self.rows <= MAX_TABLE_ROWS
        if not has_sound_rows or self.nbytes > MAX_TABLE_BYTES:
            raise ModelError(
                f"The table {self.name:.80} has {self.rows} rows of {self.row_bytes} bytes. The limits are "
                f"{MAX_TABLE_ROWS} rows of {format_size(MAX_ROW_BYTES)}, and {format_size(MAX_TABLE_BYTES)} in all."
            )

    @cached_property
    def row_bytes(self) -> int:
        return ENCODINGS[self.encoding].row_bytes(self.columns)

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    @property
    def first_rows(self) -> range:
        """Of its segments."""
        return range(0, self.rows, self.segment_rows)

    def segment(self, index: int, first_row: int) -> Block:
        packing = Packing(self.encoding, "rows", min(self.segment_rows, self.rows - first_row), self.columns)
        if self.in_place:  # It may start anywhere in a page.
            nbytes = round_up(ALIGNMENT - 1 + packing.nbytes, ALIGNMENT)
        else:
            nbytes = -(-packing.nbytes // PAGE_DATA_BYTES) * PAGE_BYTES
        return Block(index, "table", None, None, nbytes, (Part(self.name, first_row, 0, packing),), self.in_place)


def new_table(name: str, encoding: str, rows: int, columns: int) -> Table:
    data_bytes = SEGMENT_BYTES // PAGE_BYTES * PAGE_DATA_BYTES
    segment_rows = data_bytes // max(ENCODINGS[encoding].row_bytes(columns), 1)
    return Table(name, encoding, rows, columns, min(segment_rows, rows))


def seal(segment: NDArray[np.uint8], index: int) -> None:
    """Spread the rows at the start of a segment's buffer over its pages, and give each page its checksum."""
    pages = segment.reshape(-1, PAGE_BYTES)
    for number in reversed(range(len(pages))):
        data = segment[number * PAGE_DATA_BYTES : (number + 1) * PAGE_DATA_BYTES].tobytes()
        pages[number] = np.frombuffer(data + _checksum(data, index, number), np.uint8)


def unseal(pages: bytes, index: int, first_page: int) -> bytes | None:
    """The data in some pages of a segment, or None if one is damaged."""
    data = []
    for number, start in enumerate(range(0, len(pages), PAGE_BYTES), first_page):
        data.append(pages[start : start + PAGE_DATA_BYTES])
        if pages[start + PAGE_DATA_BYTES : start + PAGE_BYTES] != _checksum(data[-1], index, number):
            return None
    return b"".join(data)


def _checksum(data: bytes, index: int, page: int) -> bytes:
    """With its place as the seed, a sound page in the wrong place is damage too."""
    return xxhash.xxh3_64_intdigest(data, seed=index << 32 | page).to_bytes(8, "little")
