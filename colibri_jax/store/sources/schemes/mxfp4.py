"""MXFP4: `X_blocks`, with sixteen bytes for each 32 weights, and `X_scales`, with a power of two for each."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from colibri_jax.models.header import Fields
from colibri_jax.models.weights import Weight
from colibri_jax.store.extents import Bytes
from colibri_jax.store.sources.schemes.modules import Modules
from colibri_jax.store.sources.schemes.scheme import expect, gguf_groups, nibbles, partner
from colibri_jax.store.sources.source import Tensor, read_rows

EXPONENT_BIAS = 127
VALUES = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)


class Mxfp4:
    def __init__(self, fields: Fields) -> None:
        self._exempt = Modules(fields, "modules_to_not_convert")

    def join(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[Tensor, tuple[str, ...]]]:
        for blocks in tensors.values():
            if (name := blocks.name.removesuffix("_blocks")) != blocks.name:
                scales = partner(tensors, blocks, f"{name}_scales")
                expect(scales, ("U8",))
                expect(blocks, ("U8",), (*scales.shape, 16))
                shape = (*scales.shape[:-1], 32 * scales.shape[-1])
                yield (
                    Tensor(name, "mxfp4", shape, blocks.path, 0, _Groups((blocks, scales))),
                    (blocks.name, scales.name),
                )

    def assume(self, weight: Weight, module: str) -> str | None:
        return (
            "mxfp4" if weight.role == "expert" and weight.shape[-1] % 32 == 0 and module not in self._exempt else None
        )


def from_pairs(name: str, pairs: Tensor, scales: Tensor) -> Tensor:
    """A matrix whose bytes, each with two neighbouring weights, lie in rows and not in blocks."""
    expect(scales, ("F8_E8M0", "U8"))
    leading, groups = scales.shape[:-1], scales.shape[-1]
    expect(pairs, ("I8", "U8"), (*leading, 16 * groups))
    return Tensor(name, "mxfp4", (*leading, 32 * groups), pairs.path, 0, _Groups((pairs, scales)))


class Mxfp4Groups(ABC):
    """A tensor's rows, from wherever its source keeps their exponents and codes."""

    def rows(self, first: int, count: int) -> Bytes:
        return gguf_groups(*self._read(first, count))

    def floats(self, first: int, count: int) -> NDArray[np.float32]:
        exponents, values = self._read(first, count)
        return np.ldexp(VALUES[values], exponents.astype(np.int32) - EXPONENT_BIAS).reshape(count, -1)

    @abstractmethod
    def _read(self, first: int, count: int) -> tuple[Bytes, Bytes]:
        """As `[rows, groups, 1]` and `[rows, groups, 32]`."""


@dataclass(frozen=True)
class _Groups(Mxfp4Groups):
    pieces: tuple[Tensor, Tensor]

    def _read(self, first: int, count: int) -> tuple[Bytes, Bytes]:
        values, scales = self.pieces
        pairs = read_rows(replace(values, shape=(scales.rows, 16 * scales.shape[-1])), first, count)
        return read_rows(scales, first, count)[..., None], nibbles(pairs)
