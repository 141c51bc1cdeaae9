"""Reports of run folders whose figures are made up."""

import csv
import html.parser

import pytest

from colibri_jax import RecordError, read_report
from colibri_jax.lab.ablations import run_folder
from colibri_jax.lab.ablations.run_folder import Row, Run
from colibri_jax.lab.ablations.spec import read_spec
from colibri_jax.lab.ablations.variants import variants_of
from tests.cli.test_commands import colibri
from tests.store.probes import ROOT


def made_up(folder, vary, outcomes, **more):
    """An outcome is a status, or figures, of which a list has one for each trial. A trial makes one request."""
    spec = read_spec({"model": "a/b", "vary": vary, **more})
    variants, blank = variants_of(spec), {"started": "", "versions": {}, "machine": {}, "stores": {}}
    run = Run(name=spec.method.name, repeats=3, available_bytes=1, cgroup_fault=None, variants=variants, **blank)
    run_folder.write_run(folder, run, spec.to_yaml())
    for variant, outcome in zip(variants, outcomes, strict=True):
        for repeat in range(3):
            if isinstance(outcome, str):
                run_folder.add_row(folder, Row(variant=variant.name, repeat=repeat, status=outcome, message="Why."))
                continue
            figures = {key: value[repeat] if isinstance(value, list) else value for key, value in outcome.items()}
            plan = {"cold_bytes": int(variant.name != variant.baseline), "predicted_peak_bytes": 1}
            requests = [{"prompt_tokens": 20, "ttft_s": figures.get("first_ttft_s", 0)}]
            extra = {
                "output_hash": figures.pop("hash", "0"),
                "plan": plan | figures.pop("plan", {}),
                "requests": requests,
            }
            run_folder.add_row(folder, Row(variant=variant.name, repeat=repeat, figures=figures, **extra))
    return read_report(folder)


def test_noise_is_no_difference_and_the_knee_follows_from_that(tmp_path):
    outcomes = [
        {"weights_bytes": step, "mean_token_ms": token, "first_ttft_s": first}
        for step, (token, first) in enumerate(
            [([50, 52, 90], 1), ([21, 22, 23], 2.1), ([21, 22, 23], 1.9), ([19, 20, 22], 1)]
        )
    ]
    report = made_up(tmp_path, {"hot_layers": [0, 8, 16, "all"]}, outcomes)
    frame = report.to_pandas().set_index("variant")
    assert frame.mean_token_ms.tolist() == [52, 22, 22, 20]
    assert (frame.least_mean_token_ms.iloc[0], frame.most_mean_token_ms.iloc[0]) == (50, 90)
    assert frame.mean_token_ms_versus.tolist()[:3] == ["2.60x", "no difference", "no difference"]
    assert frame.memory_stops_helping.tolist() == [False, True, False, False]
    assert not report.output_changed


def test_a_gap_that_is_small_beside_the_spread_is_no_difference(tmp_path):
    report = made_up(tmp_path, {"pin": [True]}, [{"mean_token_ms": ms} for ms in ([124, 134, 135], [137, 138, 159])])
    assert report.summary[1]["mean_token_ms_versus"] == "no difference"


def test_one_slow_trial_of_the_baseline_does_not_make_tiering_pay(tmp_path):
    outcomes = [{"mean_token_ms": ms, "peak_rss_bytes": 80} for ms in ([20, 20, 45], 60, 40, 10)]
    outcomes[0]["peak_rss_bytes"], outcomes[3]["plan"] = 100, {"weights_bytes": 50}
    rows = made_up(tmp_path, {"hot_layers": [0, 1], "model": ["small/one"]}, outcomes).summary[1:]
    assert [row["mean_token_ms_versus"] for row in rows] == ["3.00x", "2.00x, uncertain", "0.50x"]
    assert [row["self_check"] for row in rows] == ["only trades speed for room", "uncertain", "uncertain"]


def test_a_ladder_gives_its_slope_its_first_failure_and_what_dominates(tmp_path):
    rungs = [{"kv_bytes": n << 20, "peak_rss_bytes": (99 + 2 * n) << 20, "weights_bytes": 3 << 20} for n in (2, 4)]
    rungs = [rung | {"plan": {"cold_bytes": 0}} for rung in rungs]
    report = made_up(tmp_path, {"prompt_tokens": [2000, 4000, 8000]}, [*rungs, "killed"], baseline="none")
    assert report.findings[:4] == [
        "Each 1,000 tokens take 1.00 MiB of KV cache, and change the peak by 2.00 MiB.",
        "Context takes more memory than weights from prompt_tokens=4000 on.",
        "The first rung that fails is prompt_tokens=8000 (killed).",
        "prompt_tokens=8000 (killed): Why.",
    ]


def test_another_output_is_an_alarm_only_if_placement_caused_it(tmp_path):
    (tmp_path / "kv").mkdir()
    assert not made_up(tmp_path / "kv", {"kv_dtype": ["q8"]}, [{}, {"hash": "1"}]).output_changed
    (tmp_path / "trade").mkdir()
    assert not made_up(tmp_path / "trade", {"prefer_cached": [0.1]}, [{}, {"hash": ["0", "1", "2"]}]).output_changed
    made_up(tmp_path, {"policy": ["lru"]}, [{}, {"hash": ["0", "0", "1"]}])
    out, err = colibri("report", tmp_path, status=3)
    assert "OUTPUT CHANGED" in out.splitlines()[0] and "OUTPUT CHANGED" in err


def test_names_stay_text_in_the_page_and_in_csv(tmp_path):
    name, tags = "<script>$\\x{$</script>", []
    models = ["=1+1", name]
    made_up(tmp_path, {"model": models}, [{"mean_token_ms": 1}] * 2, name=name, baseline="none").save()
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.feed((tmp_path / "report.html").read_text())
    assert "svg" in tags and not {"script", "link", "img"} & set(tags)
    with (tmp_path / "report.csv").open() as file:
        assert [row["model"] for row in csv.DictReader(file)] == ["'=1+1", name]


def test_a_run_folder_of_version_1_opens_and_a_later_one_is_refused(tmp_path):
    report = read_report(ROOT / "checkpoints/run-v1")
    report.save(tmp_path)
    assert [row["status"] for row in report.summary] == ["ok", "ok", "refused"]
    assert report.summary[1]["kl"] == 0 < report.summary[1]["read_bytes"]
    assert report.summary[1]["self_check"] == "saves nothing"
    assert read_spec(ROOT / "checkpoints/run-v1/spec.yaml").vary
    (tmp_path / "run.json").write_text('{"version": 2}')
    with pytest.raises(RecordError, match="version 2"):
        read_report(tmp_path)


@pytest.mark.parametrize(
    ("lru_ms", "read_bytes", "verdict"),
    [
        ([30, 31, 32], 9, "policy=frequency is fastest. Against policy=frequency, policy=lru takes 1.55x the time."),
        (20, 9, "policy=frequency and policy=lru are equally fast."),
        ([19, 30, 40], 9, "none between policy=frequency and policy=lru, since their trials vary too much."),
        (30, 0, "none, since nothing was read from disk."),
    ],
)
def test_a_policy_ablation_gets_a_verdict(tmp_path, lru_ms, read_bytes, verdict):
    outcomes = [{"mean_token_ms": ms, "read_bytes": read_bytes} for ms in (20, lru_ms)]
    report = made_up(tmp_path, {"policy": ["frequency", "lru"]}, outcomes, baseline="none")
    assert any(line.startswith(f"Verdict on policy: {verdict}") for line in report.findings)


def test_a_report_states_its_workload_its_base_its_outputs_and_its_columns(tmp_path):
    more = {"base": {"context": 777, "max_tokens": 21}, "prompts": ["Why <so>?"]}
    report = made_up(tmp_path, {"policy": ["lru"]}, [{"mean_token_ms": 1, "p95_token_ms": 2}] * 2, **more)
    for text in repr(report), html.unescape(report._repr_html_()):
        assert "Why <so>?" in text and "context=777" in text and "20 prompt tokens and 21 generated" in text
        assert "Outputs were identical in all 6 trials" in text
        assert "p95: 95% of them were shorter" in text and "swap:" not in text
    (tmp_path / "kv").mkdir()
    report = made_up(tmp_path / "kv", {"kv_dtype": ["q8"]}, [{}, {"hash": "1"}])
    assert "Outputs differ from those of untiered in kv_dtype=q8" in report.findings[-1]
