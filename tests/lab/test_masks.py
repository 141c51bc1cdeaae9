"""Masked experts as an axis of a spec."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import colibri_jax
from colibri_jax import SettingsError
from colibri_jax.lab.ablations import ablation
from colibri_jax.lab.ablations.masks import parse_mask
from colibri_jax.lab.ablations.run_folder import Row
from colibri_jax.lab.ablations.spec import read_spec
from colibri_jax.lab.ablations.trial import run_job
from colibri_jax.lab.prose import prose_tokens


def test_masks_are_judged_for_quality_where_the_baseline_does_not_fit(moe, tmp_path, monkeypatch, caplog):
    def launch(job, code, timeout_s):
        return Row(status="refused", message="Too large.") if job.settings.get("tiering") is False else run_job(job)

    monkeypatch.setattr(ablation, "launch", launch)
    base = {"hot_layers": 0, "context": 48, "max_tokens": 3}
    spec = {"model": moe, "base": base, "vary": {"masked_experts": ["all:0-1", "none"]}, "repeats": 1, "prompts": "a"}
    report = colibri_jax.ablate(spec, tmp_path / "run")
    assert "intervention" not in caplog.text
    untiered, masked, plain = report.summary
    with colibri_jax.load(moe, context=48) as model:
        tokens = prose_tokens(model, 48)
        unmasked = model.perplexity(tokens)
        with model.intervene(masked_experts={layer: [0, 1] for layer in range(4)}):
            assert masked["perplexity"] == pytest.approx(model.perplexity(tokens), rel=1e-5)
    assert masked["baseline_perplexity"] == plain["perplexity"] == pytest.approx(unmasked, rel=1e-5)
    assert (untiered["status"], plain["kl"]) == ("refused", 0) and masked["kl"] > 0 < masked["read_bytes"]
    assert len({trial["output_hash"] for trial in report.trials[1:]}) == 2 and not report.output_changed
    assert any(line.startswith("Quality of masked_experts=all:0-1, over 48 tokens") for line in report.findings)


def test_a_mask_is_text_or_a_dictionary_and_has_an_unmasked_run_beside_it(tmp_path):
    spec = read_spec({"model": "a/b", "vary": {"masked_experts": [{3: [0, 5], 4: range(2)}, "1-2: 7, 8; ALL:0"]}})
    assert spec.vary == {"masked_experts": [None, "3:0,5 4:0,1", "1-2:7,8 all:0"]} and spec.method.quality
    (tmp_path / "spec.yaml").write_text(spec.to_yaml())
    assert read_spec(tmp_path / "spec.yaml") == spec


@pytest.mark.parametrize(
    ("mask", "message"),
    [("3", "is not LAYERS:EXPERTS"), ("0:5-2", "backwards"), ("9:0", "layer 9"), ("0:99", "no expert 99")],
)
def test_a_bad_mask_is_refused_before_anything_runs(moe, tmp_path, mask, message):
    with pytest.raises(SettingsError, match=message):
        colibri_jax.ablate({"model": moe, "vary": {"masked_experts": [mask]}}, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_dense_model_has_nothing_to_mask(dense, tmp_path):
    with pytest.raises(SettingsError, match="is dense"):
        colibri_jax.ablate({"model": dense, "vary": {"masked_experts": ["0:0"]}}, tmp_path / "run")


@given(st.text("0123456789al:,-; ", max_size=12))
def test_any_text_is_refused_or_reads_back(text):
    try:
        mask = parse_mask(text)
    except SettingsError:
        return
    assert parse_mask(mask) == mask
