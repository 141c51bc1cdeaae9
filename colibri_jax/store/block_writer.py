"""Write a store's blocks through TensorStore, with a journal from which an interrupted run resumes."""

import logging
import re
import shutil
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from colibri_jax.sizes import MIB
from colibri_jax.store.arrays import BlockArrays, as_os_error
from colibri_jax.store.blocks import ALIGNMENT, Block
from colibri_jax.store.extents import Bytes, aligned_zeros
from colibri_jax.store.files import checksum, forget, read_file
from colibri_jax.store.outline import Outline
from colibri_jax.store.progress import Progress
from colibri_jax.store.staging import require_space

log = logging.getLogger(__name__)

# Small blocks are written several at a time, because each waits for its own sync. A larger one goes alone.
WINDOW_BYTES = 8 * MIB
WINDOW_BLOCKS = 8


def store_bytes(outline: Outline) -> int:
    """The disk space that a store takes, with room for its manifest and for the trunk's many small files."""
    overhead = 100 * len(outline.blocks) + 5 * ALIGNMENT * len(outline.trunk) + MIB
    return outline.block_bytes + outline.trunk_bytes + outline.tokenizer_bytes + overhead


def writer_bytes(outline: Outline) -> int:
    """What the blocks in flight take: each is in a buffer, in TensorStore's copy and in the page cache."""
    return 3 * max(WINDOW_BYTES, *(block.nbytes for block in outline.blocks))


class BlockWriter:
    """Takes over a folder: keeps the sound blocks of the same digest, removes all else, and checks free space."""

    def __init__(self, folder: Path, digest: str, outline: Outline, stage: str, progress: Progress) -> None:
        self._blocks, self._total_bytes = outline.blocks, outline.block_bytes
        self._stage, self._progress = stage, progress
        self._arrays = BlockArrays(folder, digest, outline.blocks)
        self._journal = self._arrays.folder / "journal"
        self._checksums: dict[int, str] = {}
        self._done_bytes = 0
        self._recover()
        self._clear(folder)
        require_space(folder.parent, store_bytes(outline) - self._done_bytes)

    def write(self, fill: Callable[[Block, Bytes], None]) -> tuple[str, ...]:
        """Write each missing block as `fill` makes it from zeros. Returns the checksums of all blocks."""
        arrays = self._arrays.open(create=True)
        flying: deque[tuple[Block, str, Any]] = deque()
        self._progress(self._stage, self._done_bytes, self._total_bytes)
        with self._journal.open("a", buffering=1) as journal:
            try:
                for block in [block for block in self._blocks if block.index not in self._checksums]:
                    while flying and _crowded([block, *(other for other, *_ in flying)]):
                        self._land(journal, *flying.popleft())
                    flying.append((block, *_launch(block, fill, arrays[block.nbytes][self._arrays.rows[block.index]])))
                while flying:
                    self._land(journal, *flying.popleft())
            finally:
                for *_, write in flying:  # No write may outlive the lock on the folder.
                    write.exception()
        self._journal.unlink()
        return tuple(self._checksums[block.index] for block in self._blocks)

    def _land(self, journal: TextIO, block: Block, block_checksum: str, write: Any) -> None:
        with as_os_error(self._arrays.chunk(block)):
            write.result()
        forget(self._arrays.chunk(block))
        journal.write(f"{block.index} {block_checksum}\n")
        self._count(block, block_checksum)

    def _count(self, block: Block, block_checksum: str) -> None:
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
                with suppress(FileNotFoundError):
                    if checksum(read_file(self._arrays.chunk(block))) == claimed:
                        self._count(block, claimed)
        log.info("Resuming: %d of %d blocks are already written.", len(self._checksums), len(self._blocks))

    def _clear(self, folder: Path) -> None:
        chunks = [self._arrays.chunk(self._blocks[index]) for index in self._checksums]
        kept = {self._arrays.folder, self._journal, *chunks, *(chunk.parent for chunk in chunks)} if chunks else set()
        for path in list(folder.rglob("*")):
            if path in kept:
                continue
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)


def _crowded(blocks: list[Block]) -> bool:
    return len(blocks) > WINDOW_BLOCKS or sum(block.nbytes for block in blocks) > WINDOW_BYTES


def _launch(block: Block, fill: Callable[[Block, Bytes], None], row: Any) -> tuple[str, Any]:
    buffer = aligned_zeros(block.nbytes)
    fill(block, buffer)
    return checksum(buffer.data), row.write(buffer, can_reference_source_data_indefinitely=True)
