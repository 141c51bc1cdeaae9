"""What every scheme provides, and the checks and layouts that they share."""

from collections.abc import Collection, Iterator, Mapping
from typing import Protocol

import numpy as np

from colibri_jax.errors import ModelError
from colibri_jax.models.weights import Weight
from colibri_jax.store.extents import Bytes
from colibri_jax.store.sources.source import Tensor

CURE = "Use a GGUF of this model, or its unquantized weights with --quantize."


class Scheme(Protocol):
    """Made from a quantization_config, whose variants it refuses if it cannot read them."""

    def join(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[Tensor, tuple[str, ...]]]:
        """Each quantized matrix, with the names of the tensors that it replaces. Only headers are consulted."""

    def assume(self, weight: Weight, module: str) -> str | None:
        """The encoding that a matrix of this module will have, by the config alone. None if it is left as floats."""


def partner(tensors: Mapping[str, Tensor], tensor: Tensor, name: str) -> Tensor:
    if name not in tensors:
        raise ModelError(
            f"The quantized tensor {tensor.name:.120} in {tensor.path} lacks its scales, {name:.140}. "
            "Check that the download is complete."
        )
    return tensors[name]


def expect(tensor: Tensor, encodings: Collection[str], shape: tuple[int, ...] | None = None) -> None:
    """Without a shape, any stack of matrices will do."""
    fits = tensor.shape == shape if shape else len(tensor.shape) > 1 and all(tensor.shape)
    if tensor.encoding not in encodings or not fits:
        raise ModelError(
            f"The tensor {tensor.name:.120} in {tensor.path} is {tensor.encoding:.60} of the shape "
            f"{tensor.shape!s:.60}; its quantization_config calls for {' or '.join(encodings)} of "
            f"{f'the shape {shape!s:.60}' if shape else 'two axes or more'}. "
            "Check that config and weights belong together."
        )


def nibbles(pairs: Bytes) -> Bytes:
    """`[rows, bytes]` that hold neighbours, the first in the low half, as `[rows, groups, 32]` values."""
    return np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(pairs), -1, 32)


def gguf_groups(scales: Bytes, values: Bytes) -> Bytes:
    """Rows of groups: the bytes of a scale, then sixteen that each hold the values i and i + 16."""
    pairs = values[..., :16] | values[..., 16:] << 4
    return np.concatenate([scales, pairs], axis=-1, dtype=np.uint8).reshape(len(values), -1)
