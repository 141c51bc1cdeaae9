"""NVFP4: two values in a byte, an FP8 scale for each 16 weights, and a float32 factor for each matrix."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from colibri_jax.errors import ModelError
from colibri_jax.formats.registry import ENCODINGS
from colibri_jax.store.extents import Bytes
from colibri_jax.store.sources.schemes import fp8_tiles, mxfp4
from colibri_jax.store.sources.schemes.scheme import covers_rows, expect, nibbles
from colibri_jax.store.sources.source import FLOATS, Tensor, read_floats, read_rows

SCALE_WEIGHTS = 16
BLOCK_SCALES = 4  # GGUF puts this many before their values.


def nvfp4_encoding(columns: int) -> str:
    return next((name for name in ("nvfp4_256", "nvfp4_64") if columns % ENCODINGS[name].group_weights == 0), "f32")


def from_nvfp4(name: str, pairs: Tensor, scales: Tensor, multiplier: Tensor | None, divisor: Tensor | None) -> Tensor:
    """The factor is `multiplier` over `divisor`. A publisher gives one of them, or both."""
    expect(scales, ("F8_E4M3",))
    shape = (*scales.shape[:-1], SCALE_WEIGHTS * scales.shape[-1])
    expect(pairs, ("U8",), (*shape[:-1], shape[-1] // 2))
    for factor in filter(None, (multiplier, divisor)):
        if factor.encoding not in FLOATS or not covers_rows(factor, pairs):
            expect(factor, FLOATS, shape[:-2] or (1,))
    blocks = _Blocks(pairs, scales, multiplier, divisor, nvfp4_encoding(shape[-1]))
    return Tensor(name, blocks.encoding, shape, pairs.path, 0, blocks)


@dataclass(frozen=True)
class _Blocks:
    pairs: Tensor
    scales: Tensor
    multiplier: Tensor | None
    divisor: Tensor | None
    encoding: str

    @property
    def pieces(self) -> tuple[Tensor, ...]:
        return tuple(filter(None, (self.pairs, self.scales, self.multiplier, self.divisor)))

    def rows(self, first: int, count: int) -> Bytes:
        """Each group is the factor, and then GGUF's blocks, in which a byte holds the values i and i + 8."""
        if self.encoding == "f32":
            return self.floats(first, count).view(np.uint8)
        factors, scales, values = self._read(first, count)
        scales = scales.reshape(count, -1, BLOCK_SCALES)
        pairs = (values[..., :8] | values[..., 8:] << 4).reshape(*scales.shape[:2], -1)
        group_count = values[0].size // ENCODINGS[self.encoding].group_weights
        groups = np.concatenate([scales, pairs], axis=-1, dtype=np.uint8).reshape(count, group_count, -1)
        heads = factors.repeat(group_count).view(np.uint8).reshape(count, group_count, -1)
        return np.concatenate([heads, groups], axis=-1).reshape(count, -1)

    def floats(self, first: int, count: int) -> NDArray[np.float32]:
        factors, scales, values = self._read(first, count)
        return (mxfp4.VALUES[values] * (factors[:, None] * fp8_tiles.VALUES[scales])[..., None]).reshape(count, -1)

    def _read(self, first: int, count: int) -> tuple[NDArray[np.float32], Bytes, Bytes]:
        with np.errstate(all="ignore"):
            factors = self._by_row(self.multiplier, first, count) / self._by_row(self.divisor, first, count)
        scales = read_rows(self.scales, first, count)
        # The encoding would take either for another number.
        if not (np.isfinite(factors).all() and (fp8_tiles.VALUES[scales] >= 0).all()):
            raise ModelError(
                f"The NVFP4 tensor {self.pairs.name:.120} in {self.pairs.path} has a scale that is negative or no "
                "finite number. Download it again."
            )
        return factors, scales, nibbles(read_rows(self.pairs, first, count), SCALE_WEIGHTS)

    def _by_row(self, factors: Tensor | None, first: int, count: int) -> NDArray[np.float32]:
        if factors is None:
            return np.ones(count, np.float32)
        factor_count = math.prod(factors.shape)
        all_factors = read_floats(replace(factors, shape=(factor_count,)), 0, 1)
        return all_factors.take(np.arange(first, first + count) // (self.pairs.rows // factor_count))
