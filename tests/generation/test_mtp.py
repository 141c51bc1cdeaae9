"""A model's own multi-token-prediction layer drafts as transformers computes it, and changes no answer."""

import importlib
import pkgutil
import shutil
import subprocess
import sys

import numpy as np
import pytest

import colibri_jax
from colibri_jax.api.model import runtime_of
from colibri_jax.errors import ModelError, SettingsError
from colibri_jax.generation import speculation
from colibri_jax.models.drafting import families
from colibri_jax.models.drafting.predictors import FILES
from colibri_jax.plan import make_plan
from colibri_jax.store.importing.repair import find_damage, repair
from colibri_jax.store.progress import silent
from tests import grafted_predictors, predictors, tiny

PROMPT = predictors.TOKENS[:50]
WIDTH = 64


def make_count(tensors):
    """The model counts round its first tokens. Its MTP layer does too, from the hidden states alone."""
    for name, values in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            values *= 0.002
        elif name.endswith("norm.weight"):
            values[:] = 1
    successor = np.roll(np.eye(WIDTH, dtype=np.float32), 1, axis=0)
    tensors["model.embed_tokens.weight"] = np.eye(WIDTH, dtype=np.float32)[np.arange(300) % WIDTH]
    tensors["lm_head.weight"] = np.pad(successor, ((0, 300 - WIDTH), (0, 0)))
    tensors[f"model.layers.{predictors.GLM_LAYERS}.eh_proj.weight"] = np.pad(successor, ((0, 0), (WIDTH, 0)))


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    predictors.save(folder := tmp_path_factory.mktemp("counting"), "glm4_moe", make_count, n_routed_experts=24)
    return folder


@pytest.fixture(scope="module")
def random_glm(tmp_path_factory):
    model = predictors.save(folder := tmp_path_factory.mktemp("glm"), "glm4_moe")
    return folder, predictors.oracle_logits(folder, model)


@pytest.fixture
def steady_costs(monkeypatch):
    """A tiny model's times are noise. Only the MTP layer drafts."""
    best_choice = speculation.best_choice
    monkeypatch.setattr(speculation, "best_choice", lambda chances, *costs: best_choice(chances, 0.2, 0.05))
    monkeypatch.setattr(speculation, "look_up", lambda tokens, count: [])


def answers(model):
    first = model.generate(PROMPT, max_tokens=90, ignore_eos=True)
    second = model.generate(PROMPT + first.token_ids[:30], max_tokens=20, ignore_eos=True, temperature=0.8, seed=1)
    return [(each.token_ids, each.logprobs) for each in (first, second)], first, second


@pytest.mark.parametrize("family", ["glm_moe_dsa", "qwen3_5", "qwen4_exp"])
def test_its_logits_are_those_of_transformers(family, tmp_path):
    expected = predictors.oracle_logits(tmp_path, predictors.save(tmp_path, family))
    np.testing.assert_allclose(predictors.own_logits(tmp_path), expected, atol=1e-4)


def test_deepseek_v4s_logits_are_those_of_its_layer_on_the_joined_streams(tmp_path):
    expected = predictors.save_deepseek_v4(tmp_path)
    np.testing.assert_allclose(predictors.own_logits(tmp_path), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "design"),
    [
        *((family, {}) for family in grafted_predictors.SAVERS),
        ("inkling", {"is_sliding": False, "has_last_norm": True}),
    ],
)
def test_a_layer_unlike_the_models_last_gives_the_logits_of_transformers_modules(family, design, tmp_path):
    expected = grafted_predictors.SAVERS[family](tmp_path, **design)
    np.testing.assert_allclose(predictors.own_logits(tmp_path), expected, atol=1e-4)


def test_a_gguf_has_it_inside_or_beside_it(random_glm, tmp_path):
    folder, expected = random_glm
    for source in predictors.save_gguf(folder, tmp_path / "whole.gguf"), predictors.save_apart(folder, tmp_path)[0]:
        np.testing.assert_allclose(predictors.own_logits(source), expected, atol=1e-4)


@pytest.mark.usefixtures("steady_costs")
def test_a_right_layer_is_accepted_whether_it_streams_or_not_and_changes_no_bit(counting):
    with colibri_jax.load(counting, speculation=False) as model:
        plain, *_ = answers(model)
    with colibri_jax.load(counting, draft="mtp") as model:
        engine = runtime_of(model).scheduler.drafter.engine
        roomy = model.plan
        for memory, is_streamed in (None, False), (roomy.least_budget_bytes, True), (None, False):
            plan = model.replan(memory=memory)
            drafted, first, second = answers(model)
            assert drafted == plain
            assert first.accepted_tokens == first.guessed_tokens > 35
            assert second.cached_tokens
            assert second.accepted_tokens
            assert bool(engine.plan.cold_bytes) == is_streamed
            assert (
                engine.tiers.host.committed_bytes <= engine.outline.block_bytes - roomy.draft_bytes + plan.draft_bytes
            )


@pytest.mark.usefixtures("steady_costs")
def test_a_wrong_layer_changes_no_bit_and_comes_to_rest(random_glm):
    with colibri_jax.load(random_glm[0], speculation=False) as model:
        plain, *_ = answers(model)
    with colibri_jax.load(random_glm[0], draft="mtp") as model:
        drafter, asked_at = runtime_of(model).scheduler.drafter, []
        drafter.drafts = lambda tokens, drafts=drafter.drafts: asked_at.append(len(tokens)) or drafts(tokens)
        drafted, first, _ = answers(model)
    assert drafted == plain
    assert first.guessed_tokens > first.accepted_tokens
    assert sum(len(PROMPT) + 50 < length for length in asked_at) < 10  # Of 40 passes.


def test_its_store_is_repaired_from_the_models_source(counting, tmp_path):
    with colibri_jax.load(counting, draft="mtp", cold_dir=tmp_path) as model:
        store = runtime_of(model).scheduler.drafter.engine.store
    chunk = store.arrays.chunk(store.outline.blocks[-1])
    intact = chunk.read_bytes()
    chunk.write_bytes(bytes(len(intact)))
    repair(store, find_damage(store, deep=True, progress=silent), silent)
    assert chunk.read_bytes() == intact


def test_the_plan_needs_only_a_config_and_never_exceeds_a_budget(counting, tmp_path):
    shutil.copy(counting / "config.json", tmp_path)
    roomy = make_plan(tmp_path, draft="mtp", disk_rate="1G")
    assert roomy.least_budget_bytes > make_plan(tmp_path, disk_rate="1G").least_budget_bytes
    budgets = [roomy.least_budget_bytes + extra for extra in (0, 1 << 16, 1 << 18, 1 << 26)]
    plans = [make_plan(tmp_path, draft="mtp", disk_rate="1G", memory=budget) for budget in budgets]
    assert all(plan.predicted_peak_bytes <= plan.budget_bytes for plan in plans)
    assert plans[0].draft_bytes < plans[1].draft_bytes < plans[2].draft_bytes <= plans[3].draft_bytes


def test_every_predictor_is_listed_and_none_is_imported_unasked():
    found = {
        predictor.base.model_type: file.name
        for file in pkgutil.iter_modules(families.__path__)
        for predictor in importlib.import_module(f"{families.__name__}.{file.name}").PREDICTORS
    }
    assert found == FILES
    program = "import sys, colibri_jax.models.drafting.predictors; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout
    assert "drafting.predictors" in imported
    assert ".families" not in imported


def test_each_wrong_request_is_refused_with_its_cause(counting, dense, tmp_path):
    model, layer = predictors.save_apart(counting, tmp_path)
    tiny.save_hf(without := tmp_path / "without", "deepseek_v3")
    for source, draft, error, cause in (
        (dense, "mtp", ModelError, "not supported for llama"),
        (without, "mtp", ModelError, "has no MTP layer"),
        (without, layer, SettingsError, "MTP layer of a glm4moe .* is a deepseek2"),
        (layer, model, ModelError, "only a model's MTP layer"),
    ):
        with pytest.raises(error, match=cause):
            colibri_jax.load(source, draft=draft)
