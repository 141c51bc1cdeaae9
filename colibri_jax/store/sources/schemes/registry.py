"""Every scheme, by its `quant_method`."""

from collections.abc import Callable

from colibri_jax.errors import ModelError
from colibri_jax.models.header import Fields
from colibri_jax.store.sources.schemes.fp8 import BlockFp8
from colibri_jax.store.sources.schemes.mxfp4 import Mxfp4
from colibri_jax.store.sources.schemes.packed_mxfp4 import compressed_tensors
from colibri_jax.store.sources.schemes.scheme import CURE, Scheme

SCHEMES: dict[str, Callable[[Fields], Scheme]] = {
    "fp8": BlockFp8,
    "mxfp4": Mxfp4,
    "compressed-tensors": compressed_tensors,
}


def find_scheme(config: Fields) -> Scheme | None:
    """None for a model that is not quantized. A multimodal one may tell in the config of its text model."""
    for owner in (config, config.section("text_config")):
        if owner.get("quantization_config") is not None:
            fields = owner.section("quantization_config")
            if (method := str(fields.get("quant_method", "an unnamed method"))) not in SCHEMES:
                raise ModelError(
                    f"{config.where} has a quantization_config ({method:.60}), which is not supported; "
                    f"{', '.join(SCHEMES)} are. {CURE}"
                )
            return SCHEMES[method](fields.with_defaults(expert_dtype=owner.get("expert_dtype")))
    return None
