"""What the store's tests look at, and the damage they do."""

import ctypes
import json
import mmap
import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np

from colibri_jax.formats.registry import ENCODINGS
from colibri_jax.store.extents import aligned_zeros
from colibri_jax.store.readers.registry import open_reader

ROOT = Path(__file__).parents[2]


def read_block(reader, block):
    slot = aligned_zeros(block.nbytes)
    slot[:] = 0xAA
    for piece in reader.pieces(block.index, slot):
        piece.read()
    return slot


def stored_weights(store, reader="direct"):
    """Every weight as float32 by path, each block verified, decoded from the format's page and by `gguf`."""
    reader, rows = open_reader(reader, store), {}
    for block in store.outline.blocks:
        slot = read_block(reader, block)
        store.verify(block.index, slot.data)
        for part in block.parts:
            owners = (("layers", block.layer), ("experts", block.expert))
            path = "".join(f"{kind}.{number}." for kind, number in owners if number is not None) + part.name
            assert part.first_row == sum(map(len, rows.setdefault(path, [])))
            rows[path].append(_decode(slot[part.offset :][: part.packing.nbytes], part.packing))
            slot[part.offset :][: part.packing.nbytes] = 0
        assert not slot.any(), "padding must be zeros"
    return {path: np.concatenate(parts) for path, parts in rows.items()} | store.read_trunk()


def _decode(data, packing):
    encoding = ENCODINGS[packing.encoding]
    groups = data.reshape(-1, packing.columns // encoding.group_weights, 16 * encoding.group_bytes)
    units = [unit for count, unit in encoding.fields for _ in range(count)]
    runs = np.split(groups, 16 * np.cumsum(units)[:-1], axis=-1)
    lanes = np.concatenate([run.reshape(*run.shape[:2], 16, -1) for run in runs], axis=-1)
    rows = np.ascontiguousarray(lanes.swapaxes(1, 2)).reshape(16 * len(groups), -1)
    assert not rows[packing.rows :].any()
    return gguf.dequantize(rows[: packing.rows], gguf.GGMLQuantizationType(encoding.ggml_type))


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def cached_bytes(*paths):
    """How much of these files is in the page cache, by the kernel's own account."""
    total = 0
    for path in paths:
        pages = np.zeros(-(-path.stat().st_size // mmap.PAGESIZE), np.uint8)
        mapped = np.memmap(path, mode="r")
        arguments = (
            ctypes.c_void_p(mapped.ctypes.data),
            ctypes.c_size_t(len(mapped)),
            pages.ctypes.data_as(ctypes.c_void_p),
        )
        assert ctypes.CDLL(None).mincore(*arguments) == 0
        total += np.count_nonzero(pages & 1) * mmap.PAGESIZE
    return total


def python(code, *arguments):
    """A fresh interpreter with `locate` and `Path` imported and the arguments in `args`."""
    preamble = (
        "import os, sys; from pathlib import Path; from colibri_jax.store.locate import locate; args = sys.argv[1:]"
    )
    command = [sys.executable, "-c", f"{preamble}\n{code}", *map(str, arguments)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    return subprocess.Popen(
        command, cwd=ROOT, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
