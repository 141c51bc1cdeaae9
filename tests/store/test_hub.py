"""Hugging Face names, through the real client and a small Hub on the loopback interface."""

import hashlib
import json
import re
import shutil
import socket
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

import colibri_jax.plan
from colibri_jax.errors import ModelError, StoreError
from colibri_jax.machine.disk import describe_disk
from colibri_jax.store.catalog import list_stores, remove_store
from colibri_jax.store.download import hub as hub_module
from colibri_jax.store.download import hub_files
from colibri_jax.store.importing import shards
from colibri_jax.store.importing.repair import find_damage, repair
from colibri_jax.store.locate import locate
from colibri_jax.store.progress import silent
from colibri_jax.store.recipes import recipes
from colibri_jax.store.sources.from_safetensors import folder_files
from tests import tiny
from tests.specimens import deepseek_v41
from tests.store.probes import flip, python
from tests.text.test_from_tekken import TEKKEN

COMMIT, OTHER_COMMIT = "c" * 40, "d" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves each folder under `server.models` as `tiny/FOLDER`, and notes the files fetched whole and the bytes sent.

    `FOLDER.other` is its revision `refs/pr/1`. `server.tamper` may change what is sent of a file, and `server.busy` may
    give a status to refuse a request with.
    """

    def do_GET(self):
        match = re.match(r"(?:/api/models)?/[^/]+/([^/]+)/(tree|resolve)/([^/?]+)/?([^?]*)", self.path)
        name, kind, revision, file = map(unquote, match.groups()) if match else ("none", "", "", "")
        commit = OTHER_COMMIT if revision in ("refs/pr/1", OTHER_COMMIT) else COMMIT
        folder = self.server.models / (name if commit == COMMIT else f"{name}.other")
        if status := self.server.busy((self.command, self.path, self.headers.get("Range"))):
            return self.answer(status, **({"Retry_After": 7} if status == 429 else {}))
        if name == "gated":
            return self.answer(401, X_Error_Code="GatedRepo")
        if not folder.is_dir():
            return self.answer(404, X_Error_Code="RepoNotFound")
        if commit == COMMIT and revision not in ("main", COMMIT):
            return self.answer(404, X_Error_Code="RevisionNotFound")
        if kind == "tree":
            paths = folder.rglob("*") if "recursive=true" in self.path.lower() else folder.iterdir()
            return self.answer(200, json.dumps([entry(path, folder) for path in paths]).encode())
        if not (folder / file).is_file():
            return self.answer(404, X_Error_Code="EntryNotFound")
        data = (folder / file).read_bytes()
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if span and self.server.ranges != "ignored":
            part = data[int(span[1]) : int(span[2]) + 1]
            return self.answer(206, part, file) if self.server.ranges else self.answer(403)
        if self.command == "GET":
            self.server.fetched.add(file)
        return self.answer(200, data, file, ETag=hashlib.sha256(data).hexdigest(), X_Repo_Commit=commit)

    do_HEAD = do_GET

    def answer(self, status, body=b"", file="", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            body = self.server.tamper(file, body)
            self.server.sent[file] += len(body)
            with suppress(ConnectionError):
                self.wfile.write(body)

    def log_message(self, *args):
        pass


def entry(path, folder):
    if path.is_dir():
        return {"type": "directory", "path": str(path.relative_to(folder)), "oid": "0"}
    size = path.stat().st_size
    lfs = {"size": size, "oid": hashlib.sha256(path.read_bytes()).hexdigest(), "pointerSize": 130}
    return {"type": "file", "path": str(path.relative_to(folder)), "size": size, "oid": "0", "lfs": lfs}


@pytest.fixture
def hub(models, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.models, server.fetched, server.ranges, server.cache = models, set(), True, tmp_path / "hub"
    server.sent, server.tamper = Counter(), lambda file, body: body
    server.busy = lambda request: None
    server.url = url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(hub_files, "RETRY_PAUSE_S", 0)
    monkeypatch.setattr(hub_files, "FIRST_RANGE_BYTES", 1024)
    for name, value in {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(server.cache),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    connect = socket.create_connection

    def connect_here_only(address, *args, **kwargs):
        if tuple(address) != server.server_address:
            pytest.fail(f"tried to reach {address}")
        return connect(address, *args, **kwargs)

    monkeypatch.setattr(socket, "create_connection", connect_here_only)
    monkeypatch.chdir(tmp_path)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def weights_fetched(hub):
    return {file for file in hub.fetched if file.endswith((".safetensors", ".bin", ".gguf"))}


@pytest.mark.parametrize("name", ["moe", "llama"])
def test_a_name_is_planned_from_headers_then_downloaded_then_opened_offline(hub, models, cold, monkeypatch, name):
    for extra in ("pytorch_model.bin", "consolidated.safetensors"):
        (models / name / extra).write_bytes(b"the weights once more")
    local, reports = locate(models / name, cold, None).open(), []
    located = locate(f"tiny/{name}", cold, None)
    assert located.outline.blocks == local.outline.blocks
    assert not weights_fetched(hub)

    store = located.open(lambda *report: reports.append(report))
    assert (store.manifest.block_checksums, store.text()) == (local.manifest.block_checksums, local.text())
    assert weights_fetched(hub) == {path.name for path in (models / name).glob("model*.safetensors")}
    downloaded = [done / total for stage, done, total in reports if stage == "download"]
    assert downloaded == sorted(downloaded)
    assert downloaded[-1] == 1

    shutil.rmtree(hub.cache)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate(f"tiny/{name}", cold, None).open().path == store.path


def test_without_headers_the_plan_uses_the_configs_dtype_and_says_so(hub, models, cold, caplog):
    hub.ranges = False
    assert locate("tiny/moe", cold, None).outline.blocks == locate(models / "moe", cold, None).outline.blocks
    assert "config's bf16" in caplog.text


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("hadamard_packing.json", {}, r"has hadamard_packing\.json"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "W4A8_AWQ"}}, "quant_algo = 'W4A8_AWQ'"),
        ("hf_quant_config.json", {}, r"hf_quant_config\.json tells of a quantization"),
    ],
)
def test_a_file_beside_the_config_can_refuse_a_model_before_its_weights(hub, models, cold, file, text, message):
    (models / "moe" / file).write_text(json.dumps(text))
    for model in ("tiny/moe", models / "moe"):
        with pytest.raises(ModelError, match=message):
            locate(model, cold, None)
    assert not hub.sent["model.safetensors"]


def test_tekken_is_fetched_and_stamped_only_where_there_is_no_other_tokenizer(hub, models, cold):
    for name in ("moe", "llama"):
        (models / name / "tekken.json").write_text(json.dumps(TEKKEN))
    assert "tekken.json" not in {*locate("tiny/moe", cold, None).open().manifest.source.files, *hub.fetched}
    assert models / "moe/tekken.json" not in folder_files(models / "moe")

    for path in (models / "llama").glob("tokenizer*"):
        path.unlink()
    store = locate("tiny/llama", cold, None).open()
    assert "tekken.json" in store.manifest.source.files
    assert "[A]" in store.text().tokenizer_json


def test_engram_gets_its_classes_from_the_repositorys_tokenizer(hub, models, cold):
    specimen = deepseek_v41.SPECIMENS[0]
    specimen.saved(models / "engram", specimen.shapes[0])
    expected, located = (
        locate(models / "engram", cold, None).outline,
        locate("tiny/engram", cold, None, keep_download=0),
    )
    assert not weights_fetched(hub)
    assert expected.config.engram.classes
    assert located.open().outline.config == expected.config


def test_a_model_in_the_hubs_cache_imports_offline(hub, cold, monkeypatch, caplog):
    locate("tiny/moe", cold, None).open()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate("tiny/moe", cold, "q8_0").open().text().stop_ids == (0,)
    assert "Cannot ask Hugging Face" in caplog.text


def test_gated_missing_and_offline_models_each_get_their_message(hub, models, cold, monkeypatch):
    (models / "moe/model.safetensors").unlink()
    (models / "llama/config.json").unlink()
    for name, message in [
        ("tiny/gated", "is gated.*HF_TOKEN"),
        ("tiny/absent", "neither a file or folder here nor a model"),
        ("tiny/moe", "lacks model.safetensors"),
        ("tiny/llama", "lacks config.json"),
    ]:
        with pytest.raises(ModelError, match=message):
            locate(name, cold, None)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match=r"not on this machine.*HF_HUB_OFFLINE"):
        locate("tiny/other", cold, None)


def test_weights_are_not_downloaded_in_vain(hub, models, cold, monkeypatch):
    (models / "llama/tokenizer.json").unlink()
    with pytest.raises(ModelError, match=r"no tokenizer\.json"):
        locate("tiny/llama", cold, None).open()
    monkeypatch.setattr(hub_module, "describe_disk", lambda path: replace(describe_disk(path), free_bytes=1 << 20))
    with pytest.raises(StoreError, match=r"1\.00 MiB free; the download needs .* and the store"):
        locate("tiny/moe", cold, None).open()
    assert not weights_fetched(hub)


@pytest.fixture
def ggufs(models):
    """A whole GGUF, one of four parts in a folder, a projector and drafters. Gives the first files by tag."""
    (repo := models / "ggufs" / "Q8_0").mkdir(parents=True)
    for other in ("mmproj-moe-Q4_0.gguf", "mtp-moe-Q4_0.gguf", "dflash-moe-Q5_0.gguf"):
        (repo.parent / other).write_bytes(b"no language model")
    return {
        "Q4_0": tiny.save_gguf(models / "moe", repo.parent / "moe.Q4_0.gguf", lambda name: "q4_0"),
        "Q8_0": tiny.save_gguf(models / "moe", repo / "moe-Q8_0.gguf", lambda name: "q8_0", split=4),
    }


@pytest.fixture(params=["safetensors", "gguf"])
def sharded(request, models):
    """A name, the same model on this machine, and its shards as the Hub calls them."""
    if request.param == "gguf":
        first = request.getfixturevalue("ggufs")["Q8_0"]
        return "tiny/ggufs:Q8_0", first, {f"Q8_0/{p.name}": p for p in sorted(first.parent.iterdir())}
    tiny.save_hf(folder := models / "deep", "llama", dtype="float16", shards=6, num_hidden_layers=8)
    return "tiny/deep", folder, {path.name: path for path in sorted(folder.glob("*.safetensors"))}


def content(store):
    return store.manifest.block_checksums, store.manifest.trunk_checksums, store.text()


@pytest.mark.parametrize("ranges", [True, "ignored"])
@pytest.mark.parametrize("tag", ["Q4_0", "q8_0", "moe.Q4_0.gguf"])
def test_a_tag_picks_a_gguf_which_then_opens_offline(hub, ggufs, cold, monkeypatch, tag, ranges):
    hub.ranges = ranges
    local = locate(ggufs["Q8_0" if tag == "q8_0" else "Q4_0"], cold).open()
    store = locate(f"tiny/ggufs:{tag}", cold).open()
    assert content(store) == content(local)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert content(locate(f"tiny/ggufs:{tag}", cold / "from the cache").open()) == content(local)
    shutil.rmtree(hub.cache)
    assert locate(f"tiny/ggufs:{tag.upper()}", cold).open().path == store.path


def test_a_plan_reads_only_the_headers_of_a_gguf(hub, ggufs, cold):
    plan = colibri_jax.plan.make_plan("tiny/ggufs:Q8_0", cold_dir=cold, disk_rate="1G")
    assert plan.weights_bytes == colibri_jax.plan.make_plan(ggufs["Q8_0"], cold_dir=cold, disk_rate="1G").weights_bytes
    assert sum(n for file, n in hub.sent.items() if file) < plan.weights_bytes / 8
    assert not cold.exists()


def test_each_way_to_miss_a_gguf_gets_its_message(hub, models, ggufs, cold, monkeypatch):
    shutil.copy(ggufs["Q4_0"], models / "ggufs/moe-UD-Q4_0.gguf")
    (models / "ggufs/moe-F16.gguf").write_bytes(ggufs["Q4_0"].read_bytes()[:-100])
    (models / "ggufs/Q8_0/moe-Q8_0-00003-of-00004.gguf").unlink()
    for name, message in [
        ("tiny/gated:Q4_0", "tiny/gated is gated.*HF_TOKEN"),
        ("tiny/absent:Q4_0", "neither a file or folder here nor a model"),
        ("tiny/moe:Q4_0", "has no GGUF files.*leave out :Q4_0"),
        ("tiny/ggufs", "name one, as in tiny/ggufs:Q4_K_M"),
        ("tiny/ggufs:Q4", r"no GGUF with the tag Q4\..* Its tags: F16, Q4_0, Q8_0\."),
        ("tiny/ggufs:Q4_0", r"2 GGUFs with the tag Q4_0.*: moe-UD-Q4_0, moe\.Q4_0\."),
        ("tiny/ggufs:Q8_0", "lacks Q8_0/moe-Q8_0-00003-of-00004.gguf"),
        ("tiny/ggufs:Q5_0", "dflash-moe-Q5_0.gguf only goes with one"),
        ("tiny/ggufs/moe.Q4_1.gguf", r"no file moe\.Q4_1\.gguf\. Did you mean moe\.Q4_0\.gguf"),
        ("hf.co/tiny/ggufs/tree/main/Q6_K", "tiny/ggufs/Q6_K has no GGUF files"),
        ("hf.co/tiny/moe/blob/main/tokenizer.json", "tokenizer.json of tiny/moe is no GGUF"),
        ("tiny/ggufs@v9:Q4_0", "no such revision as v9"),
        ("tiny/moe@v9", "no such revision as v9"),
        ("tiny/ggufs:F16", "moe-F16.gguf of tiny/ggufs is truncated"),
    ]:
        with pytest.raises(ModelError, match=message):
            locate(name, cold)
    assert locate("tiny/ggufs:UD-Q4_0", cold).outline.encodings == {"q4_0"}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match=r"not on this machine.*HF_HUB_OFFLINE"):
        locate("tiny/ggufs:UD-Q4_0", cold)


def test_shards_pass_through_two_at_a_time_and_none_stays(hub, sharded, cold):
    (name, local, files), held = sharded, []
    located = locate(name, cold, keep_download=0)
    store = located.open(lambda *_: held.append(len(list(cold.glob("*.partial/download/*/*-of-*")))))
    assert content(store) == content(locate(local, cold).open())
    assert max(held) == 2 < len(files)
    assert not [*cold.rglob("*-of-*"), *hub.cache.rglob("*-of-*"), *cold.rglob("download")]


def test_an_import_that_is_killed_fetches_no_finished_shard_again(hub, sharded, cold, monkeypatch):
    name, local, files = sharded
    *early, last = files
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(hub.cache))
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    code = """
cold = Path(args[1])
locate(args[0], cold, keep_download=0).open(lambda *_: any(cold.rglob(args[2] + ".part")) and os.kill(os.getpid(), 9))
"""
    with python(code, name, cold, files[last].name) as process:
        assert process.wait() == -9, process.stderr.read()
    assert [store.state for store in list_stores(cold)] == ["unfinished"]
    hub.fetched.clear()
    assert content(locate(name, cold, keep_download=0).open()) == content(locate(local, cold).open())
    assert not hub.fetched & set(early)


def test_a_broken_download_goes_on_from_where_it_stopped(hub, ggufs, cold):
    located, size = locate("tiny/ggufs:Q4_0", cold, keep_download=0), ggufs["Q4_0"].stat().st_size
    hub.tamper = lambda file, body: body[: max(len(body) - size // 2, 0)] if any(cold.rglob("*.part")) else body
    with pytest.raises(ModelError, match=r"moe.Q4_0.gguf of tiny/ggufs stopped at .* run again, which resumes"):
        located.open()
    resumed = []
    hub.tamper = lambda file, body: resumed.append(len(body)) or body
    assert content(located.open()) == content(locate(ggufs["Q4_0"], cold).open())
    assert resumed[-1] == size // 2


def test_a_shard_that_arrives_damaged_is_not_imported(hub, ggufs, cold):
    located = locate("tiny/ggufs:Q4_0", cold, keep_download=0)
    hub.tamper = lambda file, body: body[:-1] + bytes([body[-1] ^ 1]) if any(cold.rglob("*.part")) else body
    with pytest.raises(ModelError, match="arrived damaged"):
        located.open()
    hub.tamper = lambda file, body: body
    assert content(located.open()) == content(locate(ggufs["Q4_0"], cold).open())


def test_a_shard_in_the_hubs_cache_is_used_and_left_there(hub, sharded, cold):
    name, local, files = sharded
    cached = hub_files.to_cache(name.partition(":")[0], first := next(iter(files)), None)
    hub.fetched.clear()
    assert content(locate(name, cold, keep_download=0).open()) == content(locate(local, cold).open())
    assert first not in hub.fetched
    assert cached.read_bytes() == files[first].read_bytes()


def test_no_shard_is_fetched_without_room_for_it(hub, sharded, cold, monkeypatch):
    monkeypatch.setattr(shards, "describe_disk", lambda path: replace(describe_disk(path), free_bytes=1 << 20))
    with pytest.raises(StoreError, match=r"1\.00 MiB free; the store needs .* shards that pass through"):
        locate(sharded[0], cold, keep_download=0).open()
    assert not weights_fetched(hub)


def test_a_repair_fetches_only_the_shards_of_what_is_damaged(hub, sharded, cold):
    store = locate(sharded[0], cold, keep_download=0).open()
    flip(store.arrays.chunk(store.outline.blocks[-1]), 5)
    hub.fetched.clear()
    repair(store, find_damage(store, True, silent), silent)
    assert not find_damage(store, True, silent).labels
    assert len(weights_fetched(hub)) <= 2
    assert not (store.path / "download").exists()


def test_a_short_name_stands_for_its_recipes_source(hub, models, cold):
    source = recipes()["granite-3.1-1b"].source
    (models / "moe").rename(models / source.partition("/")[2])
    assert locate("Granite-3.1-1B", cold).open().path == locate(source, cold).path
    with pytest.raises(ModelError, match=r"Did you mean granite-3\.1-1b\?"):
        locate("granite-3.1-1", cold)


def test_addresses_open_and_remove_the_store_of_the_plain_name(hub, ggufs, cold, tmp_path):
    store = locate(
        "https://huggingface.co/tiny/ggufs/resolve/main/Q8_0/moe-Q8_0-00002-of-00004.gguf?download=true", cold
    )
    assert content(store.open()) == content(locate(ggufs["Q8_0"], tmp_path / "local").open())
    assert locate("tiny/ggufs/Q8_0/moe-Q8_0-00001-of-00004.gguf", cold).store.path == store.path
    assert locate("https://hf.co/tiny/ggufs/tree/main/Q8_0", cold).outline.blocks == store.outline.blocks
    assert remove_store([cold], "hf://tiny/ggufs/Q8_0/moe-Q8_0-00004-of-00004.gguf").path == store.path

    (tmp_path / "tiny").mkdir()
    with pytest.raises(ModelError, match=r"no file or folder .* write hf\.co/tiny/ggufs/moe\.Q4_0\.gguf"):
        locate("tiny/ggufs/moe.Q4_0.gguf", cold)
    tagged = locate("hf.co/tiny/ggufs:q4_0", cold).open()
    assert remove_store([cold], "tiny/ggufs:Q4_0").path == tagged.path


@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
def test_revisions_share_nothing_even_offline(hub, models, cold, monkeypatch, kind):
    shutil.copytree(models / "llama", models / "moe.other")
    shutil.copy(models / "moe.gguf", models / "moe/model-Q8_0.gguf")
    tiny.save_gguf(models / "moe", models / "moe.other/model-Q8_0.gguf", lambda name: "q4_0")
    main = "tiny/moe:Q8_0" if kind == "gguf" else "tiny/moe"
    other = locate(f"{main}@refs/pr/1", cold).open()
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(ModelError, match="not on this machine"):
            locate(main, cold)
        for revision in ("refs/pr/1", OTHER_COMMIT):
            assert locate(f"{main}@{revision}", cold / "empty").outline.blocks == other.outline.blocks
    assert locate(main, cold).open().outline.blocks != other.outline.blocks
    flip(other.arrays.chunk(other.outline.blocks[-1]), 5)
    repair(other, find_damage(other, True, silent), silent)
    assert not find_damage(other, True, silent).labels


@pytest.fixture
def pauses(monkeypatch):
    """The seconds that the client and our own code would have slept."""
    asked = []
    for module in (_http, hub_files):
        monkeypatch.setattr(module, "time", SimpleNamespace(**vars(time) | {"sleep": asked.append}))
    return asked


@pytest.mark.parametrize(("status", "keep_download"), [(429, 0), (503, 0), (429, 1 << 30), (503, 1 << 30)])
def test_each_request_that_a_busy_hub_refuses_is_repeated(hub, sharded, cold, pauses, caplog, status, keep_download):
    asked = Counter()

    def refuse_two_of_three(request):
        asked[request] += 1
        return status if asked[request] % 3 else None

    hub.busy = refuse_two_of_three
    store = locate(sharded[0], cold, keep_download=keep_download).open()
    assert content(store) == content(locate(sharded[1], cold).open())
    assert "Cannot" not in caplog.text
    assert status == 503 or min(pauses) >= 7


def test_a_hub_that_stays_busy_is_given_up_on(hub, ggufs, cold, pauses):
    located = locate("tiny/ggufs:Q4_0", cold, keep_download=0)
    hub.busy = lambda request: 429
    for attempt in (located.open, lambda: locate("tiny/moe", cold), lambda: locate("tiny/ggufs:Q8_0", cold)):
        pauses.clear()
        with pytest.raises(ModelError, match=r"too busy .*429.* HF_TOKEN"):
            attempt()
        assert len(pauses) == hub_files.BUSY_RETRIES
