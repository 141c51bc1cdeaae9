"""A model on disk, opened."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from colibri_jax.errors import FetchError, StoreError
from colibri_jax.machine.regular_files import read_file
from colibri_jax.notation.urls import is_url
from colibri_jax.store.arrays import BlockArrays
from colibri_jax.store.blocks import Block
from colibri_jax.store.consistency import MOST_TOKENIZER_BYTES
from colibri_jax.store.disks.mirrors import Mirrors
from colibri_jax.store.disks.spread import Spread, bytes_by_disk
from colibri_jax.store.download.fetching import fetch_file
from colibri_jax.store.download.origin import Origin
from colibri_jax.store.extents import Extent, lay_out
from colibri_jax.store.files import checksum
from colibri_jax.store.in_place import Original, checksum_in_slot
from colibri_jax.store.manifest import TOKENIZER, TRUNK, damaged, read_manifest, repair_cure
from colibri_jax.store.trunk import Trunk, load_trunk
from colibri_jax.text.spec import TextSpec

T = TypeVar("T")


class Store:
    """Opening reads the manifest only, and holds no file open.

    The thread that opens it sets `origin` and calls `use_mirrors`, before any read starts. The reading threads then
    share `_extents` and `_fetched` without a lock: entries are only added, and two threads would add equal ones.
    `Mirrors` says who writes `arrays.disks`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.manifest = read_manifest(self.path)
        self.outline = self.manifest.outline
        self.arrays = BlockArrays.striped(
            self.path, self.manifest.digest, self.outline.stored_blocks, self.manifest.stripes
        )
        self.stripes = self.arrays.roots[1:]
        self.caches_url = is_url(self.manifest.source.location)  # A local copy of a store at a URL; it may lack blocks.
        self.origin: Origin | None = None  # Of a cache that was opened by its URL.
        self.mirrors: Mirrors | None = None
        places = self.manifest.places
        self.original = Original(self.path, places, self.manifest.source.files) if places else None
        self.weights_path = self.original.paths[0] if self.original else self.path  # On the disk that gets the reads.
        self._extents: dict[tuple[int, int], tuple[Extent, ...]] = {}  # By block and disk.
        self._fetched: set[int] = set()  # The blocks of a cache that were seen on disk.

    @property
    def spread(self) -> Spread:
        if self.stripes:
            roots = self.arrays.roots
            return Spread(tuple(roots), bytes_by_disk(self.outline.stored_blocks, self.arrays.disks, len(roots)))
        return Spread(tuple(self.mirrors.paths) if self.mirrors else (self.weights_path,))

    def use_mirrors(self, paths: Sequence[Path], rates: Sequence[float]) -> None:
        """`paths` are this store's folder and those of its copies."""
        self.mirrors, self._extents = Mirrors(paths, rates, self.outline.stored_blocks), {}
        self.arrays = BlockArrays(paths, self.manifest.digest, self.outline.stored_blocks, self.mirrors.disks)

    def require_stripes(self) -> None:
        if not self.stripes:
            return
        for disk, folder in enumerate(self.arrays.folders):
            if not os.access(folder, os.R_OK):
                raise StoreError(
                    f"{self.path} is striped over {len(self.arrays.roots)} folders, and {self.arrays.roots[disk]} is "
                    f"missing or unreadable. Mount its disk, or {repair_cure(self.path)}"
                )

    def is_unfetched(self, index: int) -> bool:
        """Whether a block must come from the server before it can be read."""
        if not self.caches_url or index in self._fetched:
            return False
        is_here = os.path.lexists(self.extents(index)[0].path)
        if is_here:
            self._fetched.add(index)
        return not is_here

    def unfetched(self) -> list[Block]:
        return [block for block in self.outline.stored_blocks if self.is_unfetched(block.index)]

    def fetch(self, index: int) -> None:
        block, arrays = self.outline.stored_blocks[index], self.arrays
        if not self.origin:
            url = self.manifest.source.location
            raise FetchError(f"{self.path} is a cache that lacks {block.label}. Pass {url} as the model, to fetch it.")
        key = f"{arrays.folder.name}/{block.nbytes}/{arrays.key(block)}"
        fetch_file(self.origin, key, block.nbytes, self.manifest.block_checksums[index], arrays.chunk(block))

    def text(self) -> TextSpec | None:
        return self._from_any_mirror(self._text_in, "the tokenizer")

    def read_trunk(self) -> Trunk:
        """Float32 arrays by `Weight.path`, aligned so that JAX takes them without a copy."""
        return self._from_any_mirror(self._trunk_in, "the trunk")

    def extents(self, index: int) -> tuple[Extent, ...]:
        disk = self.arrays.disks[index]
        key = index, disk
        if key not in self._extents:  # Cached, because joining a path takes longer than starting its read.
            block = self.outline.stored_blocks[index]
            if self.original and block.in_place:
                self._extents[key] = self.original.extents(block)
            else:
                self._extents[key] = (Extent(self.arrays.chunk(block, disk), 0, block.nbytes),)
        return self._extents[key]

    def offsets(self, index: int) -> tuple[int, ...]:
        """Where in its slot each part of a block starts."""
        block = self.outline.stored_blocks[index]
        return lay_out(self.extents(index)).data_offsets if block.in_place else tuple(p.offset for p in block.parts)

    def cure(self, index: int) -> str:
        """What to do about a block that cannot be read, as the end of a sentence."""
        return (
            self.original.cure
            if self.original and self.outline.stored_blocks[index].in_place
            else repair_cure(self.path)
        )

    def unreadable(self, index: int, error: OSError) -> StoreError:
        label = self.outline.stored_blocks[index].label
        return self._damaged(index, f"Cannot read {label} from {error.filename}: {error.strerror}")

    def verify(self, index: int, data: memoryview) -> None:
        block, extents = self.outline.stored_blocks[index], self.extents(index)
        found = checksum_in_slot(extents, data) if block.in_place else checksum(data)
        if found != self.manifest.block_checksums[index]:
            raise self._damaged(index, f"The checksum of {block.label} in {extents[0].path} does not match")

    def _from_any_mirror(self, read: Callable[[Path], T], what: str) -> T:
        if not (mirrors := self.mirrors):
            return read(self.path)
        failures: dict[int, str] = {}
        for disk in mirrors.in_turn():
            try:
                found = read(mirrors.paths[disk])
            except StoreError as error:
                failures[disk] = str(error)
                continue
            for failed in failures:
                mirrors.blame(failed, f"{mirrors.paths[failed]} has no sound copy of {what}", disk)
            return found
        raise StoreError(f"No mirror has a sound copy of {what}. {failures[0]}")

    def _text_in(self, folder: Path) -> TextSpec | None:
        if (entry := self.manifest.text) is None:
            return None
        try:
            tokenizer = read_file(folder / TOKENIZER, MOST_TOKENIZER_BYTES)
        except OSError as error:
            raise damaged(folder, f"Cannot read {folder / TOKENIZER}: {error.strerror}") from error
        if checksum(tokenizer) != entry.tokenizer_checksum:
            raise damaged(folder, f"{folder / TOKENIZER} does not match its checksum")
        stop_ids = tuple(entry.stop_ids)
        return TextSpec(tokenizer.decode(), entry.chat_template, entry.special_tokens, stop_ids, entry.sampling)

    def _trunk_in(self, folder: Path) -> Trunk:
        try:
            trunk = load_trunk(folder / TRUNK, self.outline.trunk)
        except OSError as error:
            raise damaged(folder, f"Cannot read the trunk array {error.filename}: {error.strerror}") from error
        for path, array in trunk.items():
            if checksum(array.data) != self.manifest.trunk_checksums[path]:
                raise damaged(folder, f"The trunk array {folder / TRUNK / path} does not match its checksum")
        return trunk

    def _damaged(self, index: int, what: str) -> StoreError:
        if self.outline.stored_blocks[index].in_place:
            return StoreError(f"{what}. The GGUF has changed or is damaged: {self.cure(index)}")
        return damaged(self.path, what)
