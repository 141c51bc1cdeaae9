"""Hugging Face names, through the real client and a small Hub on the loopback interface."""

import hashlib
import json
import re
import shutil
import socket
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from colibri_jax.errors import ModelError, StoreError
from colibri_jax.machine.disk import describe_disk
from colibri_jax.store import hub as hub_module
from colibri_jax.store.locate import locate

COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves each folder under `server.models` as `tiny/FOLDER`, and notes the files fetched whole."""

    def do_GET(self):
        match = re.match(r"(?:/api/models)?/tiny/([^/]+)/(tree|resolve)/[^/?]+/?([^?]*)", self.path)
        name, kind, file = match.groups() if match else ("none", "", "")
        folder = self.server.models / name
        if name == "gated":
            return self.answer(401, X_Error_Code="GatedRepo")
        if not folder.is_dir():
            return self.answer(404, X_Error_Code="RepoNotFound")
        if kind == "tree":
            files = [{"type": "file", "path": p.name, "size": p.stat().st_size, "oid": "0"} for p in folder.iterdir()]
            return self.answer(200, json.dumps(files).encode())
        if not (folder / file).is_file():
            return self.answer(404, X_Error_Code="EntryNotFound")
        data = (folder / file).read_bytes()
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.answer(206, data[int(span[1]) : int(span[2]) + 1]) if self.server.ranges else self.answer(403)
        if self.command == "GET":
            self.server.fetched.add(file)
        return self.answer(200, data, ETag=hashlib.sha256(data).hexdigest(), X_Repo_Commit=COMMIT)

    do_HEAD = do_GET

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(models, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.models, server.fetched, server.ranges, server.cache = models, set(), True, tmp_path / "hub"
    url = f"http://127.0.0.1:{server.server_port}"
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
    return {file for file in hub.fetched if file.endswith((".safetensors", ".bin"))}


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
