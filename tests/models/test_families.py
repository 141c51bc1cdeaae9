"""Each family's logits against those of transformers, on tiny random models."""

import functools
import json

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import colibri_jax
from tests import tiny
from tests.models.checks import SAMPLED, TOKENS, always_draft, check_against_oracle, decoded, logits, make_all_cold
from tests.store.probes import ROOT, edit_json

ROPES = {
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 64},
    "longrope": {
        "short_factor": [1.0] * 8,
        "long_factor": np.linspace(1, 6, 8).tolist(),
        "factor": 4.0,
        "original_max_position_embeddings": 64,
    },
}


def expected(model):
    return tiny.logits_of(model, TOKENS)


# Between them, these have every operation.
DESIGNS = "llama", "granitemoe", "olmoe", "qwen3_next", "gpt_oss", "deepseek_v32"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        return folder, expected(tiny.save_hf(folder, model_type))

    return save


@pytest.mark.parametrize("model_type", tiny.FAMILY_SHAPES)
def test_safetensors_agree_with_transformers_in_prefill_and_decoding_at_any_budget(saved, model_type):
    folder, oracle = saved(model_type)
    with colibri_jax.load(folder) as model:
        resident = check_against_oracle(model, oracle)
        make_all_cold(model)
        np.testing.assert_array_equal(model.logits(TOKENS), resident)
        np.testing.assert_array_equal(decoded(model), resident)


@pytest.mark.parametrize("kernels", ["portable", "jax"])
@pytest.mark.parametrize("model_type", DESIGNS)
def test_the_other_kernels_agree_too(saved, model_type, kernels):
    folder, oracle = saved(model_type)
    np.testing.assert_allclose(logits(folder, kernels=kernels), oracle, atol=1e-4)


@pytest.mark.parametrize("model_type", DESIGNS[3:])
def test_the_pure_function_agrees_too(saved, model_type):
    folder, oracle = saved(model_type)
    with colibri_jax.load(folder) as model:
        np.testing.assert_allclose(jax.jit(colibri_jax.forward)(model.params(), np.array(TOKENS)), oracle, atol=1e-4)


@pytest.mark.parametrize("model_type", DESIGNS[3:])
def test_batching_prefix_reuse_and_speculation_change_no_bit(saved, model_type):
    folder, options = saved(model_type)[0], SAMPLED
    prompts = [TOKENS[:70], TOKENS[:70], [*TOKENS[:40], 1, 2], [*TOKENS[:40], 3], TOKENS[50:]]
    with colibri_jax.load(folder, prefix_reuse=False, speculation=False) as model:
        alone = model.generate_many(prompts, **options)
        longer = model.generate(follow_up := [*prompts[0], *alone[0].token_ids, 5], **options)
    with colibri_jax.load(folder, batch_size=3, hot_layers=1, chunk_tokens=64) as model:
        assert [each.logprobs for each in model.generate_many(prompts, **options)] == [each.logprobs for each in alone]
        always_draft(model, [*prompts[0], *alone[0].token_ids, 0, 0])
        guessed = model.generate(prompts[0], **options)
        assert (guessed.logprobs, guessed.accepted_tokens > 5) == (alone[0].logprobs, True)
        again = model.generate(follow_up, **options)
        assert (again.logprobs, again.cached_tokens >= 70) == (longer.logprobs, True)
        cached = [model.generate([*TOKENS[:30], end], **options).cached_tokens for end in (7, 8)]
        assert cached[1] == 30


@pytest.mark.parametrize(("family", "has_tower"), [("qwen3_5_moe", True), ("qwen3_moe", False)])
def test_a_multimodal_checkpoint_runs_and_says_if_it_reads_no_pictures(saved, tmp_path, caplog, family, has_tower):
    folder, oracle = saved(family)
    tensors = {
        name.replace("model.", "model.language_model.", 1): each for name, each in tiny.hf_weights(folder).items()
    }
    others = dict.fromkeys(["model.visual.blocks.0.norm1.bias", "mtp.fc.weight"], np.ones(4, np.float32))
    save_file(tensors | others, tmp_path / "model.safetensors")
    text = json.loads((folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family, "text_config": text}))
    np.testing.assert_allclose(logits(tmp_path), oracle, atol=1e-4)
    assert ("Only its text model runs" in caplog.text) != has_tower


def test_a_clamp_that_binds_agrees(tmp_path):
    oracle = tiny.save_hf(tmp_path, "gpt_oss", swiglu_limit=0.5, intermediate_size=64)
    np.testing.assert_allclose(logits(tmp_path), expected(oracle), atol=1e-4)


@pytest.mark.parametrize(("kv_dtype", "most"), [("f16", 0.003), ("q8", 0.05)])
def test_a_narrower_latent_cache_stays_near(saved, kv_dtype, most):
    folder, oracle = saved("kimi_k2")
    assert 0 < np.median(np.abs(logits(folder, kv_dtype=kv_dtype) - oracle)) < most * oracle.std()


@pytest.mark.parametrize("model_type", ["llama", "granitemoe"])
def test_a_split_gguf_agrees_with_transformers(tmp_path, model_type):
    oracle = tiny.save_hf(tmp_path, model_type)
    path = tiny.save_gguf(tmp_path, tmp_path / "model.gguf", split=3)
    np.testing.assert_allclose(logits(path), expected(oracle), atol=1e-4)


@pytest.mark.parametrize(
    "shape",
    [
        {"attention_bias": True, "mlp_bias": True},
        {"tie_word_embeddings": True},
        {"head_dim": 24, "num_key_value_heads": 1, "intermediate_size": 75, "vocab_size": 301},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}},
    ],
    ids=["biases", "tied", "odd sizes", "linear rope"],
)
def test_llama_variants_agree_from_both_sources(tmp_path, shape):
    oracle = expected(tiny.save_hf(tmp_path / "hf", "llama", **shape))
    np.testing.assert_allclose(logits(tmp_path / "hf"), oracle, atol=1e-4)
    np.testing.assert_allclose(logits(tiny.save_gguf(tmp_path / "hf", tmp_path / "m.gguf")), oracle, atol=1e-4)


def test_a_mistral_may_have_a_window_in_some_layers_only(tmp_path):
    kinds = {"head_dim": 16, "sliding_window": 20, "layer_types": ["full_attention", "sliding_attention"]}
    oracle = expected(tiny.save_random(tmp_path, "ministral", tiny.SHAPE | kinds))
    edit_json(tmp_path / "config.json", model_type="mistral")  # As such models are published.
    np.testing.assert_allclose(logits(tmp_path), oracle, atol=1e-4)


@pytest.mark.parametrize("kind", ROPES)
def test_rope_scalings_agree_in_the_new_spelling_and_the_old(tmp_path, kind):
    rope = {"rope_type": kind, "rope_theta": 1000.0, **ROPES[kind]}
    oracle = expected(tiny.save_hf(tmp_path, "llama", rope_parameters=rope))
    np.testing.assert_allclose(logits(tmp_path), oracle, atol=1e-4)
    old = {"type": kind, **ROPES[kind]}
    edit_json(tmp_path / "config.json", rope_parameters=None, rope_scaling=old, rope_theta=1000.0)
    np.testing.assert_allclose(logits(tmp_path), oracle, atol=1e-4)


@pytest.mark.parametrize(("quantize", "most"), [(None, 0.003), ("q8_0", 0.04), ("q4_0", 0.6)])
def test_lower_precision_stays_near(tmp_path, quantize, most):
    oracle = expected(tiny.save_hf(tmp_path, "llama", dtype="bfloat16"))
    error = np.linalg.norm(logits(tmp_path, quantize=quantize) - oracle) / np.linalg.norm(oracle)
    assert most / 10 < error < most


def test_mixed_encodings_agree_with_plain_jax(tmp_path):
    tiny.save_hf(tmp_path, "llama", **tiny.WIDE)
    encodings = iter(["q4_k", "q6_k", "q5_k", "q8_0", "q5_0", "f16", "q4_0", "bf16"] * 2)
    path = tiny.save_gguf(tmp_path, tmp_path / "mixed.gguf", lambda name: next(encodings))
    reference = logits(path, kernels="jax")
    assert np.linalg.norm(logits(path) - reference) < 0.04 * np.linalg.norm(reference)


def test_the_committed_version_1_store_gives_the_same_logits_on_both_back_ends():
    store = ROOT / "checkpoints/tiny-v1"
    reference = logits(store, kernels="jax")
    assert np.median(np.abs(logits(store) - reference)) < 0.02 * reference.std()
