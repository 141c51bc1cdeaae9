"""Find a family's weights among a source's tensors, and read them."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibri_jax.errors import ModelError
from colibri_jax.formats.registry import ENCODINGS
from colibri_jax.models.layers import DERIVED_TENSORS
from colibri_jax.models.weights import Weight
from colibri_jax.store.extents import Bytes
from colibri_jax.store.source import Source, Tensor, read_floats, read_rows


class Found(NamedTuple):
    tensor: Tensor
    first_row: int

    @property
    def is_in_one_piece(self) -> bool:
        """Whether the weight's rows lie in the tensor as they are, one after another from `first_row`."""
        return True

    def rows(self, first: int, count: int) -> Bytes:
        """Some of the weight's rows, in the tensor's encoding."""
        return read_rows(self.tensor, self.first_row + first, count)

    def floats(self, first: int, count: int) -> NDArray[np.float32]:
        return read_floats(self.tensor, self.first_row + first, count)

    def array(self, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """All of a trunk weight."""
        return self.floats(0, math.prod(shape[:-1])).reshape(shape)


def find(weight: Weight, source: Source) -> Found:
    origins = weight.origins[source.kind]
    origin = next((origin for origin in origins if origin.tensor in source.tensors), None)
    if origin is None:
        raise ModelError(
            f"{source.name} lacks the tensor {origins[0].tensor}, which a {source.family.model_type} model of its "
            "config needs. Check that the download is complete."
        )
    tensor = source.tensors[origin.tensor]
    if tensor.shape != origin.shape:
        raise ModelError(
            f"The tensor {tensor.name} in {tensor.path} has the shape {tensor.shape}; the model's config calls for "
            f"{origin.shape}. Check that config and weights belong together."
        )
    if tensor.encoding not in ENCODINGS:
        raise ModelError(
            f"The tensor {tensor.name} in {tensor.path} is {tensor.encoding:.60}, which is not supported. "
            f"Use a file of this model made of these: {', '.join(ENCODINGS)}."
        )
    return Found(tensor, origin.first_row)


def refuse_unused(source: Source, used: set[str]) -> None:
    """A tensor that no layer reads belongs to a variant of the family, which would give wrong text without it."""
    spare = (*DERIVED_TENSORS, "lm_head.weight") if source.config.tied_embedding else DERIVED_TENSORS
    if unused := [name for name in source.tensors if name not in used and not name.endswith(spare)]:
        more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise ModelError(
            f"{source.name} has the tensor {unused[0]:.120}{more}, which a {source.family.model_type} model of its "
            "config does not use. This variant of the architecture is not supported."
        )
