"""The families of `tests/specimens` against their oracles."""

import functools

import jax
import numpy as np
import pytest

import colibri_jax
from colibri_jax.models.registry import FAMILIES
from colibri_jax.store.consistency import require_consistent
from experiments.emulator import emulated_gpu
from tests import tiny
from tests.models.checks import SAMPLED, TOKENS, always_draft, check_against_oracle, decoded, logits, make_all_cold
from tests.specimens import specimens

SPECIMENS = specimens()
DESIGNS = [name for name, specimen in SPECIMENS.items() if specimen.is_design]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name, which):
        folder, specimen = tmp_path_factory.mktemp(name), SPECIMENS[name]
        return folder, specimen.saved(folder, specimen.shapes[which])(TOKENS), specimen.tolerance

    return save


def test_every_family_is_held_against_an_oracle():
    assert {*SPECIMENS, *tiny.FAMILY_SHAPES} == set(FAMILIES)


@pytest.mark.parametrize("name", SPECIMENS)
def test_one_shape_agrees_and_has_the_same_bits_all_cold_in_a_batch_and_after_rollbacks(saved, name):
    folder, oracle, tolerance = saved(name, 0)
    prompts = [TOKENS[:70], TOKENS[25:]]
    with colibri_jax.load(folder, batch_size=2, chunk_tokens=128) as model:
        assert model._engine.store.outline.family is FAMILIES[name]
        require_consistent(model._engine.store.outline, "", "")
        resident = check_against_oracle(model, oracle, tolerance)
        model._scheduler.speculator.propose = lambda *_: []
        alone = [model.generate(prompt, **SAMPLED) for prompt in prompts]

        make_all_cold(model)
        np.testing.assert_array_equal(decoded(model), resident)
        model._scheduler.speculator.propose = lambda *_: []
        together = model.generate_many(prompts, **SAMPLED)
        assert [each.logprobs for each in together] == [each.logprobs for each in alone]
        always_draft(model, [*prompts[0], *alone[0].token_ids, 0, 0])
        drafted = model.generate(prompts[0], **SAMPLED)
        assert (drafted.logprobs, drafted.accepted_tokens > 5) == (alone[0].logprobs, True)


@pytest.mark.parametrize("name", SPECIMENS)
def test_another_shape_agrees(saved, name):
    folder, oracle, tolerance = saved(name, 1)
    with colibri_jax.load(folder) as model:
        check_against_oracle(model, oracle, tolerance)


@pytest.mark.parametrize("name", DESIGNS)
def test_the_pure_function_and_the_gpu_agree_too(saved, name):
    folder, oracle, tolerance = saved(name, 1)
    with colibri_jax.load(folder) as model:
        pure = jax.jit(colibri_jax.forward)(model.params(), np.array(TOKENS))
    np.testing.assert_allclose(pure, oracle, atol=tolerance)
    with emulated_gpu():
        np.testing.assert_allclose(logits(folder, device="gpu", context=128), oracle, atol=tolerance)
