"""Write a store's blocks through TensorStore, with a journal from which an interrupted run resumes."""

import logging
import re
import shutil
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from colibri_jax.machine.regular_files import read_file
from colibri_jax.notation.sizes import MIB
from colibri_jax.store.arrays import BlockArrays, as_os_error
from colibri_jax.store.blocks import Block
from colibri_jax.store.disks.spread import Stripes, bytes_by_disk
from colibri_jax.store.extents import Bytes
from colibri_jax.store.files import checksum, forget
from colibri_jax.store.importing.staging import DOWNLOAD, explained, require_spaces
from colibri_jax.store.outline import Outline
from colibri_jax.store.progress import Progress
from colibri_jax.store.trunk import ARRAY_OVERHEAD_BYTES

log = logging.getLogger(__name__)

# Small blocks are written several at a time, because each waits for its own sync. A larger one goes alone.
WINDOW_BYTES = 8 * MIB
WINDOW_BLOCKS = 8

Fill = Callable[[Block, Bytes], None]


class _Write(NamedTuple):
    block: Block
    checksum: str
    future: Any


def store_bytes(outline: Outline) -> int:
    """The disk space that a store takes, with room for its manifest and for the trunk's many small files."""
    overhead = 100 * len(outline.stored_blocks) + ARRAY_OVERHEAD_BYTES * len(outline.trunk) + MIB
    return outline.stored_bytes - outline.in_place_bytes + outline.trunk_bytes + outline.tokenizer_bytes + overhead


def writer_bytes(outline: Outline) -> int:
    """The block being filled, and those in flight: once in TensorStore and once in the page cache."""
    return 3 * max(WINDOW_BYTES, *(block.nbytes for block in outline.stored_blocks))


class BlockWriter:
    """Takes over a folder and its stripes: keeps sound blocks of the same digest, removes all else, checks space.

    It leaves alone the blocks that are in place, and the folder's `DOWNLOAD`.
    """

    def __init__(
        self,
        folder: Path,
        digest: str,
        outline: Outline,
        stage: str,
        progress: Progress,
        stripes: Stripes | None = None,
    ) -> None:
        self._blocks = [block for block in outline.stored_blocks if not block.in_place]
        self._total_bytes = outline.stored_bytes - outline.in_place_bytes
        self._stage, self._progress = stage, progress
        self._arrays = BlockArrays.striped(folder, digest, outline.stored_blocks, stripes)
        self._journal = self._arrays.folder / "journal"
        self._checksums: dict[int, str] = {}
        self._done_bytes = 0
        self._recover()
        self._clear()
        roots, missing = self._arrays.roots, self.missing
        missing_disks = [self._arrays.disks[block.index] for block in missing]
        stripe_bytes = bytes_by_disk(missing, missing_disks, len(roots))[1:]  # Disk 0 is the store's own folder.
        self.needed_bytes = store_bytes(outline) - self._done_bytes - sum(stripe_bytes)  # In the store's own folder.
        stripe_needs = {root.parent: nbytes for root, nbytes in zip(roots[1:], stripe_bytes, strict=True)}
        require_spaces({folder.parent: self.needed_bytes} | stripe_needs)

    @property
    def missing(self) -> list[Block]:
        return [block for block in self._blocks if block.index not in self._checksums]

    def write(self, fill: Fill) -> tuple[str, ...]:
        """Write each missing block as `fill` makes it from zeros. Returns the checksums of all blocks."""
        self.write_some(self.missing, fill)
        self._journal.unlink(missing_ok=True)
        return tuple(self._checksums[block.index] for block in self._blocks)

    def write_some(self, blocks: Sequence[Block], fill: Fill) -> None:
        """On return they are on disk and in the journal."""
        arrays = []
        for disk, root in enumerate(self._arrays.roots):
            with explained(root.parent):
                arrays.append(self._arrays.open(disk, create=True))
        in_flight: deque[_Write] = deque()
        self._progress(self._stage, self._done_bytes, self._total_bytes)
        try:
            for block, data in _filled(blocks, fill):
                while in_flight and _exceeds_window([block, *(write.block for write in in_flight)]):
                    self._finish_write(in_flight.popleft())
                # A chunk is the block's bytes as they are, so it goes straight to the array's key-value store, which
                # copies it on this thread. The array would copy it on any of TensorStore's threads, and glibc leaves
                # each of those a heap as large as its largest copy.
                array = arrays[self._arrays.disks[block.index]][block.nbytes]
                future = array.kvstore.write(self._arrays.key(block), data)
                in_flight.append(_Write(block, checksum(memoryview(data)), future))
            while in_flight:
                self._finish_write(in_flight.popleft())
        finally:
            for write in in_flight:  # No write may outlive the lock on the folder.
                write.future.exception()

    def _finish_write(self, write: _Write) -> None:
        chunk = self._arrays.chunk(write.block)
        with explained(self._arrays.roots[self._arrays.disks[write.block.index]].parent), as_os_error(chunk):
            write.future.result()
        forget(chunk)
        with self._journal.open("a") as journal:
            journal.write(f"{write.block.index} {write.checksum}\n")
        self._mark_written(write.block, write.checksum)

    def _mark_written(self, block: Block, block_checksum: str) -> None:
        self._checksums[block.index] = block_checksum
        self._done_bytes += block.nbytes
        self._progress(self._stage, self._done_bytes, self._total_bytes)

    def _recover(self) -> None:
        """The journal is only a claim: a block counts if its file has the checksum that was noted."""
        if not self._journal.is_file():
            return
        noted = dict(re.findall(r"(\d+) (\w{16})\n", self._journal.read_text(errors="replace")))
        for block in self._blocks:
            if claimed := noted.get(str(block.index)):
                with suppress(OSError):
                    if checksum(read_file(self._arrays.chunk(block), block.nbytes)) == claimed:
                        self._mark_written(block, claimed)
        log.info("Resuming: %d of %d blocks are already written.", len(self._checksums), len(self._blocks))

    def _clear(self) -> None:
        chunks = [self._arrays.chunk(block) for block in self._blocks if block.index in self._checksums]
        kept = {*self._arrays.folders, self._journal, *chunks, *(chunk.parent for chunk in chunks)} if chunks else set()
        for root in self._arrays.roots:
            with explained(root.parent):
                clear_folder(root, kept)


def clear_folder(folder: Path, kept: Container[Path] = ()) -> None:
    for path in list(folder.rglob("*")):
        if path in kept or path.is_relative_to(folder / DOWNLOAD):
            continue
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def _exceeds_window(blocks: list[Block]) -> bool:
    return len(blocks) > WINDOW_BLOCKS or sum(block.nbytes for block in blocks) > WINDOW_BYTES


def _filled(blocks: Iterable[Block], fill: Fill) -> Iterator[tuple[Block, bytearray]]:
    """Each block's bytes, valid until the next: a fresh buffer costs more in page faults than filling it does."""
    data = bytearray()
    for block in blocks:
        if len(data) == block.nbytes:
            np.frombuffer(data, np.uint8).fill(0)
        else:
            data.clear()
            data = bytearray(block.nbytes)
        fill(block, np.frombuffer(data, np.uint8))
        yield block, data
