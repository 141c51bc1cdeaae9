"""A model on disk, opened."""

from pathlib import Path

from colibri_jax.errors import StoreError
from colibri_jax.store.arrays import BlockArrays
from colibri_jax.store.extents import Extent, lay_out
from colibri_jax.store.files import checksum, read_file
from colibri_jax.store.in_place import Original, checksum_in_slot
from colibri_jax.store.manifest import TOKENIZER, TRUNK, damaged, read_manifest, repair_cure
from colibri_jax.store.trunk import Trunk, load_trunk
from colibri_jax.text.spec import TextSpec


class Store:
    """Opening reads the manifest only, and holds no file open."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.manifest = read_manifest(self.path)
        self.outline = self.manifest.outline
        self.arrays = BlockArrays(self.path, self.manifest.digest, self.outline.blocks)
        places = self.manifest.places
        self.original = Original(self.path, places, self.manifest.source.files) if places else None
        self.weights_path = self.original.paths[0] if self.original else self.path  # On the disk that gets the reads.
        self._extents: dict[int, tuple[Extent, ...]] = {}

    def text(self) -> TextSpec | None:
        if (entry := self.manifest.text) is None:
            return None
        try:
            tokenizer = read_file(self.path / TOKENIZER)
        except OSError as error:
            raise damaged(self.path, f"Cannot read {self.path / TOKENIZER}: {error.strerror}") from error
        if checksum(tokenizer) != entry.tokenizer_checksum:
            raise damaged(self.path, f"{self.path / TOKENIZER} does not match its checksum")
        return TextSpec(tokenizer.decode(), entry.chat_template, entry.special_tokens, tuple(entry.stop_ids))

    def read_trunk(self) -> Trunk:
        """Float32 arrays by `Weight.path`, aligned so that JAX takes them without a copy."""
        try:
            trunk = load_trunk(self.path / TRUNK, self.outline.trunk)
        except OSError as error:
            raise damaged(self.path, f"Cannot read the trunk array {error.filename}: {error.strerror}") from error
        for path, array in trunk.items():
            if checksum(array.data) != self.manifest.trunk_checksums[path]:
                raise damaged(self.path, f"The trunk array {self.path / TRUNK / path} does not match its checksum")
        return trunk

    def extents(self, index: int) -> tuple[Extent, ...]:
        if index not in self._extents:  # Joining a path takes longer than starting its read.
            block = self.outline.blocks[index]
            if self.original and block.in_place:
                self._extents[index] = self.original.extents(block)
            else:
                self._extents[index] = (Extent(self.arrays.chunk(block), 0, block.nbytes),)
        return self._extents[index]

    def offsets(self, index: int) -> tuple[int, ...]:
        """Where in its slot each part of a block starts."""
        block = self.outline.blocks[index]
        return lay_out(self.extents(index)).data_offsets if block.in_place else tuple(p.offset for p in block.parts)

    def cure(self, index: int) -> str:
        """What to do about a block that cannot be read, as the end of a sentence."""
        return self.original.cure if self.original and self.outline.blocks[index].in_place else repair_cure(self.path)

    def unreadable(self, index: int, error: OSError) -> StoreError:
        label = self.outline.blocks[index].label
        return self._damaged(index, f"Cannot read {label} from {error.filename}: {error.strerror}")

    def verify(self, index: int, data: memoryview) -> None:
        block, extents = self.outline.blocks[index], self.extents(index)
        found = checksum_in_slot(extents, data) if block.in_place else checksum(data)
        if found != self.manifest.block_checksums[index]:
            raise self._damaged(index, f"The checksum of {block.label} in {extents[0].path} does not match")

    def _damaged(self, index: int, what: str) -> StoreError:
        if self.outline.blocks[index].in_place:
            return StoreError(f"{what}. The GGUF has changed or is damaged: {self.cure(index)}")
        return damaged(self.path, what)
