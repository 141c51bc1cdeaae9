"""Where a block's bytes lie in files, and where they land in a slot."""

import errno
import math
import mmap
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from colibri_jax.notation.sizes import round_up
from colibri_jax.store.blocks import ALIGNMENT

Bytes = NDArray[np.uint8]
FileState = tuple[int, int]  # Size and modification time. Not the inode number, which FAT and exFAT do not keep.


@dataclass(frozen=True, slots=True)
class Extent:
    """A run of bytes in a file."""

    path: Path
    offset: int
    length: int
    # Set for a GGUF that runs in place. Each read checks it, to tell a file that was changed from a damaged disk.
    state: FileState | None = None

    def require_unchanged(self, fd: int | None = None) -> None:
        if self.state and file_state(self.path.stat() if fd is None else os.fstat(fd)) != self.state:
            raise OSError(errno.ESTALE, "The file has changed since the model was loaded", str(self.path))


def file_state(status: os.stat_result) -> FileState:
    return status.st_size, status.st_mtime_ns


class SlotLayout(NamedTuple):
    nbytes: int
    data_offsets: tuple[int, ...]  # Where in the slot each extent's first byte lands.


def lay_out(extents: Iterable[Extent]) -> SlotLayout:
    """Put the extents one after another, each rounded outward to what a direct read can fetch."""
    nbytes, offsets = 0, []
    for extent in extents:
        offsets.append(nbytes + extent.offset % ALIGNMENT)
        nbytes = round_up(offsets[-1] + extent.length, ALIGNMENT)
    return SlotLayout(nbytes, tuple(offsets))


def aligned_zeros(nbytes: int) -> Bytes:
    """A page-aligned buffer. It bypasses the heap, so the system gets it back as soon as it is dropped."""
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Fewer page faults, on the systems that have huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def aligned_array(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """`aligned_zeros` of any shape and type."""
    return aligned_zeros(math.prod(shape) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)
