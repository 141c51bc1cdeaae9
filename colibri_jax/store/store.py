"""A model on disk, opened."""

from pathlib import Path

from colibri_jax.store.arrays import BlockArrays
from colibri_jax.store.extents import Extent
from colibri_jax.store.files import checksum, read_file
from colibri_jax.store.manifest import TOKENIZER, TRUNK, damaged, read_manifest
from colibri_jax.store.trunk import Trunk, load_trunk
from colibri_jax.text.spec import TextSpec


class Store:
    """Opening reads the manifest only, and holds no file open."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.manifest = read_manifest(self.path)
        self.outline = self.manifest.outline
        self.arrays = BlockArrays(self.path, self.manifest.digest, self.outline.blocks)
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
            self._extents[index] = (Extent(self.arrays.chunk(block), 0, block.nbytes),)
        return self._extents[index]

    def verify(self, index: int, data: memoryview) -> None:
        if checksum(data) != self.manifest.block_checksums[index]:
            block = self.outline.blocks[index]
            raise damaged(self.path, f"The checksum of {block.label} in {self.arrays.chunk(block)} does not match")
