"""Each family's logits against those of transformers, on tiny random models."""

import numpy as np
import pytest
import torch

import colibri_jax
from colibri_jax.models.registry import FAMILIES
from tests import tiny
from tests.store.probes import ROOT, edit_json

TOKENS = np.random.default_rng(0).integers(0, 300, 100).tolist()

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
    with torch.no_grad():
        return model(torch.tensor([TOKENS])).logits[0].numpy()


def logits(source, **settings):
    with colibri_jax.load(source, **settings) as model:
        return np.asarray(model.logits(TOKENS))


@pytest.mark.parametrize("kernels", [None, "portable", "jax"])
@pytest.mark.parametrize("model_type", FAMILIES)
def test_safetensors_agree_with_transformers(tmp_path, model_type, kernels):
    oracle = tiny.save_hf(tmp_path, model_type)
    np.testing.assert_allclose(logits(tmp_path, kernels=kernels), expected(oracle), atol=1e-4)


@pytest.mark.parametrize("model_type", FAMILIES)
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
