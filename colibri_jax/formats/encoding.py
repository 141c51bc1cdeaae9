"""What every weight encoding declares, and the helpers its dequantizer is written with."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, UInt8
from numpy.typing import NDArray

FIRST_OWN_TYPE = 1000  # Type numbers from here on are not GGUF's.

Groups = UInt8[Array, "*groups group_bytes"]
Weights = Float[Array, "*groups group_weights"]


@dataclass(frozen=True)
class Codebook:
    """What an encoding's 4-bit codes stand for."""

    levels: NDArray[np.int8]  # One for each code.
    points: NDArray[np.uint8]  # `[points, 4 or 8]` codes, for an encoding that stores indices of them; else empty.

    def values(self, codes: UInt8[Array, "*shape"]) -> Float[Array, "*shape"]:
        return jnp.asarray(self.levels, jnp.float32)[codes]


@dataclass(frozen=True)
class Encoding:
    """A row of weights is a run of groups, each `group_weights` long and laid out as in GGUF."""

    name: str
    ggml_type: int
    group_weights: int
    # A group's bytes as runs of (count, unit bytes). The panel layout interleaves rows unit by unit.
    fields: tuple[tuple[int, int], ...]
    dequantize: Callable[[Groups], Weights] = field(compare=False, repr=False)
    codebook: Callable[[], Codebook] | None = field(default=None, compare=False, repr=False)

    @property
    def in_gguf(self) -> bool:
        return self.ggml_type < FIRST_OWN_TYPE

    @property
    def group_bytes(self) -> int:
        return sum(count * unit for count, unit in self.fields)

    def row_bytes(self, columns: int) -> int:
        return columns // self.group_weights * self.group_bytes


def read_as(data: UInt8[Array, "*groups bytes"], dtype: DTypeLike) -> Float[Array, "*groups values"]:
    """The little-endian values of `dtype` in `data`, widened to float32."""
    size = jnp.dtype(dtype).itemsize
    if size > 1:
        data = data.reshape(*data.shape[:-1], -1, size)
    return jax.lax.bitcast_convert_type(data, dtype).astype(jnp.float32)


def bit_planes(data: UInt8[Array, "*groups bytes"], bits: int, run: int) -> UInt8[Array, "*groups values"]:
    """Unpack `bits`-wide values: each `run` of bytes yields all its lowest fields, then the next, and so on."""
    runs = data.reshape(*data.shape[:-1], -1, run)
    planes = [(runs >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)]
    return jnp.stack(planes, axis=-2).reshape(*data.shape[:-1], -1)
