"""Real trials, each a process of its own."""

import itertools
import json
import os
import shutil

import pytest

import colibri_jax
from colibri_jax import RecordError, SettingsError
from colibri_jax.lab.ablations import ablation
from colibri_jax.lab.ablations.launch import cgroup_fault, launch
from colibri_jax.lab.ablations.run_folder import Row, read_rows, read_run
from colibri_jax.lab.ablations.spec import Conditions
from colibri_jax.lab.ablations.trial import Job
from colibri_jax.lab.prose import prose_tokens
from colibri_jax.machine.disk import describe_disk
from colibri_jax.notation.sizes import MIB
from colibri_jax.store.locate import locate
from colibri_jax.store.records.routing import routing_path
from tests.cli.test_commands import colibri

POLICY = """
import colibri_jax
import own_helper

class Newest(colibri_jax.Policy):
    def record(self, stage, shares, tokens, now):
        self.worth[stage] = -now
"""


def test_a_spec_runs_with_a_policy_beside_it_and_judges_quality(moe, tmp_path, monkeypatch):
    (tmp_path / "own_policy.py").write_text(POLICY)
    (tmp_path / "own_helper.py").touch()
    (spec := tmp_path / "spec.yaml").write_text(
        "base: {hot_layer_limit: 50%}\nvary: {policy: ['own_policy:Newest'], kv_dtype: [q8]}\n"
        "repeats: 1\nquality: true\ntrace: true\nprompt_tokens: 70\nmax_tokens: 6\n"
    )
    routing_path(store := locate(moe).open().path).unlink(missing_ok=True)
    monkeypatch.setenv("COLIBRI_MEMORY", "1M")
    result = json.loads(colibri("ablate", spec, "--model", moe, "--out", run := tmp_path / "run", "--json")[0])
    monkeypatch.delenv("COLIBRI_MEMORY")
    untiered, own, kv = result["summary"]
    assert [each["status"] for each in (untiered, own, kv)] == ["ok"] * 3
    assert untiered["read_bytes"] == own["kl"] == 0 < kv["kl"] < 0.1
    assert own["predicted_mean_token_ms"] > 0 and own["idle_rss_bytes"] <= own["peak_rss_bytes"]
    hashes = [trial["output_hash"] for trial in result["trials"]]
    assert hashes[0] == hashes[1] != hashes[2]
    assert not routing_path(store).exists()
    assert (
        colibri_jax.read_trace(run / "traces/1-0.jsonl").to_json()["origins"]["traced_read_bytes"] == own["read_bytes"]
    )
    assert (run / "code/own_policy.py").read_text() == POLICY
    (tmp_path / "own_policy.py").write_text(POLICY.replace("-now", "now"))
    assert "other code" in colibri("ablate", spec, "--model", moe, "--out", run, status=1)[1]
    timed = [row for row in read_rows(run) if row.repeat is not None]
    assert [request["prompt_tokens"] for request in timed[0].requests] == [70, 70]
    assert len({row.plan["budget_bytes"] for row in timed}) == 1
    with colibri_jax.load(moe, context=76) as model:
        assert own["perplexity"] == pytest.approx(model.perplexity(prose_tokens(model, 76)), rel=1e-5)


def trial(moe, tmp_path, settings=(), timeout_s=300, is_confined=False, **conditions):
    store, asked = str(locate(moe).open().path), Conditions(max_tokens=3, **conditions)
    return launch(Job(store, dict(settings), asked, ["the dog"], is_confined=is_confined), [tmp_path], timeout_s)


def test_a_cold_trial_reads_from_the_disk_and_a_warm_conversation_does_not(moe, tmp_path):
    settings = {"hot_layers": 0, "reader": "mmap", "heat_profile": False}
    warm = trial(moe, tmp_path, settings, cache="warm", rounds=3)
    assert [request["cached_tokens"] > 0 for request in warm.requests] == [False, True, True]
    if describe_disk(locate(moe).path).filesystem in ("ext4", "xfs"):
        cold = trial(moe, tmp_path, settings, cache="cold")
        assert cold.figures["kernel_read_bytes"] > 200_000
        # Now and then the kernel has dropped a library's pages, which count too.
        warm_ones = itertools.chain([warm], (trial(moe, tmp_path, settings, cache="warm") for _ in range(4)))
        assert any(each.figures["kernel_read_bytes"] < 200_000 for each in warm_ones)


def test_a_trial_that_is_refused_or_stopped_is_a_result(moe, tmp_path):
    refused = trial(moe, tmp_path, {"memory": "1M"})
    assert (refused.status, "smallest that works" in refused.message) == ("refused", True)
    assert trial(moe, tmp_path, timeout_s=0.05).status == "timeout"


@pytest.mark.skipif(bool(cgroup_fault()), reason="No cgroup can be made here.")
def test_a_trial_over_its_limit_is_killed(moe, tmp_path):
    row = trial(moe, tmp_path, is_confined=True, memory_limit=16 * MIB)
    assert (row.status, "under a limit of 16.0 MiB" in row.message) == ("killed", True)


@pytest.fixture
def launched(monkeypatch, tmp_path):
    """The timed jobs, none of which is run. The fifth is interrupted."""
    jobs = []

    def pretend(job, code, timeout_s):
        jobs.extend([job] * job.is_timed)
        if job.is_timed and len(jobs) == 5:
            raise KeyboardInterrupt
        return Row(figures={"mean_token_ms": 1})

    monkeypatch.setattr(ablation, "launch", pretend)
    monkeypatch.chdir(tmp_path)
    return jobs


def test_trials_take_turns_and_a_run_resumes_and_runs_again_elsewhere(moe, dense, tmp_path, launched, monkeypatch):
    spec = {"model": moe, "vary": {"hot_layers": [0, 1, "all"]}}
    with pytest.raises(KeyboardInterrupt):
        colibri_jax.ablate(spec)
    rows = tmp_path / "runs/ablation/rows.jsonl"
    os.truncate(rows, rows.stat().st_size - 9)
    assert "3 of 9 trials" in colibri_jax.read_report(rows.parent).findings[0]
    with monkeypatch.context() as patch, pytest.raises(RecordError, match="the processor has changed"):
        patch.setattr(ablation.provenance, "cpu_name", lambda: "another")
        colibri_jax.ablate(spec)
    assert len(colibri_jax.ablate(spec).trials) == 9
    assert [job.settings["hot_layers"] for job in launched[:3] + launched[5:]] == [
        0,
        1,
        "all",
        1,
        "all",
        0,
        "all",
        0,
        1,
    ]
    assert len({job.settings["memory"] for job in launched}) == 1
    assert colibri_jax.ablate(rows.parent).path == rows.parent and len(launched) == 11
    assert colibri_jax.ablate(spec).path == tmp_path / "runs/ablation-2"
    moved = shutil.copytree(rows.parent, tmp_path / "moved")
    assert read_run(colibri_jax.ablate(moved, "again", model=dense).path).stores["hot_layers=0"]["model"] == dense.name
    with pytest.raises(RecordError, match="another spec"):
        colibri_jax.ablate(spec | {"repeats": 2}, moved)
    with pytest.raises(RecordError, match="not a run folder"):
        colibri_jax.ablate(spec, tmp_path)
    with pytest.raises(SettingsError, match="Cannot import absent:Thing"):
        colibri_jax.ablate({"model": moe, "vary": {"policy": ["absent:Thing"]}})


def test_a_limit_that_nothing_enforces_is_said_to_be_so(moe, launched, monkeypatch, caplog):
    monkeypatch.setattr(ablation, "cgroup_fault", lambda: "No cgroup.")
    report = colibri_jax.ablate({"model": moe, "vary": {"memory_limit": ["1G"]}, "baseline": "none"})
    assert "nothing enforces it" in caplog.text and "NOT enforced" in repr(report)
    assert (launched[0].settings["memory"], launched[0].is_confined) == (1 << 30, False)


def test_concurrent_requests_share_their_reads_and_give_the_same_output_in_any_batch(dense, tmp_path):
    base = {"hot_layers": 0, "concurrency": 3, "max_tokens": 8}
    spec = {"model": dense, "base": base, "vary": {"batch_size": [1, "default"]}, "baseline": "none", "repeats": 1}
    report = colibri_jax.ablate(spec, tmp_path / "run")
    in_turn, together = report.summary
    assert in_turn["read_bytes"] > 2 * together["read_bytes"] > 0 < together["total_tok_s"]
    assert len({trial["output_hash"] for trial in report.trials}) == 1
