"""A store's arrays as TensorStore handles that cannot write."""

from functools import cached_property
from typing import Any

from colibri_jax.store.arrays import zarr_spec
from colibri_jax.store.manifest import TRUNK
from colibri_jax.store.store import Store


class Handles:
    def __init__(self, store: Store) -> None:
        self.path, self._store = store.path, store

    @cached_property
    def arrays(self) -> dict[int, Any]:
        """By block size: bytes, with a row for each block of that size."""
        return {size: self._open(self._store.arrays.folder / str(size)) for size in self._store.arrays.counts}

    @cached_property
    def trunk(self) -> dict[str, Any]:
        return {name: self._open(self.path / TRUNK / name) for name in self._store.outline.trunk}

    def block(self, index: int) -> Any:
        return self.arrays[self._store.outline.blocks[index].nbytes][self._store.arrays.rows[index]]

    def __repr__(self) -> str:
        return f"<the store {self.path}: {len(self._store.outline.blocks)} blocks>"

    def _open(self, folder: Any) -> Any:
        import tensorstore as ts

        return ts.open(zarr_spec(folder), read=True).result()
