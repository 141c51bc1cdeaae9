"""FP8, MXFP8 and NVFP4, which one model may mix. The tensors' types and shapes tell which a matrix has."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from colibri_jax.models.weights import Weight
from colibri_jax.store.sources.schemes.fp8_tiles import POWERS, Tile, fp8_encoding, in_bands, in_tiles
from colibri_jax.store.sources.schemes.modules import Modules
from colibri_jax.store.sources.schemes.nvfp4 import from_nvfp4, nvfp4_encoding
from colibri_jax.store.sources.schemes.scheme import covers_rows, partner
from colibri_jax.store.sources.source import FLOATS, Tensor

Kind = Literal["fp8", "mxfp8", "nvfp4"]
USUAL_TILE, MXFP8_TILE = (128, 128), (1, 32)


@dataclass(frozen=True)
class ScaledFloats:
    """Only a plan without headers needs `targets` and `exempt`."""

    targets: tuple[tuple[Modules | None, Kind], ...]  # The first that has a module counts. None has them all.
    exempt: Modules | None = None
    tile: Tile = USUAL_TILE  # Of FP8 whose scales do not cover whole rows.

    def join(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[Tensor, tuple[str, ...]]]:
        for name, values in tensors.items():
            if name.endswith(("scale", "_scale_inv")) or values.encoding not in ("F8_E4M3", "U8"):
                continue
            joined = _nvfp4(tensors, values) if values.encoding == "U8" else self._fp8(tensors, values)
            assert joined.assembly
            yield joined, (*(piece.name for piece in joined.assembly.pieces), f"{name}.original_shape")

    def assume(self, weight: Weight, module: str) -> str | None:
        if weight.role not in ("dense", "expert") or (self.exempt and module in self.exempt):
            return None
        columns = weight.shape[-1]
        match next((kind for modules, kind in self.targets if modules is None or module in modules), None):
            case "fp8":
                return fp8_encoding(columns, self.tile[1], has_powers=False)
            case "mxfp8":
                return fp8_encoding(columns, MXFP8_TILE[1], has_powers=True)
            case "nvfp4":
                return nvfp4_encoding(columns)
            case _:
                return None

    def _fp8(self, tensors: Mapping[str, Tensor], values: Tensor) -> Tensor:
        scales = tensors.get(f"{values.name}_scale_inv") or partner(tensors, values, f"{values.name}_scale")
        if scales.encoding in POWERS:
            return in_tiles(values, scales, MXFP8_TILE)
        if scales.encoding in FLOATS and covers_rows(scales, values):
            return in_bands(values, scales)
        if len(values.shape) == 2 and scales.shape[1::2] == (1, 1):  # ModelOpt gives a tile's own axes a place.
            scales = replace(scales, shape=scales.shape[::2])
        return in_tiles(values, scales, self.tile)


def _nvfp4(tensors: Mapping[str, Tensor], pairs: Tensor) -> Tensor:
    name = pairs.name.removesuffix("_packed")

    def beside(suffix: str) -> Tensor:
        return partner(tensors, pairs, name + suffix)

    if name != pairs.name:  # compressed-tensors
        return from_nvfp4(name, pairs, beside("_scale"), None, beside("_global_scale"))
    if f"{name}.scale" in tensors:  # Inkling
        return from_nvfp4(name, pairs, beside(".scale"), beside(".scale2"), None)
    if f"{name}_amax" in tensors:  # Inkling 2
        return from_nvfp4(name, pairs, beside("_scale"), beside("_amax"), beside("_outer_scale_denominator"))
    return from_nvfp4(name, pairs, beside("_scale"), beside("_scale_2"), None)
