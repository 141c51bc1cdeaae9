"""The scale tensors that a GGUF keeps beside F8_E4M3 and NVFP4 weights.

Each goes into the groups of its weights, so that no family and no kernel has to know of it.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from colibri_jax.errors import ModelError
from colibri_jax.formats.registry import ENCODINGS
from colibri_jax.models.weights import Weight
from colibri_jax.store.extents import Bytes
from colibri_jax.store.sources.source import FLOATS, Tensor, read_floats, read_rows

# What scaled weights become: the first of these whose groups divide a row. All but f32 are the same bytes behind a
# float32.
SCALED_ENCODINGS = {"f8_e4m3": ("fp8", "f32"), "nvfp4": ("nvfp4_256", "nvfp4_64")}
# These serve only to round activations, keys and values to FP8 or FP4, which no back end does.
ROUNDING_SCALES = (".input_scale", ".attn_k.k_scale", ".attn_v.v_scale")


def with_scales_applied(tensors: Mapping[str, Tensor], weights: Iterable[Weight]) -> dict[str, Tensor]:
    """A scale that is one of the family's `weights` is the family's to apply, as that of Gemma 4's experts is."""
    kept = {name: tensor for name, tensor in tensors.items() if not name.endswith(ROUNDING_SCALES)}
    scaled = {
        scale_name: name
        for name, tensor in kept.items()
        if tensor.encoding in SCALED_ENCODINGS and (scale_name := f"{name.removesuffix('.weight')}.scale") in kept
    }
    if scaled:
        applied_by_family = {origin.tensor for weight in weights for origin in weight.origins["gguf"]}
        for scale_name, name in scaled.items():
            if scale_name not in applied_by_family:
                kept[name] = _scaled(tensors[name], tensors[scale_name])
                del kept[scale_name]
    return kept


def _scaled(values: Tensor, scales: Tensor) -> Tensor:
    if scales.encoding not in FLOATS or len(values.shape) < 2 or scales.shape not in ((1,), values.shape[:1]):
        raise ModelError(
            f"The tensor {scales.name} in {scales.path} is {scales.encoding} of the shape {scales.shape}, which is not "
            f"supported. For weights of the shape {values.shape}, it must be one float, or one for each expert or row."
        )
    choices = SCALED_ENCODINGS[values.encoding]
    encoding = next(name for name in choices if values.shape[-1] % ENCODINGS[name].group_weights == 0)
    return replace(values, encoding=encoding, assembly=_Scaled((values, scales), encoding))


@dataclass(frozen=True)
class _Scaled:
    pieces: tuple[Tensor, Tensor]
    encoding: str

    def rows(self, first: int, count: int) -> Bytes:
        if self.encoding == "f32":
            return self.floats(first, count).view(np.uint8)
        values = self.pieces[0]
        group_count = values.shape[-1] // ENCODINGS[self.encoding].group_weights
        groups = read_rows(values, first, count).reshape(count, group_count, -1)
        scales = self._scales(first, count).repeat(group_count).view(np.uint8).reshape(count, group_count, 4)
        return np.concatenate([scales, groups], axis=-1).reshape(count, -1)

    def floats(self, first: int, count: int) -> NDArray[np.float32]:
        return read_floats(self.pieces[0], first, count) * self._scales(first, count)[:, None]

    def _scales(self, first: int, count: int) -> NDArray[np.float32]:
        """One for each of these rows."""
        values, scales = self.pieces
        rows_per_scale = values.rows // scales.shape[0]
        return read_floats(scales, 0, 1).take(np.arange(first, first + count) // rows_per_scale)
