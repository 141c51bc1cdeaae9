"""What hf_quant_config.json says, as NVIDIA's ModelOpt or Inkling 2 has it. ModelOpt may repeat it in config.json."""

from collections import defaultdict

from colibri_jax.errors import ModelError
from colibri_jax.models.header import Fields
from colibri_jax.store.sources.schemes.modules import Modules
from colibri_jax.store.sources.schemes.scaled_floats import Kind, ScaledFloats
from colibri_jax.store.sources.schemes.scheme import CURE, Scheme, require_variant

MIXED = "MIXED_PRECISION"
ALGORITHMS: dict[str, Kind] = {
    "FP8": "fp8",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8",
    "FP8_PB_WO": "fp8",
    "fp8_pb_wo": "fp8",
    "MXFP8": "mxfp8",
    "NVFP4": "nvfp4",
    "W4A16_NVFP4": "nvfp4",
}
TRANSFORMS: dict[str, Kind] = {"mxfp8_nearest": "mxfp8", "nvfp4_nearest": "nvfp4"}


def from_quant_config(fields: Fields) -> Scheme:
    if fields.get("quantization") is not None:
        return modelopt(fields.section("quantization"))
    if groups := fields.section("model").items("parameter_groups", dict):
        return _inkling([Fields(group, f"{fields.where}, parameter_groups") for group in groups])
    raise ModelError(f"{fields.where} tells of a quantization that is neither ModelOpt's nor Inkling 2's. {CURE}")


def modelopt(fields: Fields) -> Scheme:
    require_variant(fields, "quant_algo", *ALGORITHMS, MIXED)
    if (algorithm := fields.get("quant_algo")) != MIXED:
        return ScaledFloats(((None, ALGORITHMS[algorithm]),), Modules(fields, "exclude_modules", "ignore"))
    layers, names = fields.section("quantized_layers"), defaultdict(list)
    for name in layers.values:
        require_variant(layer := layers.section(name), "quant_algo", *ALGORITHMS)
        names[ALGORITHMS[layer.get("quant_algo")]].append(name)
    return ScaledFloats(tuple((Modules(Fields({kind: names[kind]}, layers.where), kind), kind) for kind in names))


def _inkling(groups: list[Fields]) -> Scheme:
    targets = []
    for group in groups:
        require_variant(group, "weight_transform", "cast", *TRANSFORMS)
        kind = TRANSFORMS.get(group.get("weight_transform"))
        if kind == "nvfp4":
            require_variant(group, "weight_scale_format", "amax_denominator")
        if kind:
            targets.append((Modules(group, "tensors"), kind))
    return ScaledFloats(tuple(targets))
