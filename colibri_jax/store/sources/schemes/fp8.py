"""Block FP8: `weight` in float8_e4m3fn, and `weight_scale_inv`, by which each tile of it is multiplied.

DeepSeek V4 calls the scales `scale` and makes them powers of two. Its routed experts may be MXFP4 in place of FP8.
"""

from collections.abc import Iterator, Mapping

from colibri_jax.models.header import Fields, require
from colibri_jax.models.weights import Weight
from colibri_jax.store.sources.schemes.fp8_tiles import fp8_encoding, in_tiles, read_tile
from colibri_jax.store.sources.schemes.modules import Modules
from colibri_jax.store.sources.schemes.mxfp4 import from_pairs
from colibri_jax.store.sources.schemes.scheme import partner
from colibri_jax.store.sources.source import Tensor

# Published in bfloat16, though the config does not exempt them.
UNLISTED_FLOATS = "indexer.weights_proj", ".compressor.wkv", ".compressor.wgate", ".attn.indexer.wk"
TABLES = ".engram.embed.weight"  # Ends the names of those whose tiles are one row high.
# MiMo-V2 was saved from 4 or 8 GPUs. In these tensors, the rows of each start a new row of tiles.
SHARDED, SHARD_COUNTS = (".k_proj.weight", ".qkv_proj.weight"), (1, 4, 8)


class BlockFp8:
    def __init__(self, fields: Fields) -> None:
        require(fields, "fmt", ("e4m3",))
        self._tile = read_tile(fields, "weight_block_size")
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
        return fp8_encoding(weight.shape[-1], self._tile[1], self._has_powers)

    def _tiled(self, values: Tensor, scales: Tensor) -> Tensor:
        tile = (1, self._tile[1]) if values.name.endswith(TABLES) else self._tile
        return in_tiles(values, scales, tile, SHARD_COUNTS if values.name.endswith(SHARDED) else (1,))
