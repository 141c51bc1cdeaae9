import errno
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import gguf
import pytest

from colibri_jax.errors import StoreError
from colibri_jax.machine.disk import describe_disk
from colibri_jax.store.extents import Extent, aligned_zeros, lay_out
from colibri_jax.store.files import forget_tree
from colibri_jax.store.importing.block_writer import BlockWriter
from colibri_jax.store.locate import locate
from colibri_jax.store.manifest import write_manifest
from colibri_jax.store.progress import silent
from colibri_jax.store.readers import direct_reader
from colibri_jax.store.readers.direct_reader import DirectReader
from colibri_jax.store.readers.registry import READERS, open_reader
from colibri_jax.store.store import Store
from tests.store.probes import cached_bytes, flip, read_block

every_reader = pytest.mark.parametrize("name", READERS)


@pytest.fixture
def refuse_o_direct(monkeypatch):
    true_open = os.open

    def picky_open(path, flags, *args, **kwargs):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return true_open(path, flags, *args, **kwargs)

    return lambda: monkeypatch.setattr(os, "open", picky_open)


@pytest.fixture
def on_a_disk(tmp_path):
    if describe_disk(tmp_path).filesystem == "tmpfs":
        pytest.skip("On tmpfs the page cache is the file.")


def chunks(store):
    return [store.extents(block.index)[0].path for block in store.outline.blocks]


def descriptors_into(store):
    """Other threads open and close files of their own meanwhile."""
    count = 0
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            count += link.readlink().is_relative_to(store.path.resolve())
    return count


@every_reader
def test_pieces_fill_slots_from_many_threads_and_can_be_repeated(store, name, monkeypatch):
    monkeypatch.setattr(direct_reader, "PIECE_BYTES", 8192)
    reader, open_before = open_reader(name, store), descriptors_into(store)
    slots = [aligned_zeros(block.nbytes) for block in store.outline.blocks]
    pieces = [piece for index, slot in enumerate(slots) for piece in reader.pieces(index, slot)]
    assert sum(piece.nbytes for piece in pieces) == store.outline.block_bytes
    for _ in range(2):
        for slot in slots:
            slot[:] = 0xAA
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda piece: piece.read(), reversed(pieces)))
        assert [slot.tobytes() for slot in slots] == [path.read_bytes() for path in chunks(store)]
    assert descriptors_into(store) <= open_before
    with chunks(store)[0].open("rb"):
        assert descriptors_into(store) > 0


@every_reader
@pytest.mark.parametrize("length", [None, 0, 4096, 5000], ids=["deleted", "empty", "a page", "odd"])
def test_a_deleted_or_short_chunk_is_an_os_error_naming_the_file(store, name, length):
    path = chunks(store)[0]
    path.unlink() if length is None else os.truncate(path, length)
    reader = open_reader(name, store)
    with pytest.raises(OSError, match=str(path)):
        read_block(reader, store.outline.blocks[0])


@every_reader
def test_a_flipped_byte_is_caught_by_name(store, name):
    block = next(block for block in store.outline.blocks if (block.layer, block.expert) == (1, 4))
    flip(path := chunks(store)[block.index], 1234)
    with pytest.raises(StoreError, match=f"layer 1, expert 4.* {path} .* import"):
        store.verify(block.index, read_block(open_reader(name, store), block).data)


@every_reader
def test_a_block_of_zeros_is_not_a_missing_one(store, name):
    manifest = store.manifest
    checksums = BlockWriter(store.path, manifest.digest, store.outline, "import", silent).write(lambda *_: None)
    write_manifest(store.path, replace(manifest, block_checksums=checksums))
    assert not read_block(open_reader(name, Store(store.path)), store.outline.blocks[0]).any()


@pytest.mark.parametrize("name", ["direct", "tensorstore", "buffered"])
def test_reading_leaves_no_page_cache(store, name, refuse_o_direct, on_a_disk):
    assert cached_bytes(*chunks(store)) > 0
    forget_tree(store.path, sync=True)
    if name == "buffered":
        refuse_o_direct()
    reader = open_reader(name.replace("buffered", "direct"), store)
    for block in store.outline.blocks:
        read_block(reader, block)
    assert cached_bytes(*chunks(store)) == 0


def test_importing_leaves_no_page_cache(models, cold, on_a_disk):
    forget_tree(models, sync=True)
    store = locate(models / "moe.gguf", cold, None).open()
    assert cached_bytes(*chunks(store)) == 0
    assert cached_bytes(models / "moe.gguf") < (models / "moe.gguf").stat().st_size / 8


@pytest.mark.parametrize("direct", [True, False])
def test_three_unaligned_extents_of_a_gguf_land_at_their_offsets(originals, monkeypatch, refuse_o_direct, direct):
    monkeypatch.setattr(direct_reader, "PIECE_BYTES", 16384)
    if not direct:
        refuse_o_direct()
    path = originals / "moe.gguf"
    *others, last = gguf.GGUFReader(path).tensors  # Rounding the last outward reaches past the end of the file.
    tensors = [*[tensor for tensor in others if "exps" in tensor.name][:2], last]
    extents = [Extent(path, tensor.data_offset, tensor.n_bytes) for tensor in tensors]
    assert all(extent.offset % 4096 for extent in extents)

    layout = lay_out(extents)
    slot = aligned_zeros(layout.nbytes)
    pieces = DirectReader(lambda index: extents).pieces(0, slot)
    assert len(pieces) > 3
    for piece in pieces:
        assert piece.nbytes <= 16384
        piece.read()
    for tensor, offset in zip(tensors, layout.data_offsets, strict=True):
        assert slot[offset:][: tensor.n_bytes].tobytes() == tensor.data.tobytes()


def test_pieces_are_of_about_equal_size(tmp_path):
    nbytes = direct_reader.PIECE_BYTES + 8192
    pieces = DirectReader(lambda index: [Extent(tmp_path / "f", 0, nbytes)]).pieces(0, aligned_zeros(nbytes))
    assert [piece.nbytes for piece in pieces] == [nbytes // 2] * 2


def test_a_file_system_that_refuses_o_direct_gets_one_warning(store, refuse_o_direct, caplog):
    refuse_o_direct()
    reader = open_reader("direct", store)
    assert reader.description == "direct (buffered)"
    for block in store.outline.blocks:
        store.verify(block.index, read_block(reader, block).data)
    assert ["refuses O_DIRECT" in message for message in caplog.messages] == [True]


def test_a_misaligned_slot_is_not_blamed_on_the_file_system(store):
    with pytest.raises(ValueError, match="aligned"):
        open_reader("direct", store).pieces(0, aligned_zeros(store.outline.blocks[0].nbytes + 64)[64:])
