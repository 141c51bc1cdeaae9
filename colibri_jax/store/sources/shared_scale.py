"""A table whose FP8 shards share one scale: `NAME.shard_0.weight` and so on, and `NAME.weight_scale`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from colibri_jax.store.extents import Bytes
from colibri_jax.store.sources.schemes.scheme import expect, partner
from colibri_jax.store.sources.source import FLOATS, Tensor, read_floats, read_rows

_SHARD = re.compile(r"(.+)\.shard_\d+\.weight")


def join_shared_scales(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """No encoding has FP8 rows of any length, so the shards are rounded to bfloat16, unless they are quantized."""
    joined = dict(tensors)
    for name, values in tensors.items():
        if values.encoding == "F8_E4M3" and (match := _SHARD.fullmatch(name)):
            scale = partner(tensors, values, f"{match[1]}.weight_scale")
            expect(values, ("F8_E4M3",))
            expect(scale, FLOATS, (1,))
            joined[name] = Tensor(name, "bf16", values.shape, values.path, 0, _Scaled((values, scale)))
            joined.pop(scale.name, None)
    return joined


@dataclass(frozen=True)
class _Scaled:
    pieces: tuple[Tensor, Tensor]

    def rows(self, first: int, count: int) -> Bytes:
        return self.floats(first, count).astype(ml_dtypes.bfloat16).view(np.uint8)

    def floats(self, first: int, count: int) -> NDArray[np.float32]:
        values, scale = self.pieces
        return read_rows(values, first, count).view(ml_dtypes.float8_e4m3fn).astype(np.float32) * read_floats(
            scale, 0, 1
        )
