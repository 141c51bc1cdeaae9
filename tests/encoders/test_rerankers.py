import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import colibri_jax
from colibri_jax import ModelError, PromptError
from colibri_jax.api.model import runtime_of
from colibri_jax.engine.texts import Text
from colibri_jax.generation.encoders.inputs import fit
from colibri_jax.generation.encoders.scheduler import EncoderJob
from tests.encoders import tiny
from tests.encoders.tiny import TEXTS

QUERY = "is the disk fast?"


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reranker")
    oracle = tiny.save_reranker(folder)
    with colibri_jax.load(folder) as model:
        yield model, oracle


def assert_same_ranking(ours, theirs):
    assert [each.document for each in ours] == [each["corpus_id"] for each in theirs]
    np.testing.assert_allclose([each.score for each in ours], [each["score"] for each in theirs], atol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("bert", {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}),
        ("xlm-roberta", {}),
        ("modernbert", {"classifier_pooling": "mean", "classifier_bias": True, "classifier_activation": "silu"}),
        ("modernbert", {"classifier_pooling": "cls"}),
    ],
)
def test_ranking_matches_sentence_transformers_with_the_same_bits_alone_and_cold(model_type, config, tmp_path):
    oracle = tiny.save_reranker(tmp_path, model_type, **config)
    with colibri_jax.load(tmp_path) as model:
        ranking = model.rerank(QUERY, TEXTS)
    assert_same_ranking(ranking, oracle.rank(QUERY, TEXTS))
    with colibri_jax.load(tmp_path, hot_layers=0) as model:
        assert [model.rerank(QUERY, [TEXTS[place]])[0].score for place, _ in ranking] == [
            each.score for each in ranking
        ]


@given(st.integers(1, 200), st.integers(1, 200))
def test_a_pair_is_cut_as_transformers_cuts_it(loaded, query_words, document_words):
    model, oracle = loaded
    pair = "the " * query_words, "bird " * document_words
    wanted = oracle.tokenizer(*pair, truncation=True)
    text, is_cut = fit(runtime_of(model).prompts, pair, True, "")
    assert (text.tokens, text.marks[:, 0].tolist()) == (wanted.input_ids, wanted.token_type_ids)
    assert is_cut == (query_words + document_words + 3 > 128)


def test_refusals(loaded):
    model, _ = loaded
    with pytest.raises(PromptError, match="Document 2, with the query, has 204 tokens"):
        model.rerank("the", ["a", "bird " * 200])
    with pytest.raises(PromptError, match="documents must be a list"):
        model.rerank("the", "bird")
    with pytest.raises(ModelError, match="is a reranker, so it cannot embed"):
        model.embed("the")
    assert model.rerank("the", []) == []


@pytest.mark.parametrize(("model_type", "architecture"), [("xlm-roberta", "bert"), ("modernbert", "modern-bert")])
def test_a_gguf_gives_the_same_score(model_type, architecture, tmp_path):
    oracle = tiny.save_reranker(tmp_path / "folder", model_type, hidden_act="gelu")
    tokens = oracle.tokenizer(QUERY, TEXTS[0]).input_ids
    with colibri_jax.load(tiny.save_gguf(tmp_path / "folder", tmp_path / "model.gguf", architecture)) as model:
        scheduler = runtime_of(model).scheduler
        scheduler.submit([job := EncoderJob([Text(tokens, spans=[(0, len(tokens))])])])
        scheduler.step()
    np.testing.assert_allclose(job.outputs[0][0], oracle.predict([(QUERY, TEXTS[0])]), atol=1e-5)


def test_a_gguf_that_lost_its_pooler_is_refused(tmp_path):
    tiny.save_reranker(tmp_path / "folder")
    with pytest.raises(ModelError, match="pooler was left out"):
        colibri_jax.load(tiny.save_gguf(tmp_path / "folder", tmp_path / "model.gguf", "bert"))


@pytest.mark.real_model
def test_the_published_reranker():
    from sentence_transformers import CrossEncoder

    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How fast do a hummingbird's wings beat?"
    documents = [*TEXTS, "Its wings beat fifty times a second.", "Hummingbirds drink nectar. " * 200]
    with colibri_jax.load(name) as model:
        ranking = model.rerank(query, documents, truncate=True)
    assert_same_ranking(ranking, CrossEncoder(name, device="cpu").rank(query, documents))
    assert ranking[0].document == len(TEXTS)
