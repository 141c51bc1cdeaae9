"""A family from outside the package gets all of the engine through the `Family` interface alone."""

import dataclasses
import json
import runpy

import jax
import numpy as np
import pytest

import colibri_jax
from colibri_jax.models.registry import FAMILIES
from colibri_jax.plan import make_plan
from tests.models import two_streams

TOKENS = np.random.default_rng(1).integers(0, 200, 70).tolist()
GREEDY = {"max_tokens": 6, "ignore_eos": True}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(FAMILIES, "two_streams", two_streams.FAMILY)
        folder = tmp_path_factory.mktemp("two_streams")
        yield folder, two_streams.save(folder)


@pytest.fixture(scope="module")
def resident(saved):
    with colibri_jax.load(saved[0], speculation=False) as model:
        yield model


def test_it_is_imported_and_matches_its_oracle(saved, resident):
    np.testing.assert_allclose(resident.logits(TOKENS), two_streams.oracle(saved[1], TOKENS), atol=1e-4)
    manifest = json.loads((resident.store.path / "manifest.json").read_text())
    assert manifest["config"].items() >= two_streams.SHAPE.items()


def test_it_is_planned(saved):
    plan = make_plan(saved[0], hot_layers=1, context=128, disk_rate="1G")
    assert (plan.verdict, plan.hot_layers, len(plan.layer_bytes)) == ("tiered", 1, 4)
    assert plan.kv_bytes == 4 * 128 * 2 * 64 * 4  # Layers, tokens, keys and values, their width, float32.
    assert plan.speed.disk_bytes_per_token > 0


@pytest.mark.parametrize("placement", [{"hot_layers": 0}, {"hot_layers": [1, 2], "chunk_tokens": 16}])
def test_it_streams_and_batches_with_the_same_bits(saved, resident, placement):
    prompts = [TOKENS[:40], TOKENS[30:], TOKENS[:5]]
    alone = [resident.generate(prompt, **GREEDY) for prompt in prompts]
    with colibri_jax.load(saved[0], batch_size=3, **placement) as model:
        together = model.generate_many(prompts, **GREEDY)
        assert np.array_equal(model.logits(TOKENS), resident.logits(TOKENS))
    assert [(each.token_ids, each.logprobs) for each in together] == [(each.token_ids, each.logprobs) for each in alone]
    assert together[0].disk_read_bytes > 0


def test_its_routing_by_token_id_is_prefetched_without_a_wasted_read(saved, tmp_path):
    with colibri_jax.load(saved[0], hot_layers=0, speculation=False, trace=tmp_path / "trace") as model:
        model.generate(TOKENS[:1], **GREEDY)
        table = saved[1]["layers.2.experts_of_token"].reshape(-1, 2)
        assert np.array_equal(model.routing(TOKENS).experts[2], table[TOKENS])
    events = [json.loads(line) for line in (tmp_path / "trace").read_text().splitlines()]
    experts = [event for event in events if event.get("role") == "expert" and event["stage"] == "decode"]
    assert any(event.get("prefetched") for event in experts)
    assert not [event for event in experts if event.get("event") == "unused"]


def test_taps_see_and_change_the_stream_that_it_names(saved, resident):
    with resident.intervene(after_layer=lambda layer, hidden, positions: hidden * (2 if layer == 1 else 1)):
        found = resident.logits(TOKENS)
    expected = two_streams.oracle(saved[1], TOKENS, lambda layer, hidden: hidden * (2 if layer == 1 else 1))
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_experts_that_no_score_picks_cannot_be_masked(resident):
    with pytest.raises(colibri_jax.SettingsError, match="by score"), resident.intervene(masked_experts={1: [0]}):
        pass


def test_its_parameters_are_exported_and_run_as_a_pure_function(saved, resident, tmp_path):
    resident.export(tmp_path / "out")
    found = jax.jit(colibri_jax.forward)(colibri_jax.read_params(tmp_path / "out"), np.array(TOKENS))
    np.testing.assert_allclose(found, two_streams.oracle(saved[1], TOKENS), atol=1e-4)


@pytest.mark.parametrize("is_in_a_file", [True, False])
def test_a_change_to_its_code_is_never_answered_from_the_compiled_functions(saved, tmp_path, monkeypatch, is_in_a_file):
    def logits(scale):
        code = f"def head(ops, config, params, s, rows, n): return ops.linear(s.expert * {scale}, [rows], n)[0]"
        if is_in_a_file:
            (tmp_path / f"head{scale}.py").write_text(code)
            names = runpy.run_path(str(tmp_path / f"head{scale}.py"))
        else:
            exec(compile(code, "<a notebook's cell>", "exec"), names := {})
        monkeypatch.setitem(FAMILIES, "two_streams", dataclasses.replace(two_streams.FAMILY, head=names["head"]))
        with colibri_jax.load(saved[0], hot_layers=0) as model:
            return np.asarray(model.logits([1]))

    assert np.array_equal(2 * logits(1), logits(2))
