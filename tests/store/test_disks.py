"""Stripes and mirrors. The folders share one disk, so where rates matter, each is given a name and a rate."""

import json
import logging
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import colibri_jax
from colibri_jax.cli import process
from colibri_jax.cli.main import main
from colibri_jax.errors import SettingsError, StoreError
from colibri_jax.machine.disk import describe_disk
from colibri_jax.notation.sizes import GIB
from colibri_jax.plan import make_plan
from colibri_jax.plan.measure import rates
from colibri_jax.settings.configuration import configure, write_config
from colibri_jax.store.disks import disk_rates, spread
from colibri_jax.store.handles import Handles
from colibri_jax.store.importing import staging
from colibri_jax.store.locate import locate
from colibri_jax.store.readers.registry import READERS
from colibri_jax.store.store import Store
from tests.store.probes import ROOT, cached_bytes, flip, stored_weights
from tests.store.test_format import TINY_V1, rewrite_manifest
from tests.store.test_lifecycle import interrupt

TOKENS = [5, 9, 200, 31, 7, 7, 120, 64]
STREAMED = {"hot_layers": 0, "speculation": False, "heat_profile": False}
every_reader = pytest.mark.parametrize("reader", READERS)


def answer(model, midway=lambda: None, **settings):
    """Twelve tokens and their log-probabilities. `midway` runs after the first piece of text."""
    with colibri_jax.load(model, **STREAMED | settings) as loaded:
        stream = loaded.stream(TOKENS, max_tokens=12, ignore_eos=True, temperature=0)
        next(stream)
        midway()
        list(stream)
        return stream.completion.token_ids, stream.completion.logprobs


@pytest.fixture(scope="module")
def expected(moe):
    return answer(moe)


@pytest.fixture
def colds(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    return tmp_path / "a", tmp_path / "b"


@pytest.fixture
def unequal(colds, monkeypatch, tmp_path):
    """The first folder reads 3 GiB/s and the second 1."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for module in (disk_rates, spread, rates):
        monkeypatch.setattr(module, "disk_name", lambda path: path.parent.name)
    monkeypatch.setattr(disk_rates, "disk_rate", lambda folder: {"a": 3.0, "b": 1.0}[folder.name] * GIB)


@pytest.fixture
def colibri(capsys, monkeypatch, colds):
    monkeypatch.setattr(process, "prepare_process", lambda quiet: None)
    monkeypatch.setattr(disk_rates, "disk_rate", lambda folder: 1e9)

    def run(*arguments, status=0):
        flags = [word for cold in colds for word in ("--cold-dir", cold)]
        assert main(list(map(str, [*arguments, *flags]))) == status, capsys.readouterr()
        return capsys.readouterr().out

    return run


def chunks(folder):
    return list(folder.glob("*/blocks-*/*/c.*"))


@pytest.mark.parametrize(
    "line",
    ["cold_dir = /a,~/b", "cold_dir = /a:~/b", 'cold_dir = ["/a", "~/b"]', "cold_dir: [/a, ~/b]", "cold_dir: /a, ~/b"],
)
def test_a_list_reads_from_a_file_and_a_variable_and_is_written_back(line, tmp_path, monkeypatch):
    (path := tmp_path / "conf").write_text(line)
    settings = configure({"config": path}, "").settings
    assert settings.cold_dir == (Path("/a"), Path("~/b"))
    write_config(tmp_path / "written", "a/b", settings)
    assert configure({"config": tmp_path / "written"}, "").settings == settings
    monkeypatch.setenv("COLIBRI_COLD_DIR", line[10:])
    assert configure({}, "").settings == settings


def test_one_path_may_hold_a_separator(tmp_path):
    (odd := tmp_path / "a,/b").mkdir(parents=True)
    for value in ("/mnt/a,b", "/mnt/a:b", str(odd), Path("/a,/b"), ["/mnt/a,b"]):
        assert configure({"cold_dir": value}, "").settings.cold_dir == Path(value[0] if type(value) is list else value)


def test_folders_that_make_no_sense_are_refused(moe, colds):
    with pytest.raises(SettingsError, match="twice"):
        locate(moe, (colds[0], colds[0] / "../a"))
    with pytest.raises(SettingsError, match="two cold folders"):
        locate(moe, colds[0], mirror=True)


@every_reader
def test_stripes_hold_each_block_once_and_give_the_same_answer(moe, colds, expected, reader):
    store = locate(moe, colds).open()
    assert cached_bytes(*chunks(colds[0]), *chunks(colds[1])) == 0
    assert len(chunks(colds[0])) + len(chunks(colds[1])) == len(store.outline.blocks)
    assert answer(moe, cold_dir=colds[::-1], reader=reader) == expected
    assert answer(store.path, reader=reader) == expected
    for block in store.outline.blocks[:8]:
        assert Handles(store).block(block.index).read().result().tobytes() == store.arrays.chunk(block).read_bytes()


@pytest.mark.parametrize("mirror", [False, True])
def test_each_layers_experts_are_divided_by_the_rates_and_the_plan_adds_them(moe, colds, unequal, mirror):
    store = locate(moe, colds, mirror=mirror).open()
    for experts in store.outline.stages.experts:
        counts = Counter(store.extents(index)[0].path.parents[3].name for index in experts)
        assert 5 <= counts["a"] <= 7
    assert 3.4 * GIB < store.spread.bytes_s({"a": 3 * GIB, "b": GIB}) <= 4 * GIB
    plan = make_plan(moe, cold_dir=colds, mirror=mirror, hot_layers=0)
    stated = make_plan(moe, hot_layers=0, disk_rate=store.spread.bytes_s({"a": 3 * GIB, "b": GIB}))
    assert plan.predicted_decode_tok_s == pytest.approx(stated.predicted_decode_tok_s)


def test_a_stripe_needs_only_its_share_of_space(moe, colds, unequal, monkeypatch):
    located, free = locate(moe, colds), {"a": GIB}

    def described(folder):
        return replace(describe_disk(folder), mount_point=folder, free_bytes=free[folder.name])

    monkeypatch.setattr(staging, "describe_disk", described)
    free["b"] = located.outline.block_bytes // 10
    with pytest.raises(StoreError, match=f"cold_dir {colds[1]} has .* free"):
        located.open()
    free["b"] = located.outline.block_bytes // 3
    assert stored_weights(located.open())


def test_an_interrupted_striped_import_resumes(moe, colds, caplog):
    caplog.set_level(logging.INFO)
    interrupt(locate(moe, colds))
    kept = {path: path.stat().st_mtime_ns for path in chunks(colds[1])}
    assert stored_weights(locate(moe, colds).open())
    assert any(path.stat().st_mtime_ns == time for path, time in kept.items())


def test_a_missing_stripe_is_named_and_repaired(moe, colds, colibri, expected):
    store = locate(moe, colds).open()
    shutil.rmtree(store.stripes[0])
    with pytest.raises(StoreError, match=f"{store.stripes[0]} is missing.*Mount its disk"):
        answer(moe, cold_dir=colds)
    assert "a stripe is missing" in colibri("models")
    assert "is missing" in colibri("doctor", moe, status=1)
    assert "repaired" in colibri("doctor", moe, "--repair")
    assert answer(moe, cold_dir=colds) == expected
    shutil.rmtree(store.path)
    with pytest.raises(StoreError, match=f"is a stripe of {store.path}, which is missing"):
        locate(moe, colds)
    colibri("models", "--remove", store.stripes[0].name)
    assert locate(moe, colds).import_bytes


@every_reader
@pytest.mark.parametrize("lost", [0, 1])
def test_removing_a_mirror_in_mid_generation_changes_no_token(moe, colds, expected, reader, lost, caplog):
    assert answer(moe, lambda: shutil.rmtree(colds[lost]), cold_dir=colds, mirror=True, reader=reader) == expected
    assert f"The mirror {colds[1 - lost]}" in caplog.text
    assert "is read no more" in caplog.text


@every_reader
@pytest.mark.parametrize("bad", [0, 1])
def test_a_mirror_with_wrong_bytes_changes_no_token(moe, colds, expected, reader, bad, caplog):
    locate(moe, colds, mirror=True).open()
    for path in [*chunks(colds[bad]), *colds[bad].glob("*/tokenizer.json"), *colds[bad].glob("*/trunk/*norm/c/0")]:
        flip(path, 5)
    assert answer(moe, cold_dir=colds, mirror=True, reader=reader) == expected
    assert "does not match. The mirror" in caplog.text


def test_the_copy_that_takes_over_is_verified_too(moe, colds):
    def spoil():
        shutil.rmtree(colds[0])
        for block in of_first:
            flip(store.arrays.chunk(block, 1), 5)

    store = locate(moe, colds, mirror=True).open()
    of_first = [block for block in store.outline.blocks if store.arrays.disks[block.index] == 0]
    with pytest.raises(StoreError, match=r"No mirror has a sound copy.*does not match"):
        answer(moe, spoil, cold_dir=colds, mirror=True)


@pytest.mark.parametrize("lost", [0, 1])
def test_a_mirror_may_be_lost_before_the_start(moe, colds, expected, lost, caplog):
    name = locate(moe, colds, mirror=True).open().path.name
    shutil.rmtree(colds[lost])
    colds[lost].write_text("no folder can be made here")
    for model in (moe, colds[lost] / name):
        assert locate(model, colds, mirror=True).import_bytes == 0
        assert answer(model, cold_dir=colds, mirror=True) == expected
    assert "is not mirrored" in caplog.text
    shutil.rmtree(colds[1 - lost])
    assert answer(moe, cold_dir=colds, mirror=True) == expected
    assert "Going on without one mirror" in caplog.text


def test_doctor_mends_mirrors_from_each_other(moe, colds, colibri, tmp_path):
    source = shutil.copy(moe, tmp_path / "gone.gguf")
    store = locate(source, colds, mirror=True).open()
    source.unlink()
    flip(store.arrays.chunk(store.outline.blocks[3], 0), 5)
    store.arrays.chunk(store.outline.blocks[4], 1).unlink()
    shutil.rmtree(store.path / "trunk")
    assert colibri("doctor", store.path, "--mirror", "--deep", status=1).count("is damaged") == 2
    assert colibri("doctor", store.path, "--mirror", "--repair").count("repaired") == 2
    shutil.rmtree(store.path)
    assert f"no mirror in {colds[0]}" in colibri("doctor", store.path, "--mirror", status=1)
    colibri("doctor", store.path, "--mirror", "--repair")
    assert all(stored_weights(Store(path)) for path in store.mirrors.paths)


def test_convert_lays_a_store_out_anew_and_models_removes_all_of_it(moe, colds, colibri):
    count = len(locate(moe, colds[0]).open().outline.blocks)
    for flags, copies, kind in (([], 1, "stripes"), (["--mirror"], 2, "mirrors")):
        assert stored_weights(Store(Path(colibri("convert", moe, *flags).strip())))
        assert chunks(colds[1])
        assert len(chunks(colds[0]) + chunks(colds[1])) == copies * count
        (listed,) = json.loads(colibri("models", "--json"))
        assert [Path(path).parent for path in listed[kind]] == [colds[1]]
    for _ in ("mirrored", "striped"):
        colibri("models", "--remove", moe)
        assert not [path for cold in colds for path in cold.iterdir() if path.suffix != ".lock"]
        locate(moe, colds).open()


def test_removal_leaves_a_folder_that_a_manifest_only_claims(moe, colds, colibri, tmp_path):
    store = locate(moe, colds).open()
    (precious := tmp_path / "precious").mkdir()
    rewrite_manifest(store.path, lambda values: values["stripes"].update(folders=[str(precious)]))
    colibri("models", "--remove", store.path.name)
    assert precious.exists()


@every_reader
def test_the_committed_version_3_store_holds_the_weights_of_version_2s_gguf(reader, cold):
    store = locate(ROOT / "checkpoints/tiny-v3").open()
    assert set(store.arrays.disks) == {0, 1}
    ours, theirs = (
        stored_weights(store, reader),
        stored_weights(locate(TINY_V1.with_name("tiny-v2") / "tiny.gguf", cold).open()),
    )
    np.testing.assert_equal(ours, theirs)
