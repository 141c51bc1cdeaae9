"""Read blocks through TensorStore, as any other program would read the arrays."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from colibri_jax.store.arrays import as_os_error
from colibri_jax.store.extents import Bytes
from colibri_jax.store.files import forget
from colibri_jax.store.manifest import damaged
from colibri_jax.store.store import Store


@dataclass(frozen=True, slots=True)
class TensorStorePiece:
    row: Any
    target: Any
    path: Path
    nbytes: int

    def read(self) -> None:
        try:
            with as_os_error(self.path):
                self.target.write(self.row).result()
        finally:
            # TensorStore's own direct mode needs a buffer of its own as well, and measured half as fast.
            with suppress(OSError):
                forget(self.path)


class TensorStoreReader:
    description = "tensorstore"

    def __init__(self, store: Store) -> None:
        self._store = store
        try:
            self._arrays = store.arrays.open()
        except OSError as error:
            raise damaged(store.path, f"Cannot read {error.filename}: {error.strerror}") from error

    def pieces(self, index: int, slot: Bytes) -> list[TensorStorePiece]:
        import tensorstore as ts

        block, arrays = self._store.outline.blocks[index], self._store.arrays
        row = self._arrays[block.nbytes][arrays.rows[index]]
        target = ts.array(slot[: block.nbytes], copy=False, write=True)
        return [TensorStorePiece(row, target, arrays.chunk(block), block.nbytes)]
