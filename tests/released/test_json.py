"""The keys of what commands print, of what runs leave, and of what the server answers."""

import re

import pytest

from tests.released import surface
from tests.released.models import recorded

DOCUMENTS, REPLIES = recorded("documents"), recorded("replies")
METRICS = {
    "histogram": "queue_seconds time_to_first_token_seconds time_per_output_token_seconds request_duration_seconds",
    "counter": "responses_total answers_total tokens_total used_bytes_total disk_read_bytes_total",
    "gauge": "ready running_answers queued_answers hit_rate weights_bytes kv_bytes sessions_bytes memory_rss_bytes "
    "memory_peak_bytes memory_budget_bytes",
}
LABELS = {
    "responses_total": {"route", "status"},
    "answers_total": {"outcome"},
    "tokens_total": {"kind"},
    "used_bytes_total": {"tier"},
    "weights_bytes": {"tier"},
}


def lost_keys(released: dict[str, list[str]], document) -> list[str]:
    """Those that are gone or of another type. A null passes for any type, since a figure may not have been measured."""
    now = surface.kinds_of(document)
    return [
        f"{path}: {kind}, now {now.get(path, 'gone')}"
        for kind, paths in released.items()
        for path in paths
        if path not in now or (now[path] != kind and "null" not in (kind, now[path]))
    ]


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    return surface.documents(tmp_path_factory.mktemp("documents"))


@pytest.fixture(scope="module")
def url():
    with surface.server() as url:
        yield url


@pytest.mark.parametrize("name", DOCUMENTS)
def test_a_document_keeps_its_keys(documents, name):
    assert lost_keys(DOCUMENTS[name], documents[name]) == []


def test_the_planner_runs_as_a_module_and_gives_remedies(source_of):
    """On any machine, a disk this slow is what binds."""
    flags = [*surface.FLAGS, "--hot-layers", 0, "--disk-rate", "10M"]
    plan = surface.json_of(source_of("olmoe"), *flags, module="colibri_jax.plan")

    assert plan["verdict"] == "tiered"
    assert plan["advice"]["remedies"][0].keys() >= {"name", "how", "full_decode_tok_s", "gain"}


@pytest.mark.parametrize("name", REPLIES)
def test_a_route_keeps_its_keys(url, name):
    assert lost_keys(REPLIES[name], surface.reply_to(url, name)) == []


def test_the_server_gives_the_librarys_answer(url, sample):
    text = sample.generate("Why?", max_tokens=3).text

    assert surface.reply_to(url, "/health")["status"] == "ready"
    chunks = surface.reply_to(url, "/v1/chat/completions streamed")
    assert "".join(choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"]) == text
    assert surface.reply_to(url, "/tokenize messages")["tokens"] == sample.tokenize("Why?")


def test_the_page_and_its_status_are_served(url):
    assert "<title>" in surface.fetch(f"{url}/")
    assert surface.fetch(f"{url}/status").startswith("{")


def test_the_metrics_keep_their_names_kinds_and_labels(url):
    surface.reply_to(url, "/v1/completions")
    text = surface.fetch(f"{url}/metrics")

    released = {(name, kind) for kind, names in METRICS.items() for name in names.split()}
    assert released - set(re.findall(r"^# TYPE colibri_(\w+) (\w+)", text, re.MULTILINE)) == set()
    for name, labels in LABELS.items():
        sample = re.search(rf"^colibri_{name}{{(.*)}}", text, re.MULTILINE)
        assert set(re.findall(r'(\w+)="', sample[1])) >= labels
