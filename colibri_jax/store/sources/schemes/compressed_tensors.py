"""The configs of compressed-tensors, whose `format` picks the scheme."""

from colibri_jax.errors import ModelError
from colibri_jax.models.header import Fields
from colibri_jax.store.sources.schemes import packed_mxfp4
from colibri_jax.store.sources.schemes.fp8_tiles import read_tile
from colibri_jax.store.sources.schemes.int4 import PackedInt4
from colibri_jax.store.sources.schemes.modules import Modules
from colibri_jax.store.sources.schemes.scaled_floats import USUAL_TILE, Kind, ScaledFloats
from colibri_jax.store.sources.schemes.scheme import CURE, Scheme, require_variant

INT4, FP8, NVFP4, MIXED = "pack-quantized", "float-quantized", "nvfp4-pack-quantized", "mixed-precision"


def compressed_tensors(fields: Fields) -> Scheme:
    require_variant(fields, "format", INT4, packed_mxfp4.FORMAT, FP8, NVFP4, MIXED)
    require_variant(fields, "transform_config", None, {})
    require_variant(fields.section("sparsity_config"), "format", "dense", None)
    if fields.get("format") == INT4:
        return PackedInt4(fields)
    if fields.get("format") == packed_mxfp4.FORMAT:
        return packed_mxfp4.PackedMxfp4(fields)
    section = fields.section("config_groups")
    groups = [section.section(name).with_defaults(format=fields.get("format")) for name in section.values]
    targets = [(Modules(group, "targets"), _kind(group)) for group in groups]
    all_weights = [group.section("weights") for group in groups]
    tiles = {read_tile(weights, "block_structure") for weights in all_weights if weights.get("strategy") == "block"}
    if len(tiles) > 1:
        raise ModelError(f"{section.where} has {len(tiles)} sizes of block, and only one is supported. {CURE}")
    named = [(modules, kind) for modules, kind in targets if "Linear" not in modules]
    others = [(None, kind) for modules, kind in targets if "Linear" in modules]
    return ScaledFloats((*named, *others), Modules(fields, "ignore"), min(tiles, default=USUAL_TILE))


def _kind(group: Fields) -> Kind:
    require_variant(group, "format", FP8, NVFP4)
    weights, is_fp8 = group.section("weights"), group.get("format") == FP8
    require_variant(weights, "type", "float")
    require_variant(weights, "num_bits", 8 if is_fp8 else 4)
    require_variant(weights, "symmetric", True, None)
    require_variant(weights, "strategy", *(("tensor", "channel", "block") if is_fp8 else ("tensor_group",)))
    require_variant(weights, "actorder", None, False, "weight", "static")
    return "fp8" if is_fp8 else "nvfp4"
