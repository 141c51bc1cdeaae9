"""Block FP8: `weight` in float8_e4m3fn, and `weight_scale_inv`, by which each tile of it is multiplied."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from colibri_jax.errors import ModelError
from colibri_jax.models.header import MAX_COUNT, Fields, require
from colibri_jax.models.weights import Weight
from colibri_jax.store.extents import Bytes
from colibri_jax.store.sources.schemes.modules import Modules
from colibri_jax.store.sources.schemes.scheme import CURE, expect, partner
from colibri_jax.store.sources.source import FLOATS, Tensor, read_floats, read_rows

GROUP_WEIGHTS = 128
UNLISTED_FLOATS = "indexer.weights_proj"  # Published in bfloat16, though the config does not exempt it.
VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)


class BlockFp8:
    def __init__(self, fields: Fields) -> None:
        require(fields, "fmt", ("e4m3",))
        match tile := fields.get("weight_block_size"):
            case [int(height), int(width)] if 0 < height <= MAX_COUNT and 0 < width <= MAX_COUNT:
                self._tile = height, width
            case _:
                raise ModelError(
                    f"{fields.where}: weight_block_size is {tile!r:.60}; only FP8 in blocks, such as [128, 128], "
                    f"is supported. {CURE}"
                )
        self._exempt = Modules(fields, "modules_to_not_convert", "ignored_layers")

    def join(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[Tensor, tuple[str, ...]]]:
        for name, values in tensors.items():
            if values.encoding == "F8_E4M3":
                expect(values, ("F8_E4M3",))
                *stack, rows, columns = values.shape
                scales = partner(tensors, values, f"{name}_scale_inv")
                expect(scales, FLOATS, (*stack, -(-rows // self._tile[0]), -(-columns // self._tile[1])))
                tiles = _Tiles((values, scales), *self._tile, self._encoding(columns))
                yield Tensor(name, tiles.encoding, values.shape, values.path, 0, tiles), (name, scales.name)

    def assume(self, weight: Weight, module: str) -> str | None:
        is_exempt = module in self._exempt or module.endswith(UNLISTED_FLOATS)
        is_quantized = weight.role in ("dense", "expert") and not is_exempt
        return self._encoding(weight.shape[-1]) if is_quantized else None

    def _encoding(self, columns: int) -> str:
        return "f32" if columns % GROUP_WEIGHTS or self._tile[1] % GROUP_WEIGHTS else "fp8"


@dataclass(frozen=True)
class _Tiles:
    pieces: tuple[Tensor, Tensor]
    height: int
    width: int
    encoding: str

    def rows(self, first: int, count: int) -> Bytes:
        if self.encoding == "f32":
            return self.floats(first, count).view(np.uint8)
        values = read_rows(self.pieces[0], first, count).reshape(count, -1, GROUP_WEIGHTS)
        scales = self._scales(first, count, GROUP_WEIGHTS)
        return np.concatenate([scales.view(np.uint8).reshape(count, -1, 4), values], axis=-1).reshape(count, -1)

    def floats(self, first: int, count: int) -> NDArray[np.float32]:
        values = VALUES[read_rows(self.pieces[0], first, count)]
        step = GROUP_WEIGHTS if self.encoding == "fp8" else 1
        values.reshape(count, -1, step)[...] *= self._scales(first, count, step)[..., None]
        return values

    def _scales(self, first: int, count: int, step: int) -> NDArray[np.float32]:
        """Those of every `step`-th weight of these rows. Each matrix of a stack starts a new row of tiles."""
        values, scales = self.pieces
        matrix, row = np.divmod(np.arange(first, first + count), values.shape[-2])
        bands = matrix * scales.shape[-2] + row // self.height
        grid = read_floats(scales, int(bands[0]), int(bands[-1] - bands[0]) + 1)
        return grid.take(np.arange(0, values.shape[-1], step) // self.width, axis=1).take(bands - bands[0], axis=0)
