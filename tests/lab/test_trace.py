import itertools
import json
import os
import resource
import shutil
import signal
import time
from collections import Counter
from functools import cache

import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

import colibri_jax
from colibri_jax import RecordError, SettingsError, read_trace
from colibri_jax.lab.traces.replay import Belady, Recording, Visit, hit_rates
from colibri_jax.machine.disk import describe_disk
from colibri_jax.store.readers.tensorstore_reader import TensorStorePiece
from colibri_jax.tiers.policies import Lru
from tests.cli.test_commands import colibri
from tests.engine.test_same_answer import TOKENS, limits, resident
from tests.store.probes import ROOT

BASIC = {"req", "layer", "source", "read_ms", "stage"}


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def record(source, path, **settings):
    with colibri_jax.load(source, trace=path, speculation=False, prefix_reuse=False, **settings) as model:
        before = model.counters()
        answers = [model.generate(TOKENS[:20], max_tokens=12, ignore_eos=True) for _ in range(2)]
        return answers, {key: value - before[key] for key, value in model.counters().items()}


def basic(path, rows, **how):
    keys = "req", "layer", "source", "read_ms", "stage"
    path.write_text("".join(json.dumps(dict(zip(keys, row, strict=True))) + "\n" for row in rows), **how)
    return path


@pytest.mark.parametrize("settings", [{}, {"hot_layers": 2}, {"device_memory": "60K"}], ids=str)
def test_a_trace_has_the_experts_that_the_routers_chose_wherever_they_were(moe, tmp_path, settings):
    (answer, _), _ = record(moe, tmp_path / "t", **settings)
    assert answer.logprobs == resident(moe)[1]
    with colibri_jax.load(moe) as model:
        experts = np.asarray(model.routing(TOKENS[:20] + answer.token_ids[:-1]).experts)
    wanted = Counter((layer, token * (token >= 20), expert) for (layer, token, _), expert in np.ndenumerate(experts))
    uses = [line for line in lines(tmp_path / "t") if "event" not in line and line["req"] == "q-1"]
    assert all(line.keys() >= BASIC and (line["stage"] == "decode") == (line["token"] > 0) for line in uses)
    routed = [((u["layer"], u["token"], u["expert"]), u["uses"]) for u in uses if u["role"] == "expert"]
    assert sorted(routed) == sorted(wanted.items())
    assert Counter(line["layer"] for line in uses if line["role"] == "dense") == dict.fromkeys(range(4), 12)
    assert ("promote" in read_trace(tmp_path / "t").to_json()["events"]) == ("device_memory" in settings)


def test_the_traced_bytes_are_the_engine_s_and_the_kernel_s(source, tmp_path):
    answers, counted = record(source, tmp_path / "t", hot_layer_limit=limits(source)["half"])
    trace, every = read_trace(tmp_path / "t"), lines(tmp_path / "t")
    frame, origins = trace.to_pandas(), trace.to_json()["origins"]
    assert frame[frame.source == "disk"].bytes.sum() == counted["missed_bytes"] > 0
    assert frame[frame.prefetched].source.unique().tolist() == ["disk"]
    assert sum(line["bytes"] for line in every if line.get("event") == "evict") == counted["evicted_bytes"] > 0
    assert sum(line.get("wait_ms", 0) for line in every) == pytest.approx(1000 * counted["wait_s"], abs=0.5)
    assert origins["traced_read_bytes"] == sum(answer.disk_read_bytes for answer in answers)
    assert origins["unused_guess_bytes"] == counted["wasted_bytes"]
    if describe_disk(tmp_path).filesystem in ("ext4", "xfs"):
        assert origins["page_cache_bytes"] == 0
    # Reads this small may all end before they are waited for, so the share may be zero.
    waited_ms = sum(line.get("wait_ms", 0) for line in every if line.get("stage") == "prefill")
    prefill_ms = sum(line.get("prefill_ms", 0) for line in every)
    assert waited_ms < prefill_ms
    assert trace.total["prefill_disk_share"] == pytest.approx(waited_ms / prefill_ms)


def test_a_slow_disk_has_a_share_of_the_prefill(moe, tmp_path, monkeypatch):
    read = TensorStorePiece.read
    monkeypatch.setattr(TensorStorePiece, "read", lambda piece: time.sleep(0.01) or read(piece))
    with colibri_jax.load(moe, trace=tmp_path / "t", hot_layers=0, reader="tensorstore", prefetch=False) as model:
        model.generate(TOKENS[:20], max_tokens=1)
    assert 0 < read_trace(tmp_path / "t").total["prefill_disk_share"] < 1


def test_the_page_cache_is_told_from_the_disk(moe, tmp_path):
    record(moe, tmp_path / "t", hot_layers=0, reader="mmap")
    origins = read_trace(tmp_path / "t").to_json()["origins"]
    assert origins["page_cache_bytes"] > 0.8 * origins["traced_read_bytes"]


def test_a_trace_is_added_to_and_no_other_file_is_touched(moe, dense, tmp_path, caplog):
    record(moe, path := tmp_path / "t")
    os.truncate(path, path.stat().st_size - 30)
    record(moe, path)
    assert len({request["req"] for request in read_trace(path).requests}) == 4
    assert "It is skipped; the rest is analysed" in caplog.text
    for source, victim in (dense, path), (moe, moe):
        content = victim.read_bytes()
        with pytest.raises(SettingsError, match="not a trace of this model"):
            record(source, victim)
        assert victim.read_bytes() == content
    with pytest.raises(SettingsError, match=r"Cannot write the trace .* No such file"):
        record(moe, tmp_path / "absent/t")


def test_a_full_disk_ends_the_trace_at_a_whole_line_and_not_the_answer(moe, tmp_path, caplog):
    with colibri_jax.load(moe, trace=tmp_path / "t", compile_cache=False) as model:
        limit, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limit[1]))
        try:
            answer = model.generate(TOKENS[:20], max_tokens=12, ignore_eos=True)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limit)
            signal.signal(signal.SIGXFSZ, handler)
    assert answer.logprobs == resident(moe)[1]
    assert caplog.text.count("The trace ends here") == 1
    assert len(lines(tmp_path / "t")) > 80


ROWS = [
    ("a", 0, "disk", 30, "prefill"),
    ("a", 1, "resident", 0, "prefill"),
    ("a", 0, "disk", 10, "decode"),
    ("a", 1, "resident", 0, "decode"),
    ("b", 0, "disk", 20, "prefill"),
    ("b", 1, "disk", 5, "prefill"),
]


@pytest.mark.parametrize("how", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}], ids=["plain", "windows"])
def test_five_keys_are_enough(tmp_path, how):
    trace = read_trace(basic(tmp_path / "t", ROWS, **how))
    keys = "hit_rate", "reads_per_cold_block", "reread_share", "prefill_wait_ms", "decode_wait_ms", "prefill_disk_share"
    assert [[row[key] for key in keys] for row in (*trace.layers, *trace.requests)] == [
        [0, 1.5, 0.5, 50, 10, None],
        [2 / 3, 1, 0, 5, 0, None],
        [0.5, 2, 0, 30, 10, None],
        [0, 1, 0.5, 25, 0, None],
    ]
    assert (trace.verdict, trace.worst_layers) == ("uncertain", ["layer 0", "layer 1"])
    assert "More hot layers" in repr(trace)
    assert read_trace(basic(tmp_path / "t", ROWS[1:4])).verdict == "uncertain"
    assert [row["Belady"] for row in trace.replay(sizes=["50%", "100%"])] == [0.5, 1]


def test_the_command_names_the_layers_that_got_worse_and_keeps_names_as_text(tmp_path):
    earlier = basic(tmp_path / "a", [("<b>\x1b[2J", layer, "resident", 0, "decode") for layer in range(3)])
    later = basic(tmp_path / "b", [("r", 0, "resident", 0, "decode"), ("r", 2, "disk", 9, "decode")])
    assert [row["name"] for row in json.loads(colibri("trace", earlier, later, "--json")[0])["worse"]] == ["layer 2"]
    assert not read_trace(later).compare(read_trace(earlier))
    assert "\x1b" not in repr(read_trace(earlier))
    assert "&lt;b&gt;" in read_trace(earlier)._repr_html_()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "records no use"),
        (b'{"req":"a","layer":0,"sou', "Line 1 was cut off"),
        (b'{"req":"a","layer":0,"source":"ram","stage":"decode"}\n', "'ram' - at `\\$.source`"),
        (b'{"req":"a"}\n', "a use needs req, layer"),
        ('{"req":"a"}\n'.encode("utf-16"), "UTF-8"),
        (b'{"event":"start","version":3}\n', "version 3"),
        (b"x" * 100_000, "over 65536 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_trace_is_refused_with_its_cause(tmp_path, content, message):
    (tmp_path / "t").write_bytes(content)
    with pytest.raises(RecordError, match=message):
        read_trace(tmp_path / "t")


@given(st.data())
def test_a_trace_that_is_cut_anywhere_keeps_its_whole_lines(tmp_path_factory, data):
    whole = (ROOT / "checkpoints/trace-v1.jsonl").read_text()
    text = whole[: data.draw(st.integers(600, len(whole)))]
    (path := tmp_path_factory.getbasetemp() / "cut").write_text(text)
    trace = read_trace(path)
    assert trace.total["uses"] == sum('"source"' in line and line.endswith("}") for line in text.splitlines())
    assert trace.to_json() and repr(trace)


@pytest.mark.parametrize("version", [1, 2])
def test_a_trace_that_pandas_has_written_again_reads_the_same(tmp_path, version):
    original = ROOT / f"checkpoints/trace-v{version}.jsonl"
    pandas.read_json(original, lines=True).to_json(tmp_path / "t", orient="records", lines=True)
    assert repr(read_trace(tmp_path / "t")) == repr(read_trace(original))


def test_a_trace_of_version_1_opens():
    trace = read_trace(ROOT / "checkpoints/trace-v1.jsonl")
    assert [request["req"] for request in trace.requests] == ["q-1"]
    assert trace.to_json()["origins"]["traced_read_bytes"] > 0
    assert trace.replay(sizes=["100%"])[0]["lru"] > 0
    assert (trace.verdict, "not recorded" in trace.reason) == ("uncertain", True)


def test_a_trace_of_version_2_opens():
    trace = read_trace(ROOT / "checkpoints/trace-v2.jsonl")
    assert (trace.verdict, "saves nothing" in trace.reason) == ("not-paying", True)


def test_a_trace_of_version_1_is_added_to_and_judged_by_its_last_run(tmp_path):
    path = shutil.copy(ROOT / "checkpoints/trace-v1.jsonl", tmp_path / "t")
    with colibri_jax.load(ROOT / "checkpoints/tiny-v1", trace=path, hot_layers=0, compile_cache=False) as model:
        model.generate("Why?", max_tokens=2)
        held = model.counters()["weights_bytes"]
    ending, trace = lines(path)[-1], read_trace(path)
    assert ending["weights_bytes"] == held < ending["rss_bytes"] <= ending["peak_rss_bytes"]
    assert 0 < ending["compile_ms"] < ending["prefill_ms"] + ending["decode_ms"]
    assert len(trace.requests) == 2 and "in the last of its runs" in repr(trace)
    assert "(predicted)" in trace.reason and trace.verdict != "paying"


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans()), max_size=12), st.integers(1, 4))
def test_replayed_belady_is_the_best_there_is_and_lru_is_lru(uses, capacity):
    uses = [*uses, (0, True)]
    visits = [Visit(slice(0, 5), np.array([b]), np.ones(1), 1, now, counted) for now, (b, counted) in enumerate(uses)]
    recording, counted = Recording(visits, np.ones(5, np.int64)), sum(counted for _, counted in uses)

    @cache
    def best(at, held):
        if at == len(uses):
            return 0
        block, is_counted = uses[at]
        choices = itertools.combinations(held | {block}, min(capacity, len(held | {block})))
        return (is_counted and block in held) + max(best(at + 1, frozenset(kept)) for kept in choices)

    def is_recent(at):
        return uses[at][0] in list(dict.fromkeys(block for block, _ in reversed(uses[:at])))[:capacity]

    assert hit_rates(recording, Belady(recording), [capacity]) == [best(0, frozenset()) / counted]
    assert hit_rates(recording, Lru(5), [capacity]) == [
        sum(c and is_recent(i) for i, (_, c) in enumerate(uses)) / counted
    ]


def test_replay_tells_a_policy_what_the_engine_told_it(moe, tmp_path):
    told = []

    class Listener(colibri_jax.Policy):
        def record(self, stage, shares, tokens, now):
            told.append((shares.tolist(), tokens))

    record(moe, tmp_path / "t", cache_size=0, policy=Listener)
    live = told[:]
    told.clear()
    rows = read_trace(tmp_path / "t").replay([Listener])
    assert told == live != []
    assert rows.to_pandas()[["lru", "frequency", "Listener", "Belady"]].mean().idxmax() == "Belady"
    out, _ = colibri("trace", "replay", tmp_path / "t", "--size", "40%", "--plot", tmp_path / "plot.svg")
    assert "Belady" in out and "hit rate, %" in (tmp_path / "plot.svg").read_text()
