"""Every way to get a block from disk into a slot, by name."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Protocol

from colibri_jax.store.extents import Bytes
from colibri_jax.store.readers.direct_reader import DirectReader, Span
from colibri_jax.store.readers.mapped_reader import MappedReader
from colibri_jax.store.readers.tensorstore_reader import TensorStoreReader
from colibri_jax.store.store import Store


class Piece(Protocol):
    """One read. Pieces may run in any order, on any threads, again after a failure, or never."""

    @property
    def nbytes(self) -> int: ...

    def read(self) -> None:
        """Fill this piece's part of the slot with the GIL released, or raise an OSError that names the file."""


class Reader(Protocol):
    @property
    def description(self) -> str: ...

    def pieces(self, index: int, slot: Bytes) -> Sequence[Piece]:
        """The reads that together fill `slot`, which is writable and 4096-aligned, with block `index`."""

    def spans(self, index: int) -> list[Span]:
        """The same as plain reads of files, which C++ can make. Empty if it takes more than that."""


@dataclass(frozen=True)
class ReaderKind:
    open: Callable[[Store, Container[int]], Reader]  # From a store and the blocks that are hot.
    scratch_blocks: int  # How many temporary buffers of a block's size one running piece takes.
    kernel_caches: bool = False  # Whether the page cache takes the place of the engine's own.


READERS = {
    "direct": ReaderKind(lambda store, hot: DirectReader(store.extents), scratch_blocks=0),
    # A buffer on the heap, the file's pages in the cache until the read ends, and what glibc keeps of earlier buffers.
    "tensorstore": ReaderKind(lambda store, hot: TensorStoreReader(store), scratch_blocks=3),
    "mmap": ReaderKind(MappedReader, scratch_blocks=0, kernel_caches=True),
}


@dataclass(frozen=True, slots=True)
class FetchPiece:
    """A whole block, which the cache gets from its server first."""

    store: Store
    index: int
    pieces: Sequence[Piece]

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for piece in self.pieces)

    def read(self) -> None:
        if self.store.is_unfetched(self.index):
            self.store.fetch(self.index)
        for piece in self.pieces:
            piece.read()


@dataclass(frozen=True)
class CacheReader:
    """For the local cache of a store at a URL: a block that is missing is fetched, and then read as usual."""

    store: Store
    local: Reader

    @property
    def description(self) -> str:
        return f"{self.local.description}, caching {self.store.manifest.source.location}"

    def pieces(self, index: int, slot: Bytes) -> Sequence[Piece]:
        pieces = self.local.pieces(index, slot)
        return [FetchPiece(self.store, index, pieces)] if self.store.is_unfetched(index) else pieces

    def spans(self, index: int) -> list[Span]:
        return [] if self.store.is_unfetched(index) else self.local.spans(index)


def open_reader(name: str, store: Store, hot: Container[int] = ()) -> Reader:
    reader = READERS[name].open(store, hot)
    return CacheReader(store, reader) if store.caches_url else reader
