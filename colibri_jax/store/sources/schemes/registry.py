"""Every scheme, by its `quant_method`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from colibri_jax.errors import ModelError
from colibri_jax.models.header import Fields, require
from colibri_jax.store.sources.schemes.compressed_tensors import compressed_tensors
from colibri_jax.store.sources.schemes.fp8 import BlockFp8
from colibri_jax.store.sources.schemes.modules import Modules
from colibri_jax.store.sources.schemes.mxfp4 import Mxfp4
from colibri_jax.store.sources.schemes.quant_config import from_quant_config, modelopt
from colibri_jax.store.sources.schemes.scaled_floats import Kind, ScaledFloats
from colibri_jax.store.sources.schemes.scheme import CURE, Scheme
from colibri_jax.text.sources.small_files import read_json

QUANT_CONFIG = "hf_quant_config.json"
MODELOPT = ("modelopt", "modelopt_mixed")


def _uniform(kind: Kind, fields: Fields) -> Scheme:
    require(fields, "fmt", ("e4m3",))
    return ScaledFloats(((None, kind),), Modules(fields, "modules_to_not_convert", "ignored_layers"))


def _fp8(fields: Fields) -> Scheme:
    return _uniform("fp8", fields) if fields.get("weight_block_size") is None else BlockFp8(fields)


SCHEMES: dict[str, Callable[[Fields], Scheme]] = {
    "fp8": _fp8,
    "fbgemm_fp8": partial(_uniform, "fp8"),
    "mxfp8": partial(_uniform, "mxfp8"),
    "mxfp4": Mxfp4,
    "compressed-tensors": compressed_tensors,
    **dict.fromkeys(MODELOPT, modelopt),
}


def find_scheme(config: Fields, folder: Path) -> Scheme | None:
    """None for a model that is not quantized. A multimodal one may tell in the config of its text model."""
    owners = (
        owner for owner in (config, config.section("text_config")) if owner.get("quantization_config") is not None
    )
    owner = next(owners, None)
    fields = (owner or config).section("quantization_config")
    if fields.get("quant_method") in (None, *MODELOPT) and (path := folder / QUANT_CONFIG).exists():
        return from_quant_config(Fields(read_json(path), str(path)))
    if owner is None:
        return None
    if (method := str(fields.get("quant_method", "an unnamed method"))) not in SCHEMES:
        raise ModelError(
            f"{config.where} has a quantization_config ({method:.60}), which is not supported; "
            f"{', '.join(SCHEMES)} are. {CURE}"
        )
    return SCHEMES[method](fields.with_defaults(expert_dtype=owner.get("expert_dtype")))
