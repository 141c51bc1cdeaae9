"""Every way to get a block from disk into a slot, by name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from colibri_jax.errors import SettingsError
from colibri_jax.store.direct_reader import DirectReader
from colibri_jax.store.extents import Bytes
from colibri_jax.store.store import Store
from colibri_jax.store.tensorstore_reader import TensorStoreReader


class Piece(Protocol):
    """One read. Pieces may run in any order, on any threads, again after a failure, or never."""

    @property
    def nbytes(self) -> int: ...

    def read(self) -> None:
        """Fill this piece's share of the slot with the GIL released, or raise an OSError that names the file."""


class Reader(Protocol):
    @property
    def description(self) -> str: ...

    def pieces(self, index: int, slot: Bytes) -> Sequence[Piece]:
        """The reads that together fill `slot`, which is writable and 4096-aligned, with block `index`."""


@dataclass(frozen=True)
class ReaderKind:
    open: Callable[[Store], Reader]
    scratch_blocks: int


READERS = {
    "direct": ReaderKind(lambda store: DirectReader(store.extents), scratch_blocks=0),
    # A buffer on the heap, the file's pages in the cache until the read ends, and what glibc keeps of earlier buffers.
    "tensorstore": ReaderKind(TensorStoreReader, scratch_blocks=3),
}


def open_reader(name: str, store: Store) -> Reader:
    return _kind(name).open(store)


def reader_scratch_blocks(name: str) -> int:
    """How many temporary buffers of a block's size one running piece takes."""
    return _kind(name).scratch_blocks


def _kind(name: str) -> ReaderKind:
    if name not in READERS:
        raise SettingsError(f"There is no reader called {name!r}. These exist: {', '.join(READERS)}.")
    return READERS[name]
