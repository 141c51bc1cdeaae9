"""Tables, with a family that adds the rows of two hashed n-grams to each token's embedding."""

import json
from dataclasses import dataclass, replace

import gguf
import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import colibri_jax
from colibri_jax.errors import ModelError, StoreError
from colibri_jax.models.registry import FAMILIES
from colibri_jax.models.weights import Origin, Weight
from colibri_jax.store import tables
from colibri_jax.store.importing import building
from colibri_jax.store.importing.repair import find_damage, repair
from colibri_jax.store.locate import locate
from colibri_jax.store.progress import silent
from colibri_jax.store.readers.table_reader import TableReader
from tests.models import two_streams
from tests.models.checks import TOKENS, check_against_oracle
from tests.store.probes import ROOT

ROWS, COLUMNS = 1009, 96  # Some rows cross a page's edge.
VALUES = np.random.default_rng(1).standard_normal((ROWS, COLUMNS), np.float32)


@dataclass(frozen=True, kw_only=True)
class HashedConfig(two_streams.TwoStreamsConfig):
    ngram_tokens = 3


def weights(config):
    shape = ROWS, COLUMNS
    table = Weight(
        "ngrams", shape, "table", {"safetensors": (Origin("ngrams", shape), Origin("ngrams.shard_{}.weight", shape))}
    )
    for weight in table, *two_streams.weights(config):
        yield weight._replace(origins=dict.fromkeys(("safetensors", "gguf"), weight.origins["safetensors"]))


def embed(ops, config, params, vectors, tokens):
    rows = params["ngrams"][..., : config.width]
    return two_streams.embed(
        ops, config, params, ops.map(lambda x, a, b: x + a + b, vectors, *rows.swapaxes(0, 1)), tokens
    )


FAMILY = replace(
    two_streams.FAMILY,
    config_class=HashedConfig,
    config_from_hf=lambda fields: HashedConfig(**two_streams.SHAPE),
    config_from_gguf=lambda header: HashedConfig(**two_streams.SHAPE),
    weights=weights,
    pick_rows=lambda config, ngrams: {"ngrams": ngrams @ np.array([[1, 5], [31, 0], [0, 77]]) % ROWS},
    embed=embed,
)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "two_streams", FAMILY)
    monkeypatch.setitem(two_streams.SHAPE, "vocabulary", 300)
    monkeypatch.setattr(tables, "SEGMENT_BYTES", 16 * tables.PAGE_BYTES)
    (folder := tmp_path / "model").mkdir()
    shards = {f"ngrams.shard_{number}.weight": shard for number, shard in enumerate(np.array_split(VALUES, 11))}
    save_file(two_streams.save(folder) | shards, folder / "model.safetensors")
    return folder


def read(store, rows):
    values = np.empty((len(rows), COLUMNS), np.float32)
    TableReader(store, *store.outline.tables).read_into(values, np.array(rows))
    return values


def damage(store, segment):
    with store.arrays.chunk(segment).open("r+b") as file:
        file.seek(5000)
        file.write(b"rust")


def test_a_model_with_a_table_agrees_with_its_oracle_and_holds_none_of_it(folder):
    class Embedding:
        def __getitem__(self, tokens):
            ids, table = [-1, -1, *tokens], VALUES[:, :64]
            rows = [
                [(c + 31 * b) % ROWS, (5 * c + 77 * a) % ROWS] for a, b, c in zip(ids, ids[1:], ids[2:], strict=False)
            ]
            return tensors["embedding"][tokens] + table[np.array(rows)].sum(axis=1)

    tensors = load_file(folder / "model.safetensors")
    oracle = two_streams.oracle(tensors | {"embedding": Embedding()}, TOKENS)
    with colibri_jax.load(folder) as model:
        check_against_oracle(model, oracle, 1e-4)
        outline = model._engine.store.outline
        assert outline.table_bytes == VALUES.nbytes
        assert "table" not in {block.role for block in outline.blocks}
        pure = jax.jit(colibri_jax.forward)(model.params(), np.array(TOKENS))
    np.testing.assert_allclose(pure, oracle, atol=1e-4)


def test_an_interrupted_import_resumes_and_quantizes_over_stripes(folder, tmp_path, monkeypatch):
    filled, fill, colds = [], building.fill_block, (tmp_path / "a", tmp_path / "b")

    def fill_once_in_vain(conversion, block, buffer):
        filled.append(block.index)
        if filled.count(block.index) == 1 and block is conversion.outline.segments[-1]:
            raise KeyboardInterrupt
        fill(conversion, block, buffer)

    monkeypatch.setattr(building, "fill_block", fill_once_in_vain)
    monkeypatch.setattr("colibri_jax.store.importing.block_writer.WINDOW_BLOCKS", 1)
    monkeypatch.setattr(tables, "SEGMENT_BYTES", 4 * tables.PAGE_BYTES)
    with pytest.raises(KeyboardInterrupt):
        locate(folder, colds, "q8_0").open()
    store = locate(folder, colds, "q8_0").open()
    segments, rows = store.outline.segments, np.random.default_rng(0).integers(ROWS, size=3000)
    assert filled.count(segments[0].index) == 1
    assert {store.arrays.disks[segment.index] for segment in segments} == {0, 1}
    assert json.loads((store.path / "manifest.json").read_text())["tables"][0]["encoding"] == "q8_0"
    np.testing.assert_allclose(read(store, rows), VALUES[rows], atol=0.02)


def test_a_damaged_row_is_refused_found_and_repaired(folder, tmp_path):
    store = locate(folder, tmp_path / "cold").open()
    damage(store, segment := store.outline.segments[2])
    with pytest.raises(StoreError, match=r"ngrams rows from 340.*checksum.*--repair"):
        read(store, range(ROWS))
    found = find_damage(store, True, silent)
    assert found.blocks == [segment]
    repair(store, found, silent)
    np.testing.assert_array_equal(read(store, range(ROWS)), VALUES)


def test_a_damaged_row_comes_from_the_mirror(folder, tmp_path, caplog):
    store = locate(folder, (tmp_path / "a", tmp_path / "b"), mirror=True).open()
    damage(store, store.outline.segments[1])
    np.testing.assert_array_equal(read(store, range(ROWS)), VALUES)
    assert "was read instead" in caplog.text


def test_a_quantized_table_is_read_in_place_until_its_gguf_changes(folder, tmp_path):
    kind, writer = gguf.GGMLQuantizationType.Q4_1, gguf.GGUFWriter(path := tmp_path / "model.gguf", "two_streams")
    for name, values in two_streams.save(folder).items():
        writer.add_tensor(name, values)
    writer.add_tensor("ngrams", encoded := gguf.quantize(VALUES, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    store = locate(path, tmp_path / "cold", in_place=True).open()
    assert not any(store.path.glob("blocks-*/*/c.*"))
    assert not find_damage(store, True, silent).labels
    np.testing.assert_array_equal(read(store, range(ROWS)), gguf.dequantize(encoded, kind))
    with path.open("ab") as file:
        file.write(b"more")
    with pytest.raises(StoreError, match="has changed since the model was loaded"):
        read(store, [5])


def test_fp8_shards_are_multiplied_by_their_one_scale(folder, tmp_path):
    tensors = load_file(path := folder / "model.safetensors")
    tensors |= {name: each.astype(ml_dtypes.float8_e4m3fn) for name, each in tensors.items() if ".shard_" in name}
    save_file(tensors | {"ngrams.weight_scale": np.float32([0.25])}, path)
    found = read(locate(folder, tmp_path / "cold").open(), range(ROWS))
    np.testing.assert_array_equal(found, VALUES.astype(ml_dtypes.float8_e4m3fn).astype(np.float32) / 4)


def test_the_committed_version_4_store_holds_its_table():
    store = locate(ROOT / "checkpoints/tiny-v4").open()
    (table,) = store.outline.tables
    values = np.empty((table.rows, table.columns), np.float32)
    TableReader(store, table).read_into(values, np.arange(table.rows))
    # Each value of the checkpoint that it was imported from was its own index.
    np.testing.assert_array_equal(values.ravel(), np.arange(table.rows * table.columns))
    assert not find_damage(store, True, silent).labels


def test_a_missing_shard_is_named(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["ngrams.shard_4.weight"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(
        ModelError, match=r"917 rows in the 10 shards from ngrams\.shard_0\.weight to number 10; .* 1009"
    ):
        locate(folder)
