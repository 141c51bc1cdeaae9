"""The format of checkpoints/README.md, and what damage to it does."""

import json
import shutil
import time
from dataclasses import replace

import numpy as np
import pytest
import tensorstore as ts
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from colibri_jax.errors import StoreError
from colibri_jax.store.locate import locate
from colibri_jax.store.manifest import read_manifest, write_manifest
from colibri_jax.store.readers.registry import READERS
from colibri_jax.store.store import Store
from tests.store.probes import ROOT, flip, stored_weights

TINY_V1 = ROOT / "checkpoints/tiny-v1"


def rewrite_manifest(folder, change):
    values = json.loads((folder / "manifest.json").read_text())
    del values["colibri_jax_store"]
    change(values)
    body = json.dumps(values)[1:]
    checksum = xxhash.xxh3_64_hexdigest(body.encode())
    (folder / "manifest.json").write_text(f'{{"colibri_jax_store": "{checksum}",\n{body}')


@pytest.mark.parametrize("reader", READERS)
def test_the_committed_version_1_store_opens_and_holds_its_weights(reader):
    store = locate(TINY_V1, None, None).open()
    weights = stored_weights(store, reader)
    assert store.outline.family.model_type == "granitemoe"
    assert {path: array.shape for path, array in weights.items()} == {
        weight.path: weight.shape for weight in store.outline.family.weights(store.outline.config)
    }
    # The sum of squares over the GGUF that it was imported from, by the gguf package.
    assert sum(np.square(array, dtype=np.float64).sum() for array in weights.values()) == pytest.approx(
        2711.272192, abs=1e-5
    )
    assert store.text().stop_ids == (0,)


def test_plain_tensorstore_finds_each_block_where_the_page_says(store):
    manifest, rows = json.loads((store.path / "manifest.json").read_text()), {}
    for (*_, layout), checksum in zip(manifest["blocks"], manifest["block_checksums"], strict=True):
        nbytes = manifest["layouts"][layout]["nbytes"]
        rows[nbytes] = rows.get(nbytes, -1) + 1
        array = ts.open({"driver": "zarr3", "kvstore": f"file://{store.path}/blocks-{manifest['digest']}/{nbytes}/"})
        assert xxhash.xxh3_64_hexdigest(array.result()[rows[nbytes]].read().result()) == checksum


@given(data=st.data())
def test_any_flipped_byte_in_the_manifest_is_noticed(original_store, tmp_path_factory, data):
    folder = tmp_path_factory.getbasetemp() / "flipped"
    (folder / "blocks-0").mkdir(parents=True, exist_ok=True)
    path = shutil.copy(original_store.path / "manifest.json", folder / "manifest.json")
    flip(path, data.draw(st.integers(0, 45) | st.integers(0, path.stat().st_size - 1)))
    with pytest.raises(StoreError, match=r"manifest\.json does not match its checksum"):
        Store(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda values: values.update(version=5), "format version 5.*Upgrade"),
        (lambda values: values.update(digest="x/../../y"), "not a plain name"),
        (lambda values: values["trunk"].update({"../x": [1]}), "not a plain name"),
        (lambda values: values["layouts"][0].update(nbytes=4096), "parts do not fit"),
        (lambda values: values["block_checksums"].pop(), "checksums are missing"),
        (lambda values: values.pop("config"), "malformed"),
    ],
)
def test_a_manifest_with_a_true_checksum_is_still_checked(store, change, message):
    rewrite_manifest(store.path, change)
    with pytest.raises(StoreError, match=message):
        Store(store.path)


@pytest.mark.parametrize("damage", [lambda path: flip(path, 9), lambda path: path.unlink()], ids=["flip", "delete"])
@pytest.mark.parametrize(
    ("pattern", "read", "named"),
    [
        ("trunk/layers.1.router/c*/*/*", Store.read_trunk, "layers.1.router"),
        ("trunk/output_norm/zarr.json", Store.read_trunk, "output_norm"),
        ("tokenizer.json", Store.text, "tokenizer.json"),
    ],
)
def test_damage_to_the_trunk_or_the_tokenizer_is_named(store, damage, pattern, read, named):
    (path,) = store.path.glob(pattern)
    damage(path)
    with pytest.raises(StoreError, match=f"{named}.* damaged"):
        read(store)


def test_trunk_arrays_are_aligned_for_jax(store):
    assert {array.ctypes.data % 64 for array in store.read_trunk().values()} == {0}


def test_twenty_thousand_blocks_open_quickly_and_share_their_parts(store):
    manifest, expert = store.manifest, store.outline.blocks[-1]
    blocks = tuple(replace(expert, index=index, layer=index // 250, expert=index % 250) for index in range(20_000))
    outline = replace(manifest.outline, blocks=blocks)
    write_manifest(store.path, replace(manifest, outline=outline, block_checksums=("0" * 16,) * len(blocks)))
    start = time.process_time()
    loaded = read_manifest(store.path).outline.blocks
    assert time.process_time() - start < 1
    assert loaded == blocks
    assert len({id(block.parts) for block in loaded}) == 1
    assert (store.path / "manifest.json").stat().st_size < 50 * len(blocks)
