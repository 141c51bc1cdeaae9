"""A model as it came: tensors in files, whatever the kind of file."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NoReturn, Protocol

import jax
import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from colibri_jax.errors import ModelError
from colibri_jax.formats.registry import ENCODINGS
from colibri_jax.machine.disk import drop_cached
from colibri_jax.machine.regular_files import require_regular
from colibri_jax.models.family import Family, ModelConfig
from colibri_jax.models.weights import SourceKind
from colibri_jax.notation.sizes import KIB, MIB, format_size
from colibri_jax.store.blocks import ALIGNMENT
from colibri_jax.store.extents import Bytes
from colibri_jax.store.files import checksum, no_read_ahead
from colibri_jax.text.sources.small_files import unreadable
from colibri_jax.text.spec import TextSpec

FLOATS: dict[str, DTypeLike] = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
# The types in which quantized safetensors keep their values, and the bytes of each.
CONTAINERS = {"F8_E4M3": 1, "F8_E8M0": 1, "U8": 1, "I8": 1, "I32": 4, "I64": 8}
# The containers whose items are numbers as they stand: integers, and powers of two.
NUMBERS: dict[str, DTypeLike] = {"I32": np.int32, "I64": np.int64, "F8_E8M0": ml_dtypes.float8_e8m0fnu}
ROUTING_TABLES = ("tid2eid", "tid2eid.weight")  # End the names of the only integer tensors that are weights.
STAMP_SAMPLES = 4
MAX_NAME_CHARACTERS = 256  # Of a tensor, and of its type.
ALL_HEADERS_MEMORY_BYTES = 1024 * MIB  # Kimi K3 in MXFP4, with 497,000 tensors, is charged about three quarters.


class Assembly(Protocol):
    """Makes the rows of a tensor that a source keeps in pieces, such as values and scales."""

    @property
    def pieces(self) -> tuple["Tensor", ...]:
        """They may lie in different files."""

    def rows(self, first: int, count: int) -> Bytes: ...

    def floats(self, first: int, count: int) -> NDArray[np.float32]: ...


@dataclass(slots=True, unsafe_hash=True)
class Tensor:
    """Never changed. It is not frozen since that is slow to make, and a model may have half a million."""

    name: str
    encoding: str  # A key of ENCODINGS, or the source's own name for a type that is not supported.
    shape: tuple[int, ...]  # Outermost axis first.
    path: Path
    offset: int
    assembly: Assembly | None = None  # With one, `path` is that of the first piece and `offset` means nothing.

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        columns = self.shape[-1] if self.shape else 1
        if self.encoding in CONTAINERS:
            return columns * CONTAINERS[self.encoding]
        return ENCODINGS[self.encoding].row_bytes(columns)


@dataclass(frozen=True)
class Source:
    name: str
    kind: SourceKind
    family: Family[Any]
    config: ModelConfig
    tensors: Mapping[str, Tensor]
    tokenizer_bytes: int  # An estimate: the tokenizer is built only at import.
    read_text: Callable[[], TextSpec | None]
    has_unigram_tokenizer: bool = False
    # If its files make a decoder an embedder: from this source to the same tensors, read as a language model's.
    as_decoder: Callable[["Source"], "Source"] | None = None

    def __post_init__(self) -> None:
        tables = {
            name: replace(tensor, encoding="f32", assembly=_AsFloats((tensor,)))
            for name, tensor in self.tensors.items()
            if tensor.encoding in NUMBERS and name.endswith(ROUTING_TABLES)
        }
        if tables:
            object.__setattr__(self, "tensors", {**self.tensors, **tables})
        if self.config.needs_tokenizer:
            object.__setattr__(self, "read_text", self._refuse_import)  # Every import calls it, and no plan does.

    def _refuse_import(self) -> NoReturn:
        raise ModelError(
            f"{self.name} has Engram layers, which need its tokenizer.json from the start of an import. Put that and "
            "the weights beside its config.json."
        )


@dataclass(frozen=True)
class _AsFloats:
    """The trunk holds float32, which is exact for the number of any expert."""

    pieces: tuple[Tensor]

    def rows(self, first: int, count: int) -> Bytes:
        return self.floats(first, count).view(np.uint8)

    def floats(self, first: int, count: int) -> NDArray[np.float32]:
        return read_floats(self.pieces[0], first, count)


class Allowance:
    """The memory that the headers of one model's files may take together. That bounds the time to parse them too."""

    def __init__(self) -> None:
        self._left_bytes = ALL_HEADERS_MEMORY_BYTES

    def charge(self, nbytes: int, path: Path) -> None:
        self._left_bytes -= nbytes
        if self._left_bytes < 0:
            raise ModelError(
                f"With {path}, the model's headers could take more than {format_size(ALL_HEADERS_MEMORY_BYTES)} of "
                "memory, which is the limit. Keep the files of one model, or download them again."
            )


@contextmanager
def open_source(path: Path) -> Iterator[BinaryIO]:
    try:
        require_regular(path)
        with path.open("rb", buffering=64 * KIB) as file:
            no_read_ahead(file.fileno())
            yield file
    except OSError as error:
        raise unreadable(path, error) from error


def by_name(tensors: Iterable[Tensor]) -> dict[str, Tensor]:
    named: dict[str, Tensor] = {}
    for tensor in tensors:
        if len(tensor.name) > MAX_NAME_CHARACTERS or len(tensor.encoding) > MAX_NAME_CHARACTERS:
            raise ModelError(
                f"The name or the type of the tensor {tensor.name!r:.80} in {tensor.path} has more than "
                f"{MAX_NAME_CHARACTERS} characters, which is the limit. Check the file."
            )
        if (first := named.setdefault(tensor.name, tensor)) is not tensor:
            raise ModelError(
                f"The tensor {tensor.name} is in {first.path} and again in {tensor.path}. Keep the files of one model."
            )
    return named


def read_rows(tensor: Tensor, first_row: int, rows: int) -> Bytes:
    """Encoded rows, as `[rows, row bytes]`."""
    if tensor.assembly:
        return tensor.assembly.rows(first_row, rows)
    offset, nbytes = tensor.offset + first_row * tensor.row_bytes, rows * tensor.row_bytes
    with open_source(tensor.path) as file:
        data = os.pread(file.fileno(), nbytes, offset)
        drop_cached(file.fileno(), offset - offset % ALIGNMENT, nbytes + 2 * ALIGNMENT)
    if len(data) < nbytes:
        raise ModelError(f"{tensor.path} ends inside the tensor {tensor.name}. Download it again.")
    return np.frombuffer(data, np.uint8).reshape(rows, tensor.row_bytes)


def read_floats(tensor: Tensor, first_row: int, rows: int) -> NDArray[np.float32]:
    if tensor.assembly:
        return tensor.assembly.floats(first_row, rows)
    data = read_rows(tensor, first_row, rows)
    if (dtype := (FLOATS | NUMBERS).get(tensor.encoding)) is not None:
        return data.view(dtype).astype(np.float32)
    encoding = ENCODINGS[tensor.encoding]
    return np.array(jax.jit(encoding.dequantize)(data.reshape(rows, -1, encoding.group_bytes))).reshape(rows, -1)


def stamp(paths: Iterable[Path]) -> dict[str, str]:
    """What tells that these files changed without reading them whole.

    The samples catch a replacement that keeps size and time, as in container images whose times are all zero.
    """
    stamps = {}
    for path in paths:
        with open_source(path) as file:
            status = os.fstat(file.fileno())
            offsets = [status.st_size * sample // STAMP_SAMPLES for sample in range(STAMP_SAMPLES)]
            samples = b"".join(os.pread(file.fileno(), ALIGNMENT, offset) for offset in offsets)
        stamps[path.name] = f"{status.st_size} {status.st_mtime_ns} {checksum(samples)}"
    return stamps


def has_stamp(path: Path, earlier: str) -> bool:
    """Whether a file has the size and the samples of an earlier stamp. A copy has another time, so that is left out."""
    return stamp([path])[path.name].split()[::2] == earlier.split()[::2]
