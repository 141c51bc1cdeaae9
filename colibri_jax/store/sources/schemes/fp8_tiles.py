"""A matrix in float8_e4m3fn, with a scale for each tile of it. A tile may be a row, or the whole matrix."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from colibri_jax.errors import ModelError
from colibri_jax.models.header import MAX_COUNT, Fields
from colibri_jax.store.extents import Bytes
from colibri_jax.store.sources.schemes.scheme import CURE, expect
from colibri_jax.store.sources.source import FLOATS, Tensor, read_floats, read_rows

GROUP_WEIGHTS = 128
POWERS = ("F8_E8M0", "U8")  # Scales of either type are exponents of two.
VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)

Tile = tuple[int, int]  # Its height and its width.


def read_tile(fields: Fields, key: str) -> Tile:
    match tile := fields.get(key):
        case [int(height), int(width)] if 0 < height <= MAX_COUNT and 0 < width <= MAX_COUNT:
            return height, width
        case _:
            raise ModelError(f"{fields.where}: {key} is {tile!r:.60}; it must be like [128, 128]. {CURE}")


def fp8_encoding(columns: int, tile_width: int, has_powers: bool) -> str:
    """Each is exact: an FP8 value times a power of two fits bfloat16."""
    if columns % GROUP_WEIGHTS or tile_width % GROUP_WEIGHTS:
        return "bf16" if has_powers else "f32"
    return "fp8"


def in_tiles(values: Tensor, scales: Tensor, tile: Tile, shard_counts: Sequence[int] = (1,)) -> Tensor:
    """A matrix may have been cut into shards of rows first. The scales' shape tells into how many."""
    expect(values, ("F8_E4M3",))
    (*stack, rows, columns), (height, width) = values.shape, tile
    grids = {n: (*stack, n * -(-rows // n // height), -(-columns // width)) for n in shard_counts if rows % n == 0}
    shards = next((n for n, grid in grids.items() if grid == scales.shape), 1)
    expect(scales, (*FLOATS, *POWERS), grids[shards])
    if has_powers := scales.encoding in POWERS:
        scales = replace(scales, encoding="F8_E8M0")
    tiles = _Tiles((values, scales), height, width, fp8_encoding(columns, width, has_powers), shards)
    return Tensor(values.name, tiles.encoding, values.shape, values.path, 0, tiles)


def in_bands(values: Tensor, scales: Tensor) -> Tensor:
    """For scales that each cover the same number of whole rows."""
    expect(values, ("F8_E4M3",))
    band_count, columns = math.prod(scales.shape), values.shape[-1]
    matrix, column = replace(values, shape=(values.rows, columns)), replace(scales, shape=(band_count, 1))
    return replace(in_tiles(matrix, column, (values.rows // band_count, columns)), shape=values.shape)


@dataclass(frozen=True)
class _Tiles:
    pieces: tuple[Tensor, Tensor]
    height: int
    width: int
    encoding: str
    shards: int  # In each matrix.

    def rows(self, first: int, count: int) -> Bytes:
        if self.encoding in FLOATS:
            return self.floats(first, count).astype(FLOATS[self.encoding], copy=False).view(np.uint8)
        values = read_rows(self.pieces[0], first, count).reshape(count, -1, GROUP_WEIGHTS)
        scales = self._scales(first, count, GROUP_WEIGHTS)
        return np.concatenate([scales.view(np.uint8).reshape(count, -1, 4), values], axis=-1).reshape(count, -1)

    def floats(self, first: int, count: int) -> NDArray[np.float32]:
        values = VALUES[read_rows(self.pieces[0], first, count)]
        step = GROUP_WEIGHTS if self.encoding == "fp8" else 1
        values.reshape(count, -1, step)[...] *= self._scales(first, count, step)[..., None]
        return values

    def _scales(self, first: int, count: int, step: int) -> NDArray[np.float32]:
        """Those of every `step`-th weight of these rows. Each shard of each matrix starts a new row of tiles."""
        values, scales = self.pieces
        shard, row = np.divmod(np.arange(first, first + count), values.shape[-2] // self.shards)
        bands = shard * (scales.shape[-2] // self.shards) + row // self.height
        grid = read_floats(scales, int(bands[0]), int(bands[-1] - bands[0]) + 1)
        return grid.take(np.arange(0, values.shape[-1], step) // self.width, axis=1).take(bands - bands[0], axis=0)
