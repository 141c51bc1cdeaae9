"""A store behind a loopback HTTP server."""

import logging
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import numpy as np
import pytest

import colibri_jax
from colibri_jax.cli import process
from colibri_jax.cli.main import main
from colibri_jax.errors import FetchError, ModelError, StoreError
from colibri_jax.plan import make_plan
from colibri_jax.plan.measure import disk_probes
from colibri_jax.store.consistency import require_consistent
from colibri_jax.store.download import origin, remote
from colibri_jax.store.locate import locate
from colibri_jax.store.readers.registry import READERS
from tests import tiny
from tests.store.probes import ROOT, cached_bytes, flip, stored_weights
from tests.store.test_disks import STREAMED, answer, chunks
from tests.store.test_format import TINY_V1, rewrite_manifest


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, key = self.server, urlsplit(self.path).path.removeprefix("/m/")
        server.asked.append(key)
        fault = server.fault(key)
        if fault == "stall":
            return server.closing.wait(30)
        time.sleep(0.05 * (fault == "slow"))
        if isinstance(fault, int) or not (server.folder / key).is_file():
            return self.send_error(fault or 404)
        data = whole = (server.folder / key).read_bytes()
        if (span := self.headers["Range"]) and fault != "no ranges":
            start, last = map(int, span.removeprefix("bytes=").split("-"))
            if not (data := whole[start : last + 1]):
                return self.send_error(416)
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {start}-{start + len(data) - 1}/{len(whole)}")
        else:
            self.send_response(200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return self.wfile.write({"cut": data[: len(data) // 2], "wrong": data[::-1]}.get(fault, data))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(moe, tmp_path, monkeypatch):
    for name, value in {"RETRY_PAUSE_S": 0.0, "RANGE_BYTES": 16384}.items():
        monkeypatch.setattr(origin, name, value)
    monkeypatch.setattr(process, "prepare_process", lambda quiet: None)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder = shutil.copytree(locate(moe).open().path, tmp_path / "served")
        server.asked, server.fault, server.closing = [], lambda key: None, threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/m"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture(scope="module")
def expected(moe):
    return answer(moe)


def on_blocks(fault):
    return lambda key: fault if key.startswith("blocks-") else None


@pytest.mark.parametrize("reader", READERS)
def test_a_url_gives_the_same_answer_and_then_works_offline(server, cold, expected, reader):
    assert answer(server.url, cold_dir=cold, reader=reader) == expected
    server.asked.clear()
    server.fault = lambda key: 503
    assert answer(server.url, cold_dir=cold, reader=reader) == expected
    assert not server.asked


def test_only_blocks_that_are_used_are_fetched(server, cold, monkeypatch):
    monkeypatch.setattr(disk_probes, "FILE_BYTES", 1)
    with colibri_jax.load(server.url, cold_dir=cold, cache_size="200K", **STREAMED) as model:
        blocks = model._engine.store.outline.blocks
        model._engine.fill_cache()
        model._engine.tiering._filler.thread.join()
        assert len(chunks(cold)) <= 1
        model.logits([5])
    assert len(chunks(cold)) == sum(block.role != "expert" for block in blocks) + 4 * 3
    assert cached_bytes(*chunks(cold)) == 0


def test_plan_needs_the_manifest_and_convert_fetches_everything(server, tmp_path, moe):
    colds = tmp_path / "a", tmp_path / "b"
    plan = make_plan(server.url, cold_dir=colds, disk_rate="1G")
    assert plan.weights_bytes == make_plan(moe, disk_rate="1G").weights_bytes
    assert set(server.asked) == {"manifest.json"}
    assert not colds[0].exists()
    assert main(["convert", server.url, "--cold-dir", f"{colds[0]},{colds[1]}"]) == 0
    assert chunks(colds[1])
    by_path = locate(locate(server.url, colds).path).open()
    np.testing.assert_equal(stored_weights(by_path), stored_weights(locate(moe).open()))


@pytest.mark.parametrize("fault", ["slow", "no ranges", 503, "cut", "wrong", "stall"])
def test_a_passing_fault_changes_nothing(server, cold, expected, fault, monkeypatch):
    locate(server.url, cold).open()
    monkeypatch.setattr(origin, "TIMEOUT_S", 1.0)
    faults = [fault] * {"slow": 20, "no ranges": 999, "wrong": 1}.get(fault, 2)
    server.fault = lambda key: faults.pop() if faults else None
    assert answer(server.url, cold_dir=cold) == expected


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (503, "503.*3 attempts"),
        (403, "refused.*credentials"),
        (404, "There is no http"),
        ("cut", "3 attempts"),
        ("wrong", "does not match its checksum"),
        ("stall", "no whole reply in 0.3 s"),
    ],
)
def test_a_lasting_fault_is_one_clear_error_and_leaves_nothing_behind(server, cold, fault, message, monkeypatch):
    locate(server.url, cold).open()
    monkeypatch.setattr(origin, "TIMEOUT_S", 0.3)
    server.fault, started = on_blocks(fault), time.monotonic()
    with pytest.raises(FetchError, match=message):
        colibri_jax.load(server.url, cold_dir=cold)
    assert time.monotonic() - started < 8
    assert not chunks(cold)


def test_a_server_without_ranges_will_do(server, cold, moe):
    server.fault = lambda key: "no ranges"
    np.testing.assert_equal(stored_weights(locate(server.url, cold).open()), stored_weights(locate(moe).open()))


def test_damage_in_the_cache_is_fetched_again(server, cold, expected, caplog, capsys):
    store = locate(server.url, cold, whole=True).open()
    flip(store.extents(1)[0].path, 5)
    assert answer(server.url, cold_dir=cold) == expected
    assert "Fetching it again" in caplog.text
    flip(store.extents(1)[0].path, 5)
    store.extents(0)[0].path.unlink()
    shutil.rmtree(store.path / "trunk")
    assert main(["doctor", server.url, "--cold-dir", str(cold), "--repair"]) == 0
    assert "repaired block 1 (layer 0, dense), the trunk" in capsys.readouterr().out
    with pytest.raises(FetchError, match=f"Pass {server.url} as the model"):
        answer(store.path)


def test_credentials_reach_neither_logs_nor_disk(server, cold, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG, "colibri_jax")
    monkeypatch.setenv("COLIBRI_MODEL", server.url.replace("://", "://me:hunter2@") + "?sig=hunter3")
    answer(None, cold_dir=cold)
    server.fault = lambda key: "cut"
    with pytest.raises(FetchError) as caught:
        answer(None, cold_dir=cold / "other")
    with pytest.raises(ModelError, match="%2F") as malformed:
        origin.kvstore_spec("http://me:hunter/2@127.0.0.1/m")
    manifest = next(cold.glob("*/manifest.json"))
    assert server.url in caplog.text
    assert "hunter" not in f"{caplog.text} {caught.value} {malformed.value} {manifest} {manifest.read_text()}"


@pytest.mark.parametrize(
    "change",
    [
        lambda values: values.update(digest="../../x"),
        lambda values: values.update(tokenizer_bytes=1 << 40),
        lambda values: values.update(name="\x1b[2J"),
        lambda values: values["source"].update(quantize="../../x"),
        lambda values: values["layouts"][0].update(nbytes=1 << 40),
        lambda values: values["trunk"].update(output_norm=[1 << 40]),
        lambda values: values["config"].update(layers=1 << 30),
        lambda values: values["config"].update(vocabulary=1 << 20),
        lambda values: values.update(version=3, stripes={"folders": ["../x"], "disks": [0] * len(values["blocks"])}),
    ],
)
def test_a_remote_manifest_is_not_trusted(server, cold, change):
    rewrite_manifest(server.folder, change)
    with pytest.raises(StoreError, match=r"refused|malformed|striped"):
        locate(server.url, cold)
    assert set(server.asked) == {"manifest.json"}


def test_the_committed_stores_are_served_unless_in_place_or_too_large(server, cold, monkeypatch):
    server.folder = ROOT / "checkpoints/tiny-v2"
    with pytest.raises(StoreError, match="in place"):
        locate(server.url, cold)
    server.folder = TINY_V1
    with monkeypatch.context() as patch, pytest.raises(FetchError, match="larger than"):
        patch.setattr(remote, "MOST_MANIFEST_BYTES", 1000)
        locate(server.url, cold)
    assert stored_weights(locate(server.url, cold).open())


@pytest.mark.parametrize("family", tiny.FAMILY_SHAPES)
def test_every_familys_outline_passes_the_checks(family, tmp_path):
    tiny.save_hf(tmp_path, family)
    require_consistent(locate(tmp_path).outline, "", "")


@pytest.mark.parametrize(("scheme", "driver"), [("gs", "gcs"), ("s3", "s3")])
def test_a_buckets_spec_is_built(scheme, driver):
    """Never opened: these drivers ask a cloud's metadata service for credentials."""
    spec = origin.kvstore_spec(f"{scheme}://weights/some/store")
    assert (spec["driver"], spec["bucket"], spec["path"]) == (driver, "weights", "some/store/")
    assert list(spec["context"]) == [f"{driver}_request_retries"]
