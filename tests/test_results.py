"""The performance page says what the benchmark's data says."""

from pathlib import Path

import pytest

from experiments import table
from experiments.chart import draw
from experiments.results import (
    OWN,
    PEER,
    PLAIN,
    VERSION,
    Machine,
    Result,
    Results,
    Run,
    Target,
    read_results,
    write_results,
)

DOCS = Path(__file__).parent.parent / "docs"
MACHINE = Machine("A processor", 2, 23, "3.11", "0.10")


def result_of(target, runs, commit="abc1234"):
    return Result(commit, "2026-01-02T03:04:05+00:00", 1.0, "m.gguf", 1, None, 32, "tok/s", "f5e6915", target, runs)


def decoding(own, plain, share):
    return [Run(PEER, 1, ("-a",)), Run(OWN, own), Run(PLAIN, plain, figures={"share_of_bound": share})]


@pytest.mark.quick
def test_the_pages_table_and_chart_are_those_of_the_data():
    if not (DOCS / "results.json").exists():
        pytest.skip("The benchmark has written no results.")
    results, page = read_results(DOCS / "results.json"), (DOCS / "performance.md").read_text("utf-8")
    assert page == table.with_table(page, results), "Run python -m experiments.chart."
    picture = (DOCS / "speed.svg").read_text("utf-8")
    assert all(f">{result.ratio:.2f}x " in picture for result in results.rows.values() if result.ratio)


def test_a_row_is_the_medians_of_the_runs_that_count(tmp_path):
    runs = [Run(PEER, 0.5, ("-slow",), left_out="slower flags"), Run(OWN, 1, left_out="compiled")]
    for peer, own, share in (2, 9, 0.5), (1, 8, 0.9), (4, 30, 0.6):
        runs += Run(PEER, peer, ("-a", "b")), Run(OWN, own)
        runs.append(Run(PLAIN, own + 1, figures={"share_of_bound": share, "decode_hit_rate": 0.7}))
    runs.append(Run(PLAIN, 0.1, figures={"belady_hit_rate": 0.8}, left_out="traced"))
    write_results(path := tmp_path / "r.json", Results(VERSION, MACHINE, {"x": result_of(Target(ratio=3), runs)}))
    page = table.with_table(f"before\n{table.BEGIN}\nstale\n{table.END}\nafter", results := read_results(path))
    assert (
        "| x | 9.00 tok/s | 2.00 llama.cpp | 4.50x | 3x | no: speculation | 0.900x | 60% | 70% | 80% | `-a b` |" in page
    )
    assert page.startswith("before\n") and page.endswith("\nafter") and "stale" not in page
    assert table.with_table(page, results) == page
    draw(results, picture := tmp_path / "speed.svg")
    assert ">4.50x " in picture.read_text("utf-8")


@pytest.mark.parametrize(
    ("target", "runs", "shortfalls"),
    [
        (Target(ratio=7, share_of_bound=0.85), decoding(7, 7.1, 0.85), []),
        (Target(ratio=7, share_of_bound=0.85), decoding(7, 7, 0.8), ["bound"]),
        (Target(ratio=7, share_of_bound=0.85, either=True), decoding(6, 6, 0.9), []),
        (Target(ratio=7, share_of_bound=0.85, either=True), decoding(6, 6, 0.8), ["ratio", "bound"]),
        (None, decoding(7, 7.2, 0.1), ["speculation"]),
        (Target(seconds=3), [Run(OWN, 3.1)], ["time"]),
        (Target(seconds=3), [Run(OWN, 2.9)], []),
    ],
)
def test_a_missed_target_is_named(target, runs, shortfalls):
    assert result_of(target, runs).shortfalls == shortfalls


def test_rows_of_different_commits_are_told_apart():
    rows = {name: result_of(None, decoding(1, 1, 1), commit) for name, commit in [("x", "aaa"), ("y", "bbb")]}
    assert "commit aaa on 2026-01-02 (x); at commit bbb on 2026-01-02 (y)" in table.markdown(Results(1, MACHINE, rows))


@pytest.mark.parametrize(("text", "message"), [('{"version": 99}', "version 99"), ('{"version": 1}', "machine")])
def test_a_file_that_is_not_understood_is_refused(tmp_path, text, message):
    (path := tmp_path / "r.json").write_text(text)
    with pytest.raises(SystemExit, match=message):
        read_results(path)
