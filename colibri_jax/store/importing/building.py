"""Fill a folder with a store: by importing a source, or by copying another store."""

import logging
import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from colibri_jax.errors import ModelError
from colibri_jax.machine.memory import trim_heap
from colibri_jax.notation.sizes import MIB, format_size
from colibri_jax.store.blocks import Block
from colibri_jax.store.disks.spread import Stripes
from colibri_jax.store.extents import Bytes, aligned_zeros
from colibri_jax.store.files import checksum, forget_tree, write_file
from colibri_jax.store.importing.block_writer import BlockWriter, writer_bytes
from colibri_jax.store.importing.conversion import Conversion, fill_block, trunk_arrays
from colibri_jax.store.importing.shards import Shards
from colibri_jax.store.in_place import Original, checksum_in_slot, find_places
from colibri_jax.store.manifest import (
    TOKENIZER,
    TRUNK,
    Identity,
    Manifest,
    TextEntry,
    digest_of,
    write_manifest,
)
from colibri_jax.store.outline import Outline
from colibri_jax.store.progress import Progress
from colibri_jax.store.readers.direct_reader import DirectReader
from colibri_jax.store.readers.failover import read_block
from colibri_jax.store.readers.registry import open_reader
from colibri_jax.store.sources.source import Source
from colibri_jax.store.store import Store
from colibri_jax.store.trunk import Trunk, save_trunk

log = logging.getLogger(__name__)

LIBRARY_BYTES = 72 * MIB  # Orbax, TensorStore and tokenizers, their threads, and the slices being converted.
COMPILER_BYTES = 128 * MIB  # XLA, when a trunk array has to be dequantized.
TOKENIZER_FACTOR = 30  # Memory while a tokenizer is built, for each byte of its JSON.
UNIGRAM_PIECE_BYTES = 600  # Besides that. XLM-RoBERTa's 250,002 pieces take 380 MiB in all.
MATRIX_BYTES = 1536  # Memory to match one matrix with its tensor. A large model has tens of thousands.
TRUNK_FACTOR = 4  # The arrays, Orbax's two copies and the page cache.


def import_bytes(conversion: Conversion) -> int:
    return import_bytes_of(conversion.outline, conversion.transposed_values, conversion.has_quantized_trunk)


def import_bytes_of(outline: Outline, transposed_values: int, has_quantized_trunk: bool) -> int:
    """A bound on what an import adds to the process. Its three steps follow one another."""
    block_bytes = writer_bytes(outline) + 4 * transposed_values
    text_bytes = TOKENIZER_FACTOR * outline.tokenizer_bytes + UNIGRAM_PIECE_BYTES * outline.unigram_pieces
    steps = (text_bytes, TRUNK_FACTOR * outline.trunk_bytes, block_bytes)
    compiler_bytes = COMPILER_BYTES if has_quantized_trunk else 0
    # A matrix that is cut over several blocks counts once, by its first part.
    matrix_count = sum(count for block, count in outline.kinds for part in block.parts if not part.first_row)
    record_count = matrix_count + len(outline.tables) + len(outline.segments)
    return LIBRARY_BYTES + MATRIX_BYTES * record_count + max(steps) + compiler_bytes


def copy_bytes(outline: Outline) -> int:
    """The same for a copy, which builds no tokenizer but reads each block into a slot first."""
    slot_bytes = max(block.nbytes for block in outline.stored_blocks)
    steps = (6 * outline.tokenizer_bytes, TRUNK_FACTOR * outline.trunk_bytes, writer_bytes(outline) + slot_bytes)
    return LIBRARY_BYTES + max(steps)


def import_into(
    folder: Path,
    source: Source,
    conversion: Conversion,
    identity: Identity,
    progress: Progress,
    shards: Shards | None = None,
    stripes: Stripes | None = None,
) -> None:
    """With `shards`, the source's files are fetched as they are needed."""
    outline = conversion.outline
    digest = digest_of(identity, outline)
    writer = BlockWriter(folder, digest, outline, "import", progress, stripes)
    places, copied = find_places(conversion), format_size(outline.stored_bytes - outline.in_place_bytes)
    if places:
        message = "Reading %s once for its checksums, to run it in place. %s gets the trunk and %s of blocks."
        log.info(message, outline.name, folder.with_suffix(""), copied)
    else:
        log.info("Importing %s (%s) into %s.", outline.name, copied, folder.with_suffix(""))
    for notice in conversion.notices:
        log.warning("%s", notice)
    # The blocks come last, so that a tokenizer that is refused costs no wait.
    text, tokenizer_bytes = _import_text(folder, source)
    trim_heap()
    trunk_checksums = _import_trunk(
        folder, shards.pass_through(conversion, writer) if shards else trunk_arrays(conversion)
    )
    trim_heap()
    checksums: dict[int, str] = {}  # By block.
    if places:
        checksums.update(_checksums_in_place(Original(folder, places, identity.files), outline, progress))
    written = [block.index for block in outline.stored_blocks if not block.in_place]
    checksums.update(zip(written, writer.write(partial(fill_block, conversion)), strict=True))
    block_checksums = tuple(checksums[block.index] for block in outline.stored_blocks)
    outline = replace(outline, tokenizer_bytes=tokenizer_bytes)
    manifest = Manifest(identity, digest, outline, block_checksums, trunk_checksums, text, places, stripes)
    write_manifest(folder, manifest)


def copy_into(folder: Path, store: Store, progress: Progress, stripes: Stripes | None = None) -> None:
    """Every byte is verified as it is read; the trunk, which is copied as files, again where it lands."""
    outline, reader = store.outline, open_reader("direct", store)
    writer = BlockWriter(folder, store.manifest.digest, outline, "copy", progress, stripes)
    log.info("Copying %s (%s) to %s.", store.path, format_size(outline.stored_bytes), folder.with_suffix(""))

    def fill(block: Block, buffer: Bytes) -> None:
        slot = aligned_zeros(block.nbytes)
        read_block(store, reader, block.index, slot)
        buffer[:] = slot

    if text := store.text():
        write_file(folder / TOKENIZER, text.tokenizer_json.encode())
    del text
    if store.mirrors:  # Its own files may be the damaged ones.
        save_trunk(folder / TRUNK, store.read_trunk())
    else:
        store.read_trunk()  # Only to verify it.
        _copy_files(store.path / TRUNK, folder / TRUNK)
    writer.write(fill)
    write_manifest(folder, replace(store.manifest, stripes=stripes))
    Store(folder).read_trunk()


def _import_text(folder: Path, source: Source) -> tuple[TextEntry | None, int]:
    if (text := source.read_text()) is None:
        return None, 0
    tokenizer = text.tokenizer_json.encode()
    write_file(folder / TOKENIZER, tokenizer)
    special_tokens, stop_ids = dict(text.special_tokens), list(text.stop_ids)
    entry = TextEntry(checksum(tokenizer), text.chat_template, special_tokens, stop_ids, text.sampling)
    return entry, len(tokenizer)


def _checksums_in_place(original: Original, outline: Outline, progress: Progress) -> Iterator[tuple[int, str]]:
    blocks = [block for block in outline.stored_blocks if block.in_place]
    reader = DirectReader(lambda index: original.extents(blocks[index]))
    slot, done, total = aligned_zeros(max(block.nbytes for block in blocks)), 0, outline.in_place_bytes
    for index, block in enumerate(blocks):
        try:
            for piece in reader.pieces(index, slot):
                piece.read()
        except OSError as error:
            raise ModelError(f"Cannot read {error.filename}: {error.strerror}. Check the file.") from error
        yield block.index, checksum_in_slot(original.extents(block), slot.data)
        done += block.nbytes
        progress("checksum", done, total)


def _import_trunk(folder: Path, trunk: Trunk) -> dict[str, str]:
    save_trunk(folder / TRUNK, trunk)
    return {path: checksum(array.data) for path, array in trunk.items()}


def _copy_files(original: Path, copy: Path) -> None:
    """Contents only: `copytree` would carry over read-only modes, and hides a full disk in an error of its own."""
    for path in original.rglob("*"):
        if path.is_file():
            target = copy / path.relative_to(original)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)
    forget_tree(original)
    forget_tree(copy, sync=True)
