"""A store's arrays as TensorStore handles that cannot write."""

from functools import cached_property
from typing import Any

from colibri_jax.errors import StoreError
from colibri_jax.store.arrays import zarr_spec
from colibri_jax.store.manifest import TRUNK
from colibri_jax.store.store import Store


class Handles:
    def __init__(self, store: Store) -> None:
        self.path, self._store = store.path, store

    @cached_property
    def arrays(self) -> dict[int, Any]:
        """By block size: bytes, with a row for each block of that size. One that was not fetched fails to read."""
        return {size: self._array(size) for size in self._store.arrays.counts}

    @cached_property
    def trunk(self) -> dict[str, Any]:
        return {name: self._open(self.path / TRUNK / name) for name in self._store.outline.trunk}

    def block(self, index: int) -> Any:
        if (block := self._store.outline.stored_blocks[index]).in_place:
            raise StoreError(f"{block.label} lies in the GGUF, and so in no array. Load the model without in_place.")
        if self._store.is_unfetched(index):
            self._store.fetch(index)
        return self.arrays[block.nbytes][self._store.arrays.rows[index]]

    def __repr__(self) -> str:
        return f"<the store {self.path}: {len(self._store.outline.stored_blocks)} blocks>"

    def _array(self, size: int) -> Any:
        import tensorstore as ts

        arrays, blocks = self._store.arrays, self._store.outline.stored_blocks
        disks = [arrays.disks[block.index] for block in blocks if block.nbytes == size and not block.in_place]
        opened = {disk: self._open(arrays.folders[disk] / str(size)) for disk in set(disks)}
        if len(opened) == 1:
            return opened[disks[0]]
        return ts.overlay([opened[disk][row : row + 1] for row, disk in enumerate(disks)])

    def _open(self, folder: Any) -> Any:
        import tensorstore as ts

        return ts.open(zarr_spec(folder), read=True).result()
