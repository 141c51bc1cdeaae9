"""The one rule, through traces and run folders whose figures are made up."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from colibri_jax import load, read_report, read_trace
from colibri_jax.lab.ablations import run_folder
from colibri_jax.lab.verdict import Evidence, Outcome, Range, judge
from colibri_jax.notation.sizes import GIB, MIB, format_size
from tests.lab.test_report import made_up

RUNTIME = 200 * MIB


def traced(path, *, weights=800 * MIB, held=300 * MIB, budget=8 * GIB, passes=40, prefill=(10, 0), **more):
    """Each decoding pass takes 100 ms and makes one read. `prefill` is the prompt's time, and its wait."""
    timing = {"read_ms": more.pop("read_ms", 5), "wait_ms": more.pop("wait_ms", 0)}
    compile_ms, plan = more.pop("compile_ms", 0), {"weights_bytes": weights, "runtime_bytes": RUNTIME}
    lines = [{"event": "start", "version": 2, "budget_bytes": budget, "plan": plan, "one_call": True, **more}]
    use = {"req": "a", "layer": 0, "source": "disk"}
    lines += [use | {"stage": "prefill", "token": 0, "tokens": 9, "read_ms": prefill[1]}]
    for token in range(9, 9 + passes):
        decoding = use | {"stage": "decode", "token": token}
        lines += [decoding | timing, *[decoding | {"source": "resident"}] * 3]
    times = {"prefill_ms": prefill[0] + compile_ms, "decode_ms": 100 * passes, "compile_ms": compile_ms}
    memory = {"weights_bytes": held, "rss_bytes": RUNTIME + held, "peak_rss_bytes": RUNTIME + held}
    path.write_text(
        "".join(json.dumps(line) + "\n" for line in [*lines, {"event": "request", "req": "a"} | times | memory])
    )
    return read_trace(path)


@pytest.mark.parametrize(
    ("run", "verdict", "words"),
    [
        pytest.param({}, "paying", "against 1000 MiB untiered (predicted); 50% saved", id="cheap"),
        pytest.param({"held": 800 * MIB}, "not-paying", "saves nothing", id="nothing saved"),
        pytest.param({"prefill": (300, 250)}, "paying", "6% to 16% lost", id="a short prompt that waits"),
        pytest.param({"prefill": (30_000, 25_000)}, "not-paying", "at least 3.78x", id="a long one"),
        pytest.param({"wait_ms": 60, "read_ms": 60}, "not-paying", "at least 60% lost", id="decoding waits"),
        pytest.param({"wait_ms": 60, "compile_ms": 60_000}, "not-paying", "60% to", id="compiling hides nothing"),
        pytest.param({"read_ms": 90}, "uncertain", "takes from the cores", id="reads that compute never waits for"),
        pytest.param({"one_call": False}, "uncertain", "at least 1.00x", id="steps from Python"),
        pytest.param({"reader": "mmap"}, "uncertain", "at least 1.00x", id="page faults"),
        pytest.param({"passes": 3}, "uncertain", "Too few tokens", id="few tokens"),
    ],
)
def test_a_trace_weighs_memory_against_speed(tmp_path, run, verdict, words):
    trace = traced(tmp_path / "t", **run)
    assert trace.verdict == verdict
    assert words in trace.reason


def test_a_model_larger_than_its_budget_is_not_told_to_stay_resident(tmp_path):
    trace = traced(tmp_path / "t", weights=5900 * MIB, held=2 * GIB, budget=3 * GIB, wait_ms=50, prefill=(300, 250))
    assert (trace.verdict, "could not run otherwise in 3.00 GiB" in trace.reason) == ("necessary", True)
    assert [step.split(":")[0] for step in trace.next_steps] == ["More hot layers", "A faster disk"]


def test_a_slow_run_is_told_of_more_hot_layers_though_most_uses_hit(tmp_path):
    trace = traced(tmp_path / "t", wait_ms=60)
    assert trace.total["hit_rate"] > 0.7
    assert trace.next_steps[0].startswith("More hot layers")


@pytest.mark.parametrize(
    ("tiered", "self_check", "verdict"),
    [
        ({"peak_rss_bytes": 500, "mean_token_ms": 24}, "pays", "paying"),
        ({"peak_rss_bytes": 500, "mean_token_ms": 24, "first_ttft_s": 0.05}, "pays", "paying"),
        ({"peak_rss_bytes": 500, "mean_token_ms": 20, "first_ttft_s": 9}, "only trades speed for room", "not-paying"),
        ({"peak_rss_bytes": 900, "mean_token_ms": 24}, "only trades speed for room", "not-paying"),
        ({"peak_rss_bytes": 200, "mean_token_ms": 53}, "only trades speed for room", "not-paying"),
        ({"peak_rss_bytes": 990, "mean_token_ms": 20}, "saves nothing", "not-paying"),
        ({"peak_rss_bytes": 1030, "mean_token_ms": 40}, "saves nothing", "not-paying"),
        ({"peak_rss_bytes": 700, "mean_token_ms": [20, 25, 35]}, "uncertain", "uncertain"),
        ({"mean_token_ms": 200, "plan": {"budget_bytes": 500, "weights_bytes": 800}}, "necessary", "necessary"),
    ],
)
def test_an_ablation_weighs_memory_against_speed(tmp_path, tiered, self_check, verdict):
    untiered = {"peak_rss_bytes": 1000, "mean_token_ms": 20, "first_ttft_s": 0.01}
    report = made_up(tmp_path, {"hot_layers": [1]}, [untiered, tiered])
    assert (report.summary[1]["self_check"], report.summary[1]["verdict"]) == (self_check, verdict)
    assert report.summary[1]["reason"] in report.findings[0]
    assert any("More hot layers" in line for line in report.findings) == (self_check[:4] in ("only", "nece"))


def test_a_model_whose_baseline_was_refused_still_gets_its_verdict(tmp_path):
    tiered = {"peak_rss_bytes": 500, "weights_bytes": 300, "plan": {"budget_bytes": 500, "weights_bytes": 800}}
    row = made_up(tmp_path, {"hot_layers": [1]}, ["refused", tiered]).summary[1]
    assert (row["verdict"], row["least_saved_share"], "(predicted)" in row["reason"]) == ("necessary", 0.5, True)


def test_one_repeat_allows_no_verdict_on_speed(tmp_path):
    outcomes = [{"peak_rss_bytes": peak, "mean_token_ms": 20} for peak in (1000, 500)]
    report = made_up(tmp_path, {"hot_layers": [1]}, outcomes)
    assert report.summary[1]["verdict"] == "paying"
    rows = tmp_path / run_folder.ROWS
    rows.write_text("".join(rows.read_text().splitlines(keepends=True)[::3]))
    row = read_report(tmp_path).summary[1]
    assert (row["verdict"], row["reason"][:9]) == ("uncertain", "One trial")


def ranges(least, most):
    return st.lists(st.floats(least, most), min_size=2, max_size=2).map(lambda ends: Range(*sorted(ends)))


@given(ranges(100, 1000), ranges(100, 1000), ranges(0.5, 4), st.data())
def test_a_verdict_holds_for_every_run_within_its_ranges(peak, untiered, slowdown, data):
    def outcome(*figures):
        keys = "peak_bytes", "untiered_peak_bytes", "slowdown"
        return judge(Evidence(generated_tokens=99, **dict(zip(keys, figures, strict=True)))).outcome

    points = [data.draw(st.floats(*each)) for each in (peak, untiered, slowdown)]
    wide, exact = outcome(peak, untiered, slowdown), outcome(*(Range(point, point) for point in points))
    assert exact is not Outcome.UNCERTAIN
    assert wide is Outcome.UNCERTAIN or wide.word == exact.word
    assert exact is not Outcome.PAYS or points[0] < points[1]


def test_a_trace_is_judged_by_the_plan_that_ran_last(moe, tmp_path):
    with load(moe, context=64, memory="2G", trace=tmp_path / "t") as model:
        model.generate([5, 6], max_tokens=2)
        plan = model.replan(memory=model.replan(hot_layers=0).least_budget_bytes)
        model.generate([7, 8], max_tokens=2)
    trace = read_trace(tmp_path / "t")
    assert (trace.verdict, len(trace.requests)) == ("necessary", 2)
    assert format_size(plan.budget_bytes) in trace.reason
