"""DeBERTa-v3 as an embedder and as a reranker, against sentence-transformers."""

import numpy as np
import pytest

import colibri_jax
from colibri_jax import ModelError
from colibri_jax.models.encoders.families import deberta
from colibri_jax.models.header import Fields
from tests.encoders.tiny_deberta import SHAPE, save_deberta
from tests.encoders.tiny_laya import CORPUS

TEXTS = ["the app crashes", "", "Größe, café 日本 🙂", CORPUS[:260], CORPUS[-45:]]


def save_embedder(folder, **config):
    from sentence_transformers import SentenceTransformer

    save_deberta(folder, **config)
    oracle = SentenceTransformer(str(folder), device="cpu")
    oracle.save(str(folder), create_model_card=False)
    return oracle


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deberta")
    return folder, save_embedder(folder, max_relative_positions=40)


def test_vectors_match_with_the_same_bits_alone_batched_and_cold(saved):
    folder, oracle = saved
    assert max(len(oracle.tokenizer(text).input_ids) for text in TEXTS) > 40  # Past the last bucket.
    with colibri_jax.load(folder) as model:
        together = np.asarray(model.embed(TEXTS))
        np.testing.assert_allclose(together, oracle.encode(TEXTS), atol=2e-5)
        np.testing.assert_array_equal([model.embed(text) for text in TEXTS], together)
        np.testing.assert_allclose(model.embed(CORPUS * 3, truncate=True), oracle.encode(CORPUS * 3), atol=2e-5)
    with colibri_jax.load(folder, hot_layers=0) as model:
        np.testing.assert_array_equal(model.embed(TEXTS), together)
        assert model.plan.cold_bytes and not model.plan.hot_layers


def test_plain_jax_agrees(saved):
    with colibri_jax.load(saved[0], kernels="jax") as model:
        np.testing.assert_allclose(model.embed(TEXTS), saved[1].encode(TEXTS), atol=2e-5)


@pytest.mark.parametrize("buckets", [-1, 200], ids=["a bucket for each distance", "more than a small step reaches"])
def test_other_buckets_match_with_the_same_bits_in_steps_of_any_size(buckets, tmp_path):
    oracle = save_embedder(tmp_path, position_buckets=buckets, hidden_act="gelu_new")
    with colibri_jax.load(tmp_path) as model:
        together = np.asarray(model.embed(TEXTS))
        np.testing.assert_allclose(together, oracle.encode(TEXTS), atol=2e-5)
        np.testing.assert_array_equal([model.embed(text) for text in TEXTS], together)


def test_scores_match_the_cross_encoder(tmp_path):
    import transformers
    from sentence_transformers import CrossEncoder

    save_deberta(tmp_path, transformers.AutoModelForSequenceClassification.from_config, num_labels=1)
    expected = CrossEncoder(str(tmp_path), device="cpu").predict([("a refund?", text) for text in TEXTS])
    with colibri_jax.load(tmp_path) as model:
        scores = [score for _, score in sorted(model.rerank("a refund?", TEXTS))]
    np.testing.assert_allclose(scores, expected, atol=2e-6)
    assert np.ptp(expected) > 0.01


@pytest.mark.parametrize(("buckets", "positions"), [(256, 512), (16, 128), (33, 100), (512, 1024)])
def test_every_distance_falls_in_transformers_bucket(buckets, positions):
    import torch
    from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

    config = deberta.from_hf(Fields(SHAPE | {"position_buckets": buckets, "max_position_embeddings": positions}, ""))
    expected = make_log_bucket_position(torch.arange(-4095, 4096), buckets, positions).long() + buckets
    np.testing.assert_array_equal(deberta.buckets_of(config, 4096), expected.clamp(0, 2 * buckets - 1))


@pytest.mark.parametrize(
    "change",
    [
        {"relative_attention": None},
        {"share_att_key": False},
        {"position_biased_input": None},
        {"norm_rel_ebd": "none"},
        {"pos_att_type": ["c2p"]},
        {"type_vocab_size": 2},
        {"conv_kernel_size": 3},
        {"embedding_size": 32},
        {"attention_head_size": 8},
        {"position_buckets": 1},
        {"position_buckets": 256},
    ],
    ids=str,
)
def test_a_variant_that_would_be_computed_wrongly_is_refused(change):
    with pytest.raises(ModelError, match=f"{next(iter(change)).removeprefix('position_')}.* not supported"):
        deberta.from_hf(Fields(SHAPE | change, "config.json"))


def test_taps_see_and_change_the_tokens_states(saved):
    import torch

    folder, oracle = saved
    tokens, body = oracle.tokenizer(TEXTS[3]).input_ids, oracle[0].auto_model
    with torch.no_grad():
        expected = torch.cat(body(torch.tensor([tokens]), output_hidden_states=True).hidden_states[1:])
    with colibri_jax.load(folder) as model:
        np.testing.assert_allclose(model.hidden_states(tokens), expected, atol=5e-5)
        assert model.activations(tokens, "heads")[1].shape == (len(tokens), 4, 16)
        with model.intervene(after_layer=lambda layer, hidden, positions: hidden * 0 + layer):
            np.testing.assert_array_equal(model.embed(TEXTS[0]), np.full(64, 2))
