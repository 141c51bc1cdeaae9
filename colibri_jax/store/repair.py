"""Find what is damaged in a store, and make just that again from its source."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from colibri_jax.errors import ColibriError, ModelError, StoreError
from colibri_jax.store.blocks import Block
from colibri_jax.store.conversion import Conversion, fill_block, plan_conversion, trunk_arrays
from colibri_jax.store.direct_reader import DirectReader
from colibri_jax.store.extents import aligned_zeros
from colibri_jax.store.files import checksum, write_file
from colibri_jax.store.from_gguf import gguf_files, gguf_source
from colibri_jax.store.from_safetensors import folder_source
from colibri_jax.store.manifest import TOKENIZER, TRUNK
from colibri_jax.store.progress import Progress
from colibri_jax.store.source import Source
from colibri_jax.store.staging import writing
from colibri_jax.store.store import Store
from colibri_jax.store.trunk import save_trunk


@dataclass(frozen=True)
class Damage:
    blocks: list[Block]
    metadata: bool  # Of the blocks' arrays.
    trunk: bool
    tokenizer: bool

    @property
    def labels(self) -> list[str]:
        others = {"the arrays' metadata": self.metadata, "the trunk": self.trunk, "the tokenizer": self.tokenizer}
        return [block.label for block in self.blocks] + [label for label, is_bad in others.items() if is_bad]


def find_damage(store: Store, deep: bool, progress: Progress) -> Damage:
    """Without `deep`, blocks are judged by their files' sizes. All else is small, and is always verified."""
    reader, outline = DirectReader(store.extents), store.outline
    slot, blocks, done = aligned_zeros(int(outline.sizes.max())), [], 0

    def check(block: Block) -> None:
        if store.arrays.chunk(block).stat().st_size != block.nbytes:
            raise StoreError("The file has another size.")
        if deep:
            for piece in reader.pieces(block.index, slot):
                piece.read()
            store.verify(block.index, slot[: block.nbytes].data)

    for block in outline.blocks:
        if _fails(check, block):
            blocks.append(block)
        progress("verify", done := done + block.nbytes, outline.block_bytes)
    return Damage(blocks, _fails(store.arrays.open), _fails(store.read_trunk), _fails(store.text))


def repair(store: Store, damage: Damage, progress: Progress) -> None:
    """Nothing is written unless it has the checksum that the manifest expects."""
    with writing(store.path):
        if damage.metadata:
            for path in store.arrays.folder.glob("*/zarr.json"):
                path.unlink()
            store.arrays.open(create=True)
        if not (damage.blocks or damage.trunk or damage.tokenizer):
            return
        source = _source_of(store, progress)
        conversion = plan_conversion(source, store.manifest.source.quantize)
        if conversion.outline.blocks != store.outline.blocks:
            raise _changed(store)
        done, total = 0, sum(block.nbytes for block in damage.blocks)
        for block in damage.blocks:
            fill_block(conversion, block, data := aligned_zeros(block.nbytes))
            _replace(store, store.arrays.chunk(block), data.data, store.manifest.block_checksums[block.index])
            progress("repair", done := done + block.nbytes, total)
        if damage.trunk:
            _replace_trunk(store, conversion)
        if damage.tokenizer and (entry := store.manifest.text):
            text = source.read_text()
            _replace(
                store, store.path / TOKENIZER, text.tokenizer_json.encode() if text else b"", entry.tokenizer_checksum
            )


def _fails(action: Callable[..., object], *arguments: object) -> bool:
    try:
        action(*arguments)
    except (OSError, StoreError):
        return True
    return False


def _source_of(store: Store, progress: Progress) -> Source:
    location = store.manifest.source.location
    try:
        if (path := Path(location)).is_absolute():
            return folder_source(path, path.name) if path.is_dir() else gguf_source(gguf_files(path))
        from colibri_jax.store import hub  # Imports huggingface_hub.

        return folder_source(hub.download(hub.find(location), store.path.parent, 0, progress), location)
    except ColibriError as error:
        raise ModelError(f"A repair needs the model that the store was made from. {error}") from error


def _replace(store: Store, path: Path, data: bytes | memoryview, expected: str) -> None:
    if checksum(data) != expected:
        raise _changed(store)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_file(draft := path.with_name(f"{path.name}.repair"), data)
    draft.replace(path)


def _replace_trunk(store: Store, conversion: Conversion) -> None:
    trunk = trunk_arrays(conversion)
    if {path: checksum(array.data) for path, array in trunk.items()} != store.manifest.trunk_checksums:
        raise _changed(store)
    shutil.rmtree(store.path / TRUNK, ignore_errors=True)
    save_trunk(store.path / TRUNK, trunk)


def _changed(store: Store) -> StoreError:
    return StoreError(
        f"{store.manifest.source.location} no longer holds the weights that {store.path} was made from. "
        "Remove the store with `colibri models --remove`, and import the model again."
    )
