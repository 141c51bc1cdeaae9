"""The abstract weight tree: names, shapes and origins, with no data. It drives import, planning and loading."""

from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Role = Literal["trunk", "dense", "expert", "embedding", "output", "table"]
Change = Literal["plus_one", "minus_exp", "even", "odd"] | Callable[[NDArray[np.float32]], NDArray[np.float32]]
SourceKind = Literal["safetensors", "gguf"]

SHARD_NUMBER = "{}"  # In the name of a table's tensor, it stands for 0, 1 and so on: shards, one below another.

# Tensors that sources carry and no layer reads: the config holds what they say.
DERIVED_TENSORS = ("rotary_emb.inv_freq", "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")


class Origin(NamedTuple):
    """Where a source keeps a weight: from `first_row` on in `tensor`, seen as `[all leading axes, last axis]`."""

    tensor: str
    shape: tuple[int, ...]
    first_row: int = 0
    runs: tuple[int, int] | None = None  # (n, period): the weight has n rows of every `period`.
    # (n, period): before rows are counted, the tensor is taken `period` rows at a time, and the first n are transposed.
    transposed: tuple[int, int] | None = None
    change: Change | None = None  # To the values of a trunk weight, as `[rows, last axis]`.
    encoding: str | None = None  # This holds only for a tensor of that encoding, and then comes first.
    is_kernel: bool = False  # A convolution's, which is seen as `[first axis, all other axes]`.


class LazyOrigins(Mapping[SourceKind, tuple[Origin, ...]]):
    """For weights that are very many. Only the finder for the kind of source that is asked about is called."""

    __slots__ = ("_arguments", "_finders")

    def __init__(self, finders: Mapping[SourceKind, Callable[..., tuple[Origin, ...]]], *arguments: object) -> None:
        self._finders, self._arguments = finders, arguments

    def __getitem__(self, kind: SourceKind) -> tuple[Origin, ...]:
        return self._finders[kind](*self._arguments)

    def __iter__(self) -> Iterator[SourceKind]:
        return iter(self._finders)

    def __len__(self) -> int:
        return len(self._finders)


class Weight(NamedTuple):
    """One array of a model. Every weight outside the trunk is a matrix of `[outputs, inputs]`.

    A table belongs to no layer. It stays on disk, and a token reads the rows that `Family.pick_rows` names.
    """

    name: str
    shape: tuple[int, ...]
    role: Role
    # For each kind of source, the places to look, in order.
    origins: Mapping[SourceKind, tuple[Origin, ...]]
    layer: int | None = None
    expert: int | None = None
    keeps_encoding: bool = False  # Whether an import that quantizes leaves it as it is.

    @property
    def path(self) -> str:
        """The name that is unique within the model."""
        layer = "" if self.layer is None else f"layers.{self.layer}."
        expert = "" if self.expert is None else f"experts.{self.expert}."
        return layer + expert + self.name

    def found_at(self, kind: SourceKind, *origins: Origin) -> "Weight":
        """With these in place of its origins in that kind of source."""
        return self._replace(origins={**self.origins, kind: origins})

    def also_at(self, kind: SourceKind, *origins: Origin) -> "Weight":
        """With these after its origins in that kind of source."""
        return self.found_at(kind, *self.origins[kind], *origins)


def whole(name: str, shape: tuple[int, ...], role: Role, hf: str, gguf: str, layer: int | None = None) -> Weight:
    """A weight that is one whole tensor in both kinds of source. A layer's tensor names go without their prefix."""
    if layer is not None:
        hf, gguf = f"model.layers.{layer}.{hf}", f"blk.{layer}.{gguf}"
    return Weight(name, shape, role, {"safetensors": (Origin(hf, shape),), "gguf": (Origin(gguf, shape),)}, layer)
