"""Stores are reused, renewed, resumed and copied, and appear whole or not at all."""

import errno
import logging
import os
import resource
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import filelock
import pytest

from colibri_jax.errors import ModelError, StoreError
from colibri_jax.machine.disk import describe_disk
from colibri_jax.store.importing import building, staging
from colibri_jax.store.locate import locate
from colibri_jax.store.readers.registry import open_reader
from tests import tiny
from tests.store.probes import contents, edit_json, flip, python, read_block, stored_weights


class Interrupted(Exception):
    pass


def interrupt(located):
    def progress(stage, done, total):
        if done > total / 2:
            raise Interrupted

    with pytest.raises(Interrupted):
        located.open(progress)


@pytest.fixture
def filled(monkeypatch):
    """The index of each block that is converted from now on."""
    indices, fill = [], building.fill_block
    monkeypatch.setattr(building, "fill_block", lambda *args: indices.append(args[1].index) or fill(*args))
    return indices


def test_a_warm_store_opens_without_heavy_imports(originals, original_store):
    code = """
from colibri_jax.store.readers.registry import open_reader
located = locate(args[0], Path(args[1]), None)
store = located.open()
store.read_trunk(), store.text(), open_reader("direct", store)
print(located.import_bytes, *{"orbax", "gguf", "safetensors", "huggingface_hub"} & set(sys.modules))
"""
    assert python(code, originals / "moe.gguf", original_store.path.parent).communicate() == ("0\n", "")


def test_an_import_stays_within_its_bound_and_says_nothing(tmp_path, cold):
    shape = {"hidden_size": 512, "intermediate_size": 1024, "num_local_experts": 32, "num_attention_heads": 8}
    tiny.save_hf(tmp_path / "large", "granitemoe", dtype="bfloat16", **shape)
    code = """
import logging
from colibri_jax.machine.memory import peak_rss_bytes, rss_bytes
located = locate(args[0], Path(args[1]), None)
before = rss_bytes()
located.open()
print(peak_rss_bytes() - before, located.import_bytes, located.outline.block_bytes, len(logging.root.handlers))
"""
    output, errors = python(code, tmp_path / "large", cold).communicate()
    added, bound, model, handlers = map(int, output.split())
    assert added < bound < model * 0.6
    assert (errors, handlers) == ("", 0)


def test_the_default_cold_folder_is_the_users_cache(models, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert locate(models / "moe", None, None).path.parent == tmp_path / "cache/colibri_jax"


def test_a_changed_source_is_imported_again_and_old_readers_fail_loudly(models, cold, caplog):
    old = locate(models / "moe.gguf", cold, None).open()
    tiny.save_gguf(models / "moe", models / "moe.gguf", lambda name: "q4_0")
    new = locate(models / "moe.gguf", cold, None).open()
    assert "has changed" in caplog.text
    assert new.outline.blocks[0].parts[0].packing.encoding == "q4_0"
    assert [path for path in cold.iterdir() if path.is_dir()] == [old.path]
    with pytest.raises(FileNotFoundError):
        read_block(open_reader("direct", old), old.outline.blocks[0])


def test_a_change_to_any_file_that_matters_is_noticed(models, cold):
    folder, weights = models / "moe", models / "moe/model.safetensors"
    locate(folder, cold, None).open()
    (folder / "README.md").write_text("notes")
    assert locate(folder, cold, None).import_bytes == 0

    status = weights.stat()
    flip(weights, status.st_size // 2)
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert locate(folder, cold, None).import_bytes > 0
    flip(weights, status.st_size // 2)
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert locate(folder, cold, None).import_bytes == 0

    edit_json(folder / "generation_config.json", eos_token_id=[0, 1])
    assert locate(folder, cold, None).open().text().stop_ids == (0, 1)


def test_a_source_that_changes_during_the_import_gives_no_store(models, cold):
    located = locate(models / "moe.gguf", cold, None)
    with pytest.raises(ModelError, match="changed during the import"):
        located.open(lambda *_: os.utime(models / "moe.gguf", (1, 1)))
    assert not located.path.exists()


def test_a_deleted_source_points_to_its_store(models, cold):
    store = locate(models / "moe.gguf", cold, None).open()
    (models / "moe.gguf").unlink()
    with pytest.raises(ModelError, match=f"pass {store.path}"):
        locate(models / "moe.gguf", cold, None)


def test_an_import_resumes_after_a_kill_and_distrusts_a_torn_block(originals, original_store, cold, filled):
    code = (
        "locate(args[0], Path(args[1]), None).open(lambda _, done, total: done > total / 2 and os.kill(os.getpid(), 9))"
    )
    process = python(code, originals / "moe.gguf", cold)
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    located = locate(originals / "moe.gguf", cold, None)
    assert not located.path.exists()
    (partial,) = cold.glob("*.partial")
    flip(partial / original_store.extents(2)[0].path.relative_to(original_store.path), 77)

    store = located.open()
    assert filled[0] == 2
    assert len(filled) <= len(store.outline.blocks) // 2 + 1
    assert store.manifest.block_checksums == original_store.manifest.block_checksums
    assert stored_weights(store)
    assert contents(store.arrays.folder).keys() == contents(original_store.arrays.folder).keys()


def test_a_resume_keeps_nothing_of_another_source(models, cold, filled):
    interrupt(locate(models / "moe", cold, None))
    tiny.save_hf(models / "moe", "granitemoe", dtype="bfloat16", seed=1)
    filled.clear()
    store = locate(models / "moe", cold, None).open()
    assert len(filled) == len(store.outline.blocks)
    assert len(list(store.path.glob("blocks-*"))) == 1


def test_of_two_processes_that_start_at_once_one_imports(originals, cold):
    code = (
        "stages = set(); locate(args[0], Path(args[1]), None).open(lambda stage, *_: stages.add(stage)); print(*stages)"
    )
    cold.mkdir()
    with filelock.FileLock(f"{locate(originals / 'moe', cold, None).path}.lock"):
        processes = [python(code, originals / "moe", cold) for _ in range(2)]
        for process in processes:
            assert "Waiting for another process" in process.stderr.readline()
    assert sorted(process.communicate() for process in processes) == [("\n", ""), ("import\n", "")]
    assert stored_weights(locate(originals / "moe", cold, None).open())


def test_too_little_space_is_refused_before_any_block(originals, cold, monkeypatch, filled):
    monkeypatch.setattr(staging, "describe_disk", lambda path: replace(describe_disk(path), free_bytes=200 * 1024))
    with pytest.raises(StoreError, match=r"has 200 KiB free; the store needs 1\.\d+ MiB"):
        locate(originals / "moe", cold, None).open()
    assert not filled


def test_a_disk_that_fills_up_is_explained_and_the_import_resumes(originals, cold, monkeypatch, caplog):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    located = locate(originals / "moe", cold, None)
    with monkeypatch.context() as patch:
        patch.setattr(os, "posix_fallocate", full)
        with pytest.raises(StoreError, match="is full"):
            located.open()
    assert not located.path.exists()
    interrupt(located)
    with caplog.at_level(logging.INFO, "colibri_jax"):
        assert stored_weights(located.open())
    assert "Resuming" in caplog.text


def test_a_block_that_cannot_be_written_gives_the_systems_reason(originals, cold):
    located, limits = locate(originals / "moe", cold, None), resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with pytest.raises(StoreError, match="File too large"):
            located.open(lambda *_: resource.setrlimit(resource.RLIMIT_FSIZE, (8192, limits[1])))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert stored_weights(located.open())


@pytest.mark.parametrize("below", ["", "deeper"])
def test_an_unwritable_cold_folder_is_explained(originals, cold, below):
    cold.write_text("a file")
    with pytest.raises(StoreError, match=f"Cannot write to cold_dir {cold}"):
        locate(originals / "moe", cold / below, None).open()
    assert cold.read_text() == "a file"


def test_a_store_stays_where_it_is_unless_another_cold_folder_is_given(store, cold):
    assert locate(store.path, None, None).path == locate(store.path, store.path.parent, None).path == store.path
    before, stages = contents(store.path), set()
    copy = locate(store.path, cold, None).open(lambda stage, *_: stages.add(stage))
    assert (copy.path.parent, stages) == (cold, {"copy"})
    assert locate(store.path, cold, None).import_bytes == 0
    assert contents(store.path) == before

    shutil.rmtree(store.path)
    assert {path: data for path, (data, _) in contents(copy.path).items()} == {
        path: data for path, (data, _) in before.items()
    }


@pytest.mark.parametrize("damage", [lambda path: flip(path, 5), Path.unlink], ids=["flip", "delete"])
def test_a_damaged_store_is_not_copied(store, cold, damage):
    damage(store.extents(3)[0].path)
    located = locate(store.path, cold, None)
    with pytest.raises(StoreError, match=f"block 3 .*{store.path}"):
        located.open()
    assert not located.path.exists()


@pytest.mark.parametrize("name", ["my\u3000model.gguf", "caf\udce9.gguf"], ids=["a wide space", "not UTF-8"])
def test_a_store_opens_by_its_path_whatever_its_source_was_called(moe, tmp_path, name):
    store = locate(shutil.copy(moe, tmp_path / name), tmp_path / "cold").open()
    assert locate(store.path).outline.name == name
