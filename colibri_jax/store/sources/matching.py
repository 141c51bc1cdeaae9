"""Find a family's weights among a source's tensors, and read them."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from colibri_jax.errors import ModelError
from colibri_jax.formats.registry import ENCODINGS
from colibri_jax.models.stacks.registry import is_tower
from colibri_jax.models.weights import DERIVED_TENSORS, Origin, Weight
from colibri_jax.store.extents import Bytes
from colibri_jax.store.sources.source import FLOATS, Source, Tensor, read_floats, read_rows

SLICE_VALUES = 1 << 20

# Beside a text model: towers for images and sound, and heads that predict further tokens.
_OTHER_MODELS = re.compile(
    r"(model\.)?(visual|vision_(tower|model)|audio_tower|embed_(vision|audio)|multi_modal_projector|mm_projector|mtp)\."
)
GGUF_TOWERS = ("v.", "a.", "mm.")  # Start the names of the same, which Ollama keeps in the text model's file.
_POSITION_IDS = "embeddings.position_ids"  # 0, 1, 2 and so on, which older transformers saved with an encoder.
_LAYER = re.compile(r"(?:layers|blk)\.(\d{1,6})\.")
_CHANGES: dict[str | None, Callable[[NDArray[np.float32]], NDArray[np.float32]]] = {
    None: lambda values: values,
    "plus_one": lambda values: values + 1,
    "minus_exp": lambda values: -np.exp(values),
    "even": lambda values: values[:, ::2],
    "odd": lambda values: values[:, 1::2],
}


class Found(NamedTuple):
    """A weight, matched with a source's tensor.

    `stored` is that tensor. `tensor` describes the rows that this gives, and differs only if they are transposed.
    """

    tensor: Tensor
    stored: Tensor
    origin: Origin
    held: tuple[int, NDArray[np.float32]] | None = None  # A first row, and the rows from it on that are in memory.

    @property
    def first_row(self) -> int:
        return self.origin.first_row

    @property
    def is_in_one_piece(self) -> bool:
        """Whether the weight's rows lie in the tensor as they are, one after another from `first_row`."""
        return not (self.origin.runs or self.origin.transposed or self.stored.assembly)

    def rows(self, first: int, count: int) -> Bytes:
        """Some of the weight's rows, in the tensor's encoding."""
        if self.origin.transposed:
            return self.floats(first, count).astype(FLOATS[self.tensor.encoding]).view(np.uint8)
        return self._gather(partial(read_rows, self.stored), first, count)

    def holding(self, first: int, count: int) -> "Found":
        """For reading these rows a slice at a time. If they are transposed, each slice would read the whole matrix."""
        return self._replace(held=(first, self.floats(first, count))) if self.origin.transposed else self

    def floats(self, first: int, count: int) -> NDArray[np.float32]:
        if self.held:
            first_held, rows = self.held
            return rows[first - first_held :][:count]
        return self._gather(
            self._transposed if self.origin.transposed else partial(read_floats, self.stored), first, count
        )

    def array(self, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """All of a trunk weight. A vector is all of its tensor."""
        values = self.floats(0, shape[0] if len(shape) > 1 else self.stored.rows)
        change = self.origin.change if callable(self.origin.change) else _CHANGES[self.origin.change]
        return np.ascontiguousarray(change(values), np.float32).reshape(shape)

    def _gather(self, read: Callable[[int, int], NDArray[Any]], first: int, count: int) -> NDArray[Any]:
        if not self.origin.runs:
            return read(self.first_row + first, count)
        run_length, run_stride = self.origin.runs  # The weight's rows alternate with another's in the tensor.
        run, row_in_run = np.divmod(np.arange(first, first + count), run_length)
        places = self.first_row + run * run_stride + row_in_run
        return read(int(places[0]), int(places[-1] - places[0]) + 1)[places - places[0]]

    def _transposed(self, first: int, count: int) -> NDArray[np.float32]:
        """Columns of the stored tensor. Each call reads the rows that they cross, a slice at a time."""
        assert self.origin.transposed
        (height, period), columns = self.origin.transposed, self.stored.shape[-1]
        rows, step = np.empty((count, height), np.float32), max(SLICE_VALUES // columns, 1)
        for matrix in range(first // columns, -(-(first + count) // columns)):  # The tensor may stack several.
            base = matrix * columns  # The weight's row that this matrix's first column becomes.
            start, stop = max(first - base, 0), min(first + count - base, columns)
            target = rows[base + start - first : base + stop - first]
            for row in range(0, height, step):
                values = read_floats(self.stored, matrix * period + row, min(step, height - row))
                target[:, row : row + step] = values[:, start:stop].T
        return rows


def find(weight: Weight, source: Source) -> Found:
    origins = weight.origins[source.kind]
    present = []
    for origin in origins:
        candidate = _look_up(origin.tensor, source)
        if candidate and origin.encoding in (None, candidate.encoding):
            present.append((origin, candidate))
    if not present:
        raise ModelError(
            f"{source.name} lacks the tensor {origins[0].tensor}, which a {source.family.model_type} model of its "
            "config needs. Check that the download is complete."
        )
    origin, tensor = present[0] if len(present) == 1 else max(present, key=_preference)
    if (tensor.shape or (1,)) != (origin.shape or (1,)):  # A scalar is read as a vector of one.
        raise ModelError(
            f"The tensor {tensor.name} in {tensor.path} has the shape {tensor.shape}; the model's config calls for "
            f"{origin.shape}. Check that config and weights belong together."
        )
    if tensor.encoding not in ENCODINGS:
        raise ModelError(
            f"The tensor {tensor.name} in {tensor.path} is {tensor.encoding:.60}, which is not supported. "
            f"Use a file of this model made of these: {', '.join(ENCODINGS)}."
        )
    if origin.is_kernel:
        tensor = replace(tensor, shape=(tensor.shape[0], math.prod(tensor.shape[1:])))
    if not origin.transposed:
        return Found(tensor, tensor, origin)
    # A quantized tensor's groups lie along its rows, so its columns can only be had as floats.
    encoding = tensor.encoding if tensor.encoding in FLOATS else "bf16"
    return Found(Tensor(tensor.name, encoding, weight.shape, tensor.path, tensor.offset), tensor, origin)


def _preference(pair: tuple[Origin, Tensor]) -> tuple[bool, bool]:
    """An origin that names the tensor's encoding wins, then one that has its shape, then the first."""
    origin, tensor = pair
    return bool(origin.encoding), origin.shape == tensor.shape


def _look_up(name: str, source: Source) -> Tensor | None:
    """A multimodal checkpoint has its text model one level down, inside `model` or around it."""
    get = source.tensors.get
    return get(name) or get(name.replace("model.", "model.language_model.", 1)) or get(f"language_model.{name}")


def refuse_unused(source: Source, used: set[str]) -> None:
    """A tensor that no layer reads belongs to a variant of the family, which would give wrong text without it."""
    spare = (*DERIVED_TENSORS, _POSITION_IDS, *(["lm_head.weight"] if source.config.tied_embedding else []))

    def is_spare(name: str) -> bool:
        is_of_other_model = name.startswith(GGUF_TOWERS) or _OTHER_MODELS.match(name)
        if name.endswith(spare) or (is_of_other_model and not is_tower(source.family)):
            return True
        if source.family.spare_tensors and re.fullmatch(source.family.spare_tensors, name):
            return True
        layer = _LAYER.search(name)  # Some models have further layers after the last, which predict draft tokens.
        return layer is not None and 0 <= int(layer[1]) - source.config.layers < source.config.spare_layers

    if unused := [each.name for each in source.tensors.values() if each.name not in used and not is_spare(each.name)]:
        more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise ModelError(
            f"{source.name} has the tensor {unused[0]:.120}{more}, which a {source.family.model_type} model of its "
            "config does not use. This variant of the architecture is not supported."
        )
