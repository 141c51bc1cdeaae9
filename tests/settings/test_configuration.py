"""Flags, variables and files, in the spellings of published guides."""

import logging
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from colibri_jax.errors import SettingsError
from colibri_jax.notation.sizes import GIB
from colibri_jax.settings.configuration import configure, write_config
from colibri_jax.settings.fields import ALL_LAYERS
from colibri_jax.settings.schema import Serving, Settings

FLAT = """# colibri.conf
model = /models/my model.gguf
ctx_len = 2048      # tokens
gpu_layers = 0
hot_layers = 6
cold_dir = "/mnt/cold #1"  # NVMe
cold_mmap = true
"""
GUIDES = [
    (FLAT, Settings(context=2048, gpu_layers=0, hot_layers=6, cold_dir=Path("/mnt/cold #1"), reader="mmap")),
    (
        "storage:\n  cold_layer_dir: ~/cold\n  hot_layer_limit: 8G\n",
        Settings(cold_dir=Path("~/cold"), hot_layer_limit=8 * GIB),
    ),
    ("storage: {hot_layer_limit: 37.5%}", Settings(hot_layer_limit=Fraction(3, 8))),
    (
        "storage:\n  tiering:\n    enabled: true\n    offload_dir: '/c'\n    cache_size: 0.5G  # RAM\n"
        "inference: {max_context: 1024, batch_size: 2}\n",
        Settings(cold_dir=Path("/c"), cache_size=GIB // 2, context=1024, batch_size=2),
    ),
    ("storage.tiering:\n  enabled: no\n", Settings(tiering=False)),
    (
        "---\nlayers:\n  hot:\n    count: 010\n    pin: True\n  cold:\n    path: /c\n    preload: on\n",
        Settings(hot_layers=10, pin=True, cold_dir=Path("/c"), preload=True),
    ),
    ("layers.hot: {count: all}\nlayers.cold:\n", Settings(hot_layers=ALL_LAYERS)),
    ("hot_layers: [7, 0, 2-4]\nmemory: 8 GiB", Settings(hot_layers=(0, 2, 3, 4, 7), memory=8 * GIB)),
    ("hot-layers = [3]\nMEMORY='8g'", Settings(hot_layers=(3,), memory=8 * GIB)),
    ("cold_mmap = false\nreader = tensorstore\ncontext = 9\nctx_len = 9", Settings(reader="tensorstore", context=9)),
    ("layers.hot.indices: 3", Settings(hot_layers=(3,))),
    ("ctx_len = 99# tokens\ncold_dir =# none\n", Settings(context=99)),
    ("cold_dir = /mnt/a1#b", Settings(cold_dir=Path("/mnt/a1#b"))),
    (
        "storage:\xa0\n\xa0\xa0cold_layer_dir:\xa0/a\xa0b\xa0# pasted\nhot_layers:\n-\xa01\ncontext: 9\xa0\n",
        Settings(cold_dir=Path("/a\xa0b"), hot_layers=(1,), context=9),
    ),
    ("# nothing yet\n", Settings()),
]


@pytest.fixture
def read(tmp_path):
    def read(content, **keywords):
        (path := tmp_path / "colibri.conf").write_bytes(content.encode() if isinstance(content, str) else content)
        return configure({"config": path, **keywords}, "the flags")

    return read


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")], ids=["unix", "windows"])
@pytest.mark.parametrize(("text", "settings"), GUIDES, ids=range(len(GUIDES)))
def test_each_guides_file_works_as_it_is(read, text, settings, saved):
    assert read(saved(text)).settings == settings


def test_flags_beat_variables_which_beat_the_file_and_the_log_says_which(read, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    for name, value in {"HOT_LAYERS": "7", "CTX_LEN": "99", "COLD_MMAP": "false", "COLD_DIR": ""}.items():
        monkeypatch.setenv(f"COLIBRI_{name}", value)
    configuration = read(FLAT, hot_layers="8", memory=None, batch_size=1)
    assert configuration.model == "/models/my model.gguf"
    assert configuration.settings == Settings(gpu_layers=0, context=99, hot_layers=8, cold_dir=Path("/mnt/cold #1"))
    assert "hot_layers = 8, from the flags" in caplog.messages
    assert "context = 99, from COLIBRI_CTX_LEN in the environment" in caplog.messages
    assert "colibri.conf, line 6" in caplog.text
    assert "batch_size" not in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("hot_layer = 3", r"hot_layer \(in .*colibri.conf, line 1\). Did you mean hot_layers\?"),
        ("storage:\n  cache_size: 1G", r"storage.cache_size \(in .*line 2\). Did you mean storage.tiering.cache_size"),
        ("layers:\n  hot: 6", "a section, with layers.hot.count"),
        ("\nmemory: 8 gigs", r"memory: '8 gigs' is not a size.*colibri.conf, line 2"),
        ("reader = mmpa", r"Did you mean mmap\?"),
        ("hot_layer_limit: 120%", "from 0% to 100%"),
        ("policy: [a]", "not one of frequency, lru"),
        ("cache_size: 8", "like 8M or 8G"),
        ("hot_layers = -1", "neither a count"),
        ("hot_layers = 5-2", "neither a count"),
        ("context: 5\ninference: {max_context: 6}", "context = 5 .*line 1.*inference.max_context = 6 .*disagree"),
        ("memory: 1G\nmemory: 2G", "disagree"),
        ("cold_mmap = true\nreader = direct", "disagree"),
        ("reader = mmap\ncold_mmap = false", "disagree"),
        ("memory = 1G\n[layers]", "line 2.*not of the form key = value"),
        ("cold_dir = '/mnt", "must end with the quote"),
        ("storage:\n\tcold_layer_dir: x", "line 2.*not valid YAML"),
        ("just words", "holds no settings"),
        ("memory = 1G".encode("utf-16"), "Save it as UTF-8"),
        ("a: &a {b: *a}", "nested more than 8"),
        ("a: " + "[" * 5000, "not valid YAML"),
        ("#" * 70_000, "larger than 64"),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_mistake_in_a_file_is_named_with_its_place(read, content, message):
    with pytest.raises(SettingsError, match=message):
        read(content)


def test_turning_mmap_off_leaves_another_reader_alone(read, monkeypatch):
    monkeypatch.setenv("COLIBRI_COLD_MMAP", "false")
    assert read("reader: tensorstore").settings.reader == "tensorstore"


def test_a_mistyped_variable_is_an_error_and_a_foreign_one_a_warning(monkeypatch, caplog):
    monkeypatch.setenv("COLIBRI_SIBLING_URL", "10.0.0.1")
    configure({}, "")
    assert "COLIBRI_SIBLING_URL" in caplog.text
    monkeypatch.setenv("COLIBRI_HOT_LAYER", "3")
    with pytest.raises(SettingsError, match="Did you mean COLIBRI_HOT_LAYERS"):
        configure({}, "")


def test_without_a_model_the_error_names_both_places(monkeypatch):
    with pytest.raises(SettingsError, match=r"`model`.*COLIBRI_MODEL"):
        _ = configure({}, "").model
    monkeypatch.setenv("COLIBRI_MODEL", "a/b")
    assert configure({"model": None}, "").model == "a/b"


words = st.sampled_from(["memory", "layers", "hot", "count", "model", ": ", " = ", "\n", "  ", "- ", "&a ", "*a", "1G"])


@given(st.lists(words | st.sampled_from("{}[],#'\"!?|%") | st.text(max_size=2), max_size=14).map("".join))
def test_any_text_is_read_or_refused_with_the_files_name(tmp_path_factory, text):
    (path := tmp_path_factory.getbasetemp() / "any.conf").write_text(text)
    try:
        configure({"config": path}, "")
    except SettingsError as error:
        assert "any.conf" in str(error)


@given(
    st.builds(
        Settings,
        memory=st.none() | st.integers(1 << 20, 1 << 40),
        hot_layers=st.sampled_from([None, 0, ALL_LAYERS, (), (3,), (0, 5)]),
        hot_layer_limit=st.sampled_from([None, GIB, Fraction(1, 8)]),
        cold_dir=st.sampled_from([None, Path("/a: #b"), Path("~/null")]),
        prefetch=st.booleans(),
    )
)
def test_a_written_config_reads_back_and_is_never_overwritten(tmp_path_factory, settings):
    path = tmp_path_factory.mktemp("written") / "colibri.yaml"
    write_config(path, "owner/name", settings)
    with pytest.raises(SettingsError, match="File exists"):
        write_config(path, "another/name", Settings())
    configuration = configure({"config": path}, "")
    assert (configuration.model, configuration.settings) == ("owner/name", settings)


def test_a_written_config_keeps_what_a_servers_plan_depends_on_and_no_key(tmp_path):
    planned = {"with_models": ("owner/embedder",), "max_body": 1 << 20, "max_queue": 0}
    write_config(tmp_path / "colibri.yaml", "owner/name", Settings(), Serving(**planned, api_key="secret"))
    assert configure({"config": tmp_path / "colibri.yaml"}, "", serves=True).serving == Serving(**planned)


@pytest.mark.parametrize("service", ["COLIBRI", "COLIBRI_MODEL", "COLIBRI_API"])
def test_what_kubernetes_sets_for_a_service_is_passed_over(monkeypatch, caplog, service):
    links = {"PORT": "tcp://192.0.2.1:80", "PORT_80_TCP": "tcp://192.0.2.1:80", "PORT_80_TCP_ADDR": "192.0.2.1"}
    links |= {"PORT_80_TCP_PORT": "80", "SERVICE_HOST": "192.0.2.1", "SERVICE_PORT": "80", "SERVICE_PORT_HTTP": "80"}
    for name, value in links.items():
        monkeypatch.setenv(f"{service}_{name}", value)
    assert [configure(given, "flags", serves=True).serving.port for given in ({}, {"port": "9"})] == [8000, 9]
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_bad_variable_counts_only_where_it_would_be_used(monkeypatch):
    monkeypatch.setenv("COLIBRI_PORT", "http")
    monkeypatch.setenv("COLIBRI_CTX_LEN", "long")
    assert configure({"context": 9}, "flags").settings.context == 9
    assert configure({"context": 9, "port": 1}, "flags", serves=True).serving.port == 1
    with pytest.raises(SettingsError, match="COLIBRI_PORT"):
        configure({"context": 9}, "flags", serves=True)
