"""`colibri doctor` and `colibri models`."""

import json
import shutil
from types import SimpleNamespace

import pytest

from colibri_jax.cli import doctor, process
from colibri_jax.cli.main import main
from colibri_jax.machine.address_space import MappingLimit
from colibri_jax.machine.gpu import gpu_makers
from colibri_jax.store.locate import locate
from tests.store.probes import contents, flip


@pytest.fixture
def colibri(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(process, "prepare_process", lambda quiet: None)
    monkeypatch.setenv("COLIBRI_COLD_DIR", str(tmp_path / "cold"))

    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status, capsys.readouterr()
        return "".join(capsys.readouterr())

    return run


@pytest.fixture
def gguf(moe, tmp_path):
    return shutil.copy(moe, tmp_path / "moe.gguf")


@pytest.fixture
def store(gguf, tmp_path):
    return locate(gguf, tmp_path / "cold").open()


def test_doctor_checks_in_order_and_imports_nothing(colibri, gguf, tmp_path):
    report = colibri("doctor", gguf)
    titles = [line for line in report.splitlines() if line[0] != " "]
    assert titles == ["install", "back end", "store", "resources", "Vulkan"]
    assert "has not been imported" in report
    assert not (tmp_path / "cold").exists()


def test_only_deep_finds_a_flipped_byte_and_a_store_is_examined_where_it_lies(colibri, store, monkeypatch, tmp_path):
    monkeypatch.setenv("COLIBRI_COLD_DIR", str(tmp_path / "elsewhere"))
    flip(store.extents(7)[0].path, 5)
    assert "FAIL" not in colibri("doctor", store.path)
    assert "damaged: block 7 (layer 0, expert 5). Run again with --repair" in colibri(
        "doctor", store.path, "--deep", status=1
    )


def test_repair_rewrites_what_is_damaged_and_nothing_else(colibri, gguf, store):
    before = contents(store.path)
    chunks = [store.extents(index)[0].path for index in (0, 7, 30)]
    flip(chunks[0], 5)
    chunks[1].unlink()
    chunks[2].write_bytes(b"short")
    flip(store.path / "tokenizer.json", 5)
    (chunks[0].parent / "zarr.json").unlink()
    shutil.rmtree(store.path / "trunk/output_norm")
    assert "block 7 (layer 0, expert 5), block 30" in colibri("doctor", gguf, status=1)
    assert "repaired block 0" in colibri("doctor", gguf, "--repair")
    assert "FAIL" not in colibri("doctor", gguf, "--deep")
    after = contents(store.path)
    blocks = [path for path in before if path.name.startswith("c.")]
    assert all(after[path][0] == before[path][0] for path in blocks)
    assert {store.path / path for path in blocks if after[path] != before[path]} == set(chunks)


@pytest.mark.parametrize("gone", [True, False])
def test_repair_takes_nothing_from_a_source_that_has_changed(colibri, gguf, store, gone):
    data = gguf.read_bytes()
    gguf.unlink() if gone else gguf.write_bytes(data[:-200_000] + bytes(200_000))
    for block in store.outline.blocks:
        flip(store.arrays.chunk(block), 5)
    report = colibri("doctor", store.path, "--repair", status=1)
    assert ("needs the model that the store was made from" if gone else "no longer holds the weights") in report


def test_doctor_names_a_gpu_that_jax_cannot_see_and_a_budget_that_is_too_small(colibri, store, monkeypatch, tmp_path):
    (tmp_path / "proc/driver/nvidia/gpus/0000:01:00.0").mkdir(parents=True)
    monkeypatch.setattr(doctor, "gpu_makers", lambda: gpu_makers(tmp_path))
    monkeypatch.setattr(doctor, "lock_limit_bytes", lambda: 0)
    report = colibri("doctor", store.path, "--memory", "50M", "--pin=true", "--hot-layers", 1, status=1)
    for words in ("cannot see this machine's NVIDIA GPU", "least memory that works is --memory", "ulimit -l"):
        assert words in report


def test_models_lists_and_removes_stores_and_touches_nothing_else(colibri, gguf, dense, store, tmp_path):
    cold = tmp_path / "cold"
    others = [locate(dense, cold, quantize).open().path for quantize in (None, "q8_0")]
    (cold / "photos").mkdir()
    flip(others[1] / "manifest.json", 100)
    listed = {entry["path"]: entry for entry in json.loads(colibri("models", "--json"))}
    assert {path: entry["state"] for path, entry in listed.items()} == dict(
        zip(map(str, [store.path, *others]), ["ready", "ready", "damaged"], strict=True)
    )
    assert listed[str(store.path)]["size_bytes"] > store.outline.block_bytes
    for name in ("photos", "..", ""):
        assert "has no store called" in colibri("models", "--remove", name, status=1)
    colibri("models", "--remove", gguf)
    colibri("models", "--remove", others[1].name)
    assert {path for path in cold.iterdir() if path.is_dir()} == {cold / "photos", others[0]}
    assert gguf.exists()


@pytest.mark.parametrize(
    ("typed", "flags", "is_kept"),
    [("n", [], True), ("", [], True), ("y", [], False), ("n", ["--yes"], False), (None, [], False)],
)
def test_removing_the_only_copy_warns_and_asks_a_terminal(
    colibri, gguf, store, monkeypatch, caplog, typed, flags, is_kept
):
    assert "only copy" not in colibri("models")
    gguf.unlink()
    assert "only copy" in colibri("models")
    monkeypatch.setattr("sys.stdin", SimpleNamespace(isatty=lambda: typed is not None, readline=lambda: typed))
    colibri("models", "--remove", store.path.name, *flags, status=int(is_kept))
    assert "may be the only copy of moe.gguf" in caplog.text
    assert store.path.exists() == is_kept


def test_a_folder_that_has_lost_only_its_weights_counts_as_gone(colibri, dense, tmp_path):
    locate(shutil.copytree(dense, tmp_path / "dense"), tmp_path / "cold").open()
    assert "only copy" not in colibri("models")
    (tmp_path / "dense/model.safetensors").unlink()
    assert "only copy" in colibri("models")


@pytest.mark.parametrize("change", [lambda data: data[:-1], lambda data: bytes(len(data))], ids=["cut", "overwritten"])
def test_a_source_that_has_changed_counts_as_gone_and_one_only_touched_does_not(colibri, gguf, store, caplog, change):
    gguf.touch()
    assert "only copy" not in colibri("models")
    gguf.write_bytes(change(gguf.read_bytes()))
    colibri("models", "--remove", store.path.name, "--yes")
    assert "may be the only copy" in caplog.text


@pytest.mark.parametrize("message", ["RESOURCE_EXHAUSTED: Out of memory", "can't start new thread", "other"])
@pytest.mark.parametrize("limits", [[], [MappingLimit("ulimit -d", 1 << 40, 0)]])
def test_a_refused_mapping_names_the_limit_if_there_is_one(colibri, monkeypatch, message, limits):
    def fail(arguments):
        raise RuntimeError(message)

    monkeypatch.setattr("colibri_jax.cli.models.main", fail)
    monkeypatch.setattr("colibri_jax.machine.address_space.mapping_limits", lambda: limits)
    monkeypatch.setattr("colibri_jax.cli.main.require_room_to_start", lambda: None)
    if limits and message != "other":
        assert "ulimit -d allows" in colibri("models", status=1)
    else:
        with pytest.raises(RuntimeError):
            colibri("models")
