"""compressed-tensors' MXFP4: `weight_packed`, with two values in a byte, and `weight_scale`, with powers of two."""

from collections.abc import Iterator, Mapping

from colibri_jax.models.header import Fields, require
from colibri_jax.models.weights import Weight
from colibri_jax.store.sources.schemes.modules import Modules
from colibri_jax.store.sources.schemes.mxfp4 import from_pairs
from colibri_jax.store.sources.schemes.scheme import partner
from colibri_jax.store.sources.source import Tensor

FORMAT = "mxfp4-pack-quantized"
GROUP_WEIGHTS = 32


class PackedMxfp4:
    def __init__(self, fields: Fields) -> None:
        groups = fields.section("config_groups")
        for name in groups.values:
            require(groups.section(name), "format", (FORMAT,))
        self._exempt = Modules(fields, "ignore")

    def join(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[Tensor, tuple[str, ...]]]:
        for packed in tensors.values():
            if (name := packed.name.removesuffix("_packed")) != packed.name:
                scales = partner(tensors, packed, f"{name}_scale")
                yield from_pairs(name, packed, scales), (packed.name, scales.name)

    def assume(self, weight: Weight, module: str) -> str | None:
        """Kimi K3 packs only its routed experts, though its config would allow some other matrices."""
        is_packed = weight.role == "expert" and weight.shape[-1] % GROUP_WEIGHTS == 0 and module not in self._exempt
        return "mxfp4" if is_packed else None
