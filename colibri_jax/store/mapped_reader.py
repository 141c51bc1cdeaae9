"""Map a block's file over its slot, and leave caching to the kernel."""

import ctypes
import errno
import mmap
import os
import sys
from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path

from colibri_jax.store.direct_reader import DirectPiece, DirectReader
from colibri_jax.store.extents import Bytes
from colibri_jax.store.store import Store

_MAP_FIXED = 0x10
_MADV_POPULATE_READ = 22  # From Linux 5.14 on. It returns the disk's errors, where a page fault would be a SIGBUS.

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


@dataclass(frozen=True, slots=True)
class MappedPiece:
    path: Path
    slot: Bytes

    @property
    def nbytes(self) -> int:
        return len(self.slot)

    def read(self) -> None:
        address = self.slot.ctypes.data
        with self.path.open("rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size < self.nbytes:
                raise OSError(errno.EIO, f"The file ends before byte {self.nbytes}", str(self.path))
            # Writable, because the slot may be filled by a copy next; private, so that the file never is.
            access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
            if _libc.mmap(address, self.nbytes, access, flags, file.fileno(), 0) != address:
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(self.path))
        _libc.madvise(address, self.nbytes, mmap.MADV_WILLNEED)
        failed = sys.platform == "linux" and _libc.madvise(address, self.nbytes, _MADV_POPULATE_READ)
        if failed and ctypes.get_errno() != errno.EINVAL:  # An older kernel reads on first use instead.
            raise OSError(errno.EIO, os.strerror(errno.EIO), str(self.path))


class MappedReader:
    """Hot blocks are read and not mapped: the kernel may drop a mapped page at any time."""

    description = "mmap (the kernel caches cold blocks, outside the budget)"

    def __init__(self, store: Store, hot: Container[int]) -> None:
        self._store, self._hot, self._direct = store, hot, DirectReader(store.extents)

    def pieces(self, index: int, slot: Bytes) -> Sequence[DirectPiece | MappedPiece]:
        if index in self._hot:
            return self._direct.pieces(index, slot)
        (extent,) = self._store.extents(index)
        return [MappedPiece(extent.path, slot[: extent.length])]
