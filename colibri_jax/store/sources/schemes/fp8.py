"""Block FP8: `weight` in float8_e4m3fn, and `weight_scale_inv`, by which each tile of it is multiplied.

DeepSeek V4 calls the scales `scale` and makes them powers of two. Its routed experts may be MXFP4 in place of FP8.
"""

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
from colibri_jax.store.sources.schemes.mxfp4 import from_pairs
from colibri_jax.store.sources.schemes.scheme import CURE, expect, partner
from colibri_jax.store.sources.source import FLOATS, Tensor, read_floats, read_rows

GROUP_WEIGHTS = 128
# Published in bfloat16, though the config does not exempt them.
UNLISTED_FLOATS = "indexer.weights_proj", ".compressor.wkv", ".compressor.wgate", ".attn.indexer.wk"
TABLES = ".engram.embed.weight"  # Ends the names of those whose tiles are one row high.
# MiMo-V2 was saved from 4 or 8 GPUs. In these tensors, the rows of each start a new row of tiles.
SHARDED, SHARD_COUNTS = (".k_proj.weight", ".qkv_proj.weight"), (1, 4, 8)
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
        require(fields, "expert_dtype", ("fp4", "fp8"))
        self._exempt = Modules(fields, "modules_to_not_convert", "ignored_layers")
        require(fields, "mxfp4_block_size", (32,))
        self._has_fp4_experts = fields.get("expert_dtype") == "fp4" or fields.get("store_dtype") == "mxfp4"
        self._has_powers = fields.get("scale_fmt") == "ue8m0"

    def join(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[Tensor, tuple[str, ...]]]:
        for name, values in tensors.items():
            short_name = f"{name.removesuffix('weight')}scale"
            if values.encoding == "F8_E4M3":
                scales = tensors.get(short_name) or partner(tensors, values, f"{name}_scale_inv")
                yield self._tiled(values, scales), (name, scales.name)
            elif values.encoding == "I8":
                yield from_pairs(name, values, partner(tensors, values, short_name)), (name, short_name)
            elif values.encoding == "U8" and self._has_fp4_experts and name.endswith(".weight"):
                scales = partner(tensors, values, f"{name}_scale")
                yield from_pairs(name, values, scales), (name, scales.name)

    def assume(self, weight: Weight, module: str) -> str | None:
        is_exempt = module in self._exempt or module.endswith(UNLISTED_FLOATS)
        if is_exempt or not (weight.role in ("dense", "expert") or f"{module}.weight".endswith(TABLES)):
            return None
        if weight.role == "expert" and self._has_fp4_experts:
            return "mxfp4" if weight.shape[-1] % 32 == 0 else None
        return self._encoding(weight.shape[-1], self._has_powers)

    def _tiled(self, values: Tensor, scales: Tensor) -> Tensor:
        expect(values, ("F8_E4M3",))
        *stack, rows, columns = values.shape
        height, width = 1 if values.name.endswith(TABLES) else self._tile[0], self._tile[1]
        counts = SHARD_COUNTS if values.name.endswith(SHARDED) else (1,)
        grids = {n: (*stack, n * -(-rows // n // height), -(-columns // width)) for n in counts if rows % n == 0}
        shards = next((n for n, grid in grids.items() if grid == scales.shape), 1)
        expect(scales, (*FLOATS, "F8_E8M0"), grids[shards])
        encoding = self._encoding(columns, scales.encoding == "F8_E8M0")
        tiles = _Tiles((values, scales), height, width, encoding, shards)
        return Tensor(values.name, tiles.encoding, values.shape, values.path, 0, tiles)

    def _encoding(self, columns: int, has_powers: bool) -> str:
        """Each is exact: an FP8 value times a power of two fits bfloat16."""
        if columns % GROUP_WEIGHTS or self._tile[1] % GROUP_WEIGHTS:
            return "bf16" if has_powers else "f32"
        return "fp8"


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
