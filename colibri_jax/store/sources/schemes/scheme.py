"""What every scheme provides, and the checks and layouts that they share."""

from collections.abc import Collection, Iterator, Mapping
from typing import Protocol

import numpy as np

from colibri_jax.errors import ModelError
from colibri_jax.models.header import Fields
from colibri_jax.models.weights import Weight
from colibri_jax.store.extents import Bytes
from colibri_jax.store.sources.source import Tensor

CURE = "Use a GGUF of this model, or its unquantized weights with --quantize."
# End the names of those that serve only to round activations, keys and values, which the kernels do in their own way.
ACTIVATION_SCALES = (".input_scale", ".input_global_scale", ".input_amax", "activation_scale", ".k_scale", ".v_scale")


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


def require_variant(fields: Fields, key: str, *supported: object) -> None:
    """The key may be absent only if None is among the supported values."""
    if (value := fields.get(key)) not in supported:
        choices = " or ".join(repr(choice) for choice in supported if choice is not None)
        raise ModelError(f"{fields.where}: {key} = {value!r:.60} is not supported; only {choices} is. {CURE}")


def covers_rows(scales: Tensor, values: Tensor) -> bool:
    """Whether there is one scale in all, one for each matrix of a stack, or one for each row."""
    leading = values.shape[:-1]
    return any(
        scales.shape[:axes] == leading[:axes] and set(scales.shape[axes:]) <= {1} for axes in range(len(leading) + 1)
    )


def nibbles(pairs: Bytes, group_weights: int = 32) -> Bytes:
    """`[rows, bytes]` that hold neighbours, the first in the low half, as `[rows, groups, group_weights]` values."""
    return np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(pairs), -1, group_weights)


def gguf_groups(scales: Bytes, values: Bytes) -> Bytes:
    """Rows of groups: the bytes of a scale, then sixteen that each hold the values i and i + 16."""
    pairs = values[..., :16] | values[..., 16:] << 4
    return np.concatenate([scales, pairs], axis=-1, dtype=np.uint8).reshape(len(values), -1)
