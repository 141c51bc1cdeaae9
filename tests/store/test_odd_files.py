"""Pipes, devices and huge files where a small file belongs, and paths that are not UTF-8."""

import os
import shutil
import signal

import pytest

import colibri_jax
from colibri_jax import ModelError, RecordError, SettingsError, StoreError
from colibri_jax.notation.sizes import MIB
from colibri_jax.store.locate import locate
from colibri_jax.store.readers.registry import READERS, open_reader
from colibri_jax.store.records import history
from colibri_jax.store.records.prefix_cache import PrefixCache
from colibri_jax.store.records.routing import read_routing
from colibri_jax.store.store import Store

REFUSED = "not a regular file|larger than"


def pipe(path):
    path.unlink(missing_ok=True)
    os.mkfifo(path)


def device(path):
    path.unlink(missing_ok=True)
    path.symlink_to(os.devnull)


def huge(path):
    os.truncate(path, 257 * MIB)


@pytest.fixture(autouse=True)
def no_hang():
    earlier = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("It waits for a pipe."))
    signal.alarm(120)
    yield
    signal.alarm(0)
    signal.signal(signal.SIGALRM, earlier)


@pytest.mark.parametrize("spoil", [pipe, device, huge])
@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "model.safetensors.index.json"])
def test_in_a_models_folder(models, cold, name, spoil):
    (models / "llama/consolidated.safetensors").touch()  # So that only the index tells which shards count.
    spoil(models / "llama" / name)
    with pytest.raises(ModelError, match=f"{name}.*({REFUSED})"):
        locate(models / "llama", cold).open()


def test_a_pipe_for_the_weights(models, cold):
    pipe(models / "moe/model.safetensors")
    with pytest.raises(ModelError, match=REFUSED):
        locate(models / "moe", cold)


@pytest.mark.parametrize("spoil", [pipe, device, huge])
@pytest.mark.parametrize(
    "name", ["manifest.json", "tokenizer.json", "trunk/output_norm/zarr.json", "trunk/output_norm/c/0"]
)
def test_in_a_store(store, name, spoil):
    spoil(store.path / name)
    with pytest.raises(StoreError, match=REFUSED):
        opened = Store(store.path)
        opened.text(), opened.read_trunk()


@pytest.mark.parametrize("name", READERS)
def test_a_pipe_for_a_block(store, name):
    pipe(store.extents(0)[0].path)
    assert open_reader(name, store).spans(0) == []
    with pytest.raises(StoreError, match=REFUSED):
        colibri_jax.load(store.path, reader=name, hot_layers=0).generate("a", max_tokens=1)


@pytest.mark.parametrize("spoil", [pipe, huge])
def test_a_page_is_discarded_and_a_routing_record_ignored(store, tmp_path, caplog, spoil):
    cache = PrefixCache(tmp_path / "s", "model", 8, MIB)
    cache.put([1], lambda index: [memoryview(bytes(8))])
    spoil(*cache.folder.glob("*.kv"))
    assert cache.read(cache.find([1])[0].key) is None
    assert "It is" in caplog.text
    cache.close()
    pipe(tmp_path / "s" / f"{32 * '0'}.kv")
    PrefixCache(tmp_path / "s", "model", 8, MIB).close()
    pipe(path := tmp_path / "a.routing")
    assert read_routing(path, store.outline) is None


def test_a_history_past_the_limit_is_neither_read_nor_written_nor_lost(tmp_path, monkeypatch):
    history.write_history(tmp_path, messages := [{"role": "user", "content": "a" * 100}])
    with monkeypatch.context() as patch:
        patch.setattr(history, "MAX_BYTES", 100)
        with pytest.raises(RecordError, match="larger than 100 B"):
            history.read_history(tmp_path)
        with pytest.raises(RecordError, match="larger than 100 B"):
            history.write_history(tmp_path, 2 * messages)
    assert history.read_history(tmp_path) == messages


def test_a_raw_surrogate_in_json_is_damage(models, cold):
    (models / "moe/tokenizer_config.json").write_bytes(b'{"bos_token": "\xed\xa0\x80"}')
    with pytest.raises(ModelError, match=r"tokenizer_config\.json is damaged"):
        locate(models / "moe", cold).open()


def test_a_path_that_tensorstore_cannot_take_is_refused(originals, store, tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    with pytest.raises(SettingsError, match="UTF-8"):
        locate(originals / "moe.gguf", folder).open()
    with pytest.raises(SettingsError, match="UTF-8"):
        colibri_jax.load(shutil.copytree(store.path, folder))
    in_place = locate(shutil.copy(originals / "moe.gguf", folder), tmp_path / "cold", in_place=True).open()
    with pytest.raises(SettingsError, match="UTF-8"):
        open_reader("tensorstore", in_place)
