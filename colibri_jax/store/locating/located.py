"""A model that was found, before anything is downloaded, imported or copied."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from colibri_jax.notation.sizes import MIB
from colibri_jax.store.disks.arranging import mirror_paths
from colibri_jax.store.disks.cold_folders import Disks, needed_bytes
from colibri_jax.store.disks.spread import Spread
from colibri_jax.store.outline import Outline
from colibri_jax.store.progress import Progress, silent
from colibri_jax.store.store import Store

DOWNLOAD_BYTES = 32 * MIB  # The Hub client's buffers.


class Download(NamedTuple):
    nbytes: int
    folder: Path  # Where it lies during the import.
    peak_bytes: int  # The most of it that lies there at once.


@dataclass(frozen=True)
class Located:
    """A model that was found. Nothing has been written, and no weight read."""

    outline: Outline
    path: Path  # Where the store is, or will be.
    import_bytes: int  # The most memory that `open` adds to the process; 0 when the store is ready.
    _open: Callable[[Progress], Store] = field(repr=False)
    original: Path | None = None  # The GGUF that it runs in place.
    store: Store | None = None  # If it exists. Unlike `open`'s, it may lack a stripe.
    disks: Disks = Disks(())  # The cold folders that it is to use.
    fetch_bytes: int = 0  # The memory that fetching blocks takes while the model runs.
    download: Download | None = None  # Known for a recipe that is planned from its shape.
    estimate: str | None = None  # What the outline was derived from, if that was not the model's own headers.
    digest: str = ""  # Of a vision tower: that of its store, even before it is imported.

    def spread(self) -> Spread:
        """For a store that is yet to be striped, this may measure the disks."""
        if self.store and not self.disks.mirror:
            return self.store.spread
        if self.store:
            return self.store.spread if self.store.stripes else Spread(tuple(mirror_paths(self.store, self.disks)))
        return Spread((self.original,)) if self.original else self.disks.spread(self.path, self.outline)

    def needed_bytes(self) -> dict[Path, int]:
        """The space that a new store takes in each cold folder."""
        return needed_bytes(self.disks.spread(self.path, self.outline), self.outline)

    def peak_bytes(self) -> dict[Path, int]:
        """The most space that a new store and its download take in each folder."""
        needs = self.needed_bytes()
        if self.download:
            needs[self.download.folder] = needs.get(self.download.folder, 0) + self.download.peak_bytes
        return needs

    @property
    def weights_path(self) -> Path:
        """On the disk that gets the reads."""
        return self.original or self.path

    def open(self, progress: Progress | None = None) -> Store:
        """The store, after any download, import or copy that it takes."""
        return self._open(progress or silent)


def already_stored(store: Store) -> Located:
    original = store.weights_path if store.original else None
    return Located(store.outline, store.path, 0, lambda progress: store, original, store)
