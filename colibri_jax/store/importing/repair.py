"""Find what is damaged in a store, and make just that again from its source."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from colibri_jax.errors import ColibriError, ModelError, StoreError
from colibri_jax.models.drafting.predictors import is_predictor
from colibri_jax.models.stacks.registry import is_tower
from colibri_jax.models.stacks.stack import StackConfig
from colibri_jax.store.blocks import Block
from colibri_jax.store.download.remote import fetch_tokenizer, fetch_trunk
from colibri_jax.store.extents import aligned_zeros
from colibri_jax.store.files import checksum, write_file
from colibri_jax.store.importing.conversion import fill_block, plan_conversion
from colibri_jax.store.importing.shards import Item, Shards
from colibri_jax.store.importing.staging import DOWNLOAD, writing
from colibri_jax.store.in_place import leave_in_place
from colibri_jax.store.locating.assembled import Gathering
from colibri_jax.store.manifest import TOKENIZER, TRUNK
from colibri_jax.store.progress import Progress
from colibri_jax.store.readers.direct_reader import DirectReader
from colibri_jax.store.readers.failover import read_block
from colibri_jax.store.readers.registry import open_reader
from colibri_jax.store.sources.from_gguf import gguf_files, gguf_source
from colibri_jax.store.sources.from_safetensors import folder_source
from colibri_jax.store.sources.language_models import read_like
from colibri_jax.store.sources.predictors import predictor_source
from colibri_jax.store.sources.source import Source
from colibri_jax.store.store import Store
from colibri_jax.store.trunk import Trunk, save_trunk
from colibri_jax.text.spec import TextSpec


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
    slot, blocks, done = aligned_zeros(max(block.nbytes for block in outline.stored_blocks)), [], 0

    def check(block: Block) -> None:
        if not block.in_place and store.arrays.chunk(block).stat().st_size != block.nbytes:
            raise StoreError("The file has another size.")
        if deep:
            for piece in reader.pieces(block.index, slot):
                piece.read()
            store.verify(block.index, slot[: block.nbytes].data)

    for block in outline.stored_blocks:
        if not store.is_unfetched(block.index) and _fails(check, block):
            blocks.append(block)
        done += block.nbytes
        progress("verify", done, outline.stored_bytes)
    metadata = any(_fails(store.arrays.open, disk) for disk in range(len(store.arrays.roots)))
    return Damage(blocks, metadata, _fails(store.read_trunk), _fails(store.text))


def require_original(store: Store, damage: Damage) -> None:
    """Blocks in place have no source to be made from again."""
    if lost := [block for block in damage.blocks if block.in_place]:
        more = f" and {len(lost) - 1} more" if len(lost) > 1 else ""
        raise StoreError(
            f"{store.extents(lost[0].index)[0].path} has changed or is damaged in {lost[0].label}{more}. "
            f"To go on, {store.cure(lost[0].index)}"
        )


def repair(store: Store, damage: Damage, progress: Progress, mirrored: Store | None = None) -> None:
    """Nothing is written unless it has the checksum that the manifest expects. Mirrors come before the source."""
    require_original(store, damage)
    with writing(store.path):
        if damage.metadata:
            for path in [path for folder in store.arrays.folders for path in folder.glob("*/zarr.json")]:
                path.unlink()
            store.arrays.create()
        if mirrored:
            damage = _copy_again(store, damage, mirrored)
        if not (damage.blocks or damage.trunk or damage.tokenizer):
            return
        if store.caches_url:
            _fetch_again(store, damage)
        else:
            try:
                _make_again(store, damage, progress)
            finally:
                shutil.rmtree(store.path / DOWNLOAD, ignore_errors=True)


def _copy_again(store: Store, damage: Damage, mirrored: Store) -> Damage:
    """Returns the damage that every mirror has."""
    reader = open_reader("direct", mirrored)

    def copy_block(block: Block) -> None:
        data = aligned_zeros(block.nbytes)
        read_block(mirrored, reader, block.index, data)
        _replace(store, store.arrays.chunk(block), data.data, store.manifest.block_checksums[block.index])

    return replace(
        damage,
        blocks=[block for block in damage.blocks if _fails(copy_block, block)],
        trunk=damage.trunk and _fails(lambda: _replace_trunk(store, mirrored.read_trunk())),
        tokenizer=damage.tokenizer and _fails(lambda: _replace_tokenizer(store, mirrored.text())),
    )


def _fetch_again(store: Store, damage: Damage) -> None:
    if not store.origin:
        raise ModelError(f"{store.path} is a cache. To repair it, pass {store.manifest.source.location} as the model.")
    for block in damage.blocks:
        store.fetch(block.index)
    if damage.trunk:
        shutil.rmtree(store.path / TRUNK, ignore_errors=True)
        fetch_trunk(store.path, store.origin, store.manifest)
    if damage.tokenizer:
        fetch_tokenizer(store.path, store.origin, store.manifest)


def _make_again(store: Store, damage: Damage, progress: Progress) -> None:
    source, shards = _source_of(store, progress)
    if is_predictor(store.outline.family):
        source = predictor_source(source)
    conversion = plan_conversion(source, store.manifest.source.quantize)
    if store.original:
        conversion = leave_in_place(conversion)
    if conversion.outline.stored_blocks != store.outline.stored_blocks:
        raise _changed(store)
    done, total, trunk = 0, sum(block.nbytes for block in damage.blocks), {}
    items: list[Item] = [*damage.blocks, *(store.outline.trunk if damage.trunk else ())]
    batches = shards.in_turn(conversion, items, total) if shards else [items]
    for item in chain.from_iterable(batches):
        if isinstance(item, str):  # The path of a trunk array.
            trunk[item] = conversion.trunk[item].array(store.outline.trunk[item])
            continue
        data = aligned_zeros(item.nbytes)
        fill_block(conversion, item, data)
        _replace(store, store.arrays.chunk(item), data.data, store.manifest.block_checksums[item.index])
        done += item.nbytes
        progress("repair", done, total)
    if damage.trunk:
        _replace_trunk(store, trunk)
    if damage.tokenizer:
        _replace_tokenizer(store, source.read_text())


def _fails(action: Callable[..., object], *arguments: object) -> bool:
    try:
        action(*arguments)
    except (OSError, StoreError):
        return True
    return False


def _source_of(store: Store, progress: Progress) -> tuple[Source, Shards | None]:
    """Of a model on the Hub, only the shards that hold the damaged parts are fetched."""
    location, config = store.manifest.source.location, store.outline.config
    try:
        if isinstance(config, StackConfig):
            gathering = Gathering(store.path / DOWNLOAD)
            read = gathering.tower if is_tower(store.outline.family) else gathering.pipeline
            return read(location), gathering.shards(progress)
        if (path := Path(location)).is_absolute():
            source = folder_source(path, path.name) if path.is_dir() else gguf_source(gguf_files(path))
            return read_like(source, config), None
        from colibri_jax.store.download import hub  # Imports huggingface_hub.

        remote = hub.find(location, store.path / DOWNLOAD)
        remote = replace(remote, source=read_like(remote.source, config))
        if not remote.shards:
            return hub.download(remote, store.path.parent, 0, progress)[0], None
        hub.download_text(remote)
        return remote.source, Shards(remote.shards, progress)
    except ColibriError as error:
        raise ModelError(f"A repair needs the model that the store was made from. {error}") from error


def _replace(store: Store, path: Path, data: bytes | memoryview, expected: str) -> None:
    if checksum(data) != expected:
        raise _changed(store)
    path.parent.mkdir(parents=True, exist_ok=True)
    repaired = path.with_name(f"{path.name}.repair")
    write_file(repaired, data)
    repaired.replace(path)


def _replace_tokenizer(store: Store, text: TextSpec | None) -> None:
    if entry := store.manifest.text:
        _replace(store, store.path / TOKENIZER, text.tokenizer_json.encode() if text else b"", entry.tokenizer_checksum)


def _replace_trunk(store: Store, trunk: Trunk) -> None:
    if {path: checksum(array.data) for path, array in trunk.items()} != store.manifest.trunk_checksums:
        raise _changed(store)
    shutil.rmtree(store.path / TRUNK, ignore_errors=True)
    save_trunk(store.path / TRUNK, trunk)


def _changed(store: Store) -> StoreError:
    return StoreError(
        f"{store.manifest.source.location} no longer holds the weights that {store.path} was made from. "
        "Remove the store with `colibri models --remove`, and import the model again."
    )
