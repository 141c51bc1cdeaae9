import json

import jax
import numpy as np
import pytest

import colibri_jax
from colibri_jax import ModelError, PromptError, SettingsError
from tests.encoders import tiny
from tests.encoders.tiny import TEXTS

LONG = "the bird and the disk " * 40


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    return folder, tiny.save_embedder(folder)


@pytest.fixture(scope="module")
def model(saved):
    with colibri_jax.load(saved[0]) as model:
        yield model


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=2e-5)


@pytest.mark.parametrize("model_type", tiny.SHAPES)
def test_vectors_match_sentence_transformers_with_the_same_bits_alone_batched_and_cold(model_type, tmp_path):
    oracle = tiny.save_embedder(tmp_path, model_type)
    with colibri_jax.load(tmp_path) as model:
        together = np.asarray(model.embed(TEXTS, truncate=True))
        assert_close(together, oracle.encode(TEXTS))
        np.testing.assert_array_equal([model.embed(text, truncate=True) for text in TEXTS], together)
        assert model.plan.kv_bytes == 0
    with colibri_jax.load(tmp_path, hot_layers=0) as model:
        np.testing.assert_array_equal(model.embed(TEXTS[::-1], truncate=True)[::-1], together)
        assert model.plan.cold_bytes and not model.plan.hot_layers


def test_modernbert_with_biases_and_other_rotations(tmp_path):
    ropes = {"full_attention": {"rope_theta": 500.0}, "sliding_attention": {"rope_theta": 30.0}}
    ropes = {kind: values | {"rope_type": "default"} for kind, values in ropes.items()}
    variant = {"attention_bias": True, "mlp_bias": True, "norm_bias": True, "hidden_activation": "silu"}
    oracle = tiny.save_embedder(tmp_path, "modernbert", rope_parameters=ropes, **variant)
    with colibri_jax.load(tmp_path) as model:
        assert_close(model.embed(TEXTS), oracle.encode(TEXTS))


def test_plain_jax_agrees(saved):
    with colibri_jax.load(saved[0], kernels="jax", hot_layers=1) as model:
        assert_close(model.embed(TEXTS), saved[1].encode(TEXTS))


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_and_dense_layers(include_prompt, tmp_path):
    poolings = ("weightedmean", "cls", "max", "mean", "mean_sqrt_len_tokens", "lasttoken")
    settings = {"include_prompt": include_prompt, "default_prompt_name": "query"}
    oracle = tiny.save_embedder(tmp_path, pooling=poolings, dense=(48, 20), normalize=False, settings=settings)
    with colibri_jax.load(tmp_path) as model:
        assert_close(model.embed(TEXTS), oracle.encode(TEXTS))
        assert_close(model.embed(TEXTS, prompt=""), oracle.encode(TEXTS, prompt=""))
        assert_close(model.embed(TEXTS, normalize=True), oracle.encode(TEXTS, normalize_embeddings=True))


def test_prompts_and_dimensions(model, saved):
    oracle = saved[1]
    assert_close(model.embed(TEXTS, prompt_name="query"), oracle.encode(TEXTS, prompt="query: "))
    assert_close(model.embed(TEXTS, prompt_name="document"), oracle.encode(TEXTS, prompt="passage: "))
    assert_close(model.embed(TEXTS, prompt="disk: "), oracle.encode(TEXTS, prompt="disk: "))
    assert_close(model.embed(TEXTS, dimensions=10), oracle.encode(TEXTS, truncate_dim=10, normalize_embeddings=True))


def test_a_saved_truncate_dim_is_the_default_of_dimensions(tmp_path):
    oracle = tiny.save_embedder(tmp_path, num_hidden_layers=1, settings={"truncate_dim": 10})
    with colibri_jax.load(tmp_path) as model:
        assert_close(model.embed(TEXTS[0]), oracle.encode(TEXTS[0], normalize_embeddings=True))
        assert model.embed(TEXTS[0], dimensions=20).shape == (20,)


def test_token_ids_and_no_texts(model):
    np.testing.assert_array_equal(model.embed([model.tokenize(TEXTS[0])])[0], model.embed(TEXTS[0]))
    np.testing.assert_array_equal(model.embed(jax.numpy.array([[0, 5, 2]])), model.embed([[0, 5, 2]]))
    assert model.embed([]).shape == (0, 64)


@pytest.mark.parametrize("text", [LONG, LONG * 1000, " " * 3000 + LONG], ids=["long", "huge", "spaced"])
def test_a_long_text_is_refused_or_cut(text, model, saved):
    with pytest.raises(PromptError, match=r"Text 2 has (over )?\d+ tokens, but the context is 128"):
        model.embed(["the", text])
    assert_close(model.embed(text, truncate=True), saved[1].encode(text))


def test_a_text_that_just_fits_is_taken(model):
    model.embed("the " * 126)
    with pytest.raises(PromptError, match="129 tokens"):
        model.embed("the " * 127)


@pytest.mark.parametrize(
    ("texts", "options", "error", "message"),
    [
        (None, {}, PromptError, "must be a list"),
        (["a", 5], {}, PromptError, "Text 2 must be a text"),
        ([[1, 9999]], {}, PromptError, "Token ids"),
        ("\ud800", {}, PromptError, "not valid Unicode"),
        ("a", {"dimensions": 65}, SettingsError, "from 1 to 64"),
        ("a", {"prompt_name": "title"}, SettingsError, "query"),
        ("a", {"prompt_name": "query", "prompt": "q"}, SettingsError, "in place of"),
    ],
)
def test_bad_input_names_its_cause(texts, options, error, message, model):
    with pytest.raises(error, match=message):
        model.embed(texts, **options)


@pytest.mark.parametrize(
    "ask",
    [
        lambda model: model.generate("a"),
        lambda model: model.stream("a"),
        lambda model: model.logits([1, 2]),
        lambda model: model.logprobs("a", ["b"]),
        lambda model: model.perplexity("the bird"),
        lambda model: model.logit_lens([1, 2]),
        lambda model: model.rerank("a", ["b"]),
        lambda model: model.decide("a", ["b", "c"]),
    ],
)
def test_an_embedder_refuses_all_else(ask, model):
    with pytest.raises(ModelError, match="is an embedder, so it cannot"):
        ask(model)


def test_a_language_model_does_not_embed(dense):
    with colibri_jax.load(dense) as model, pytest.raises(ModelError, match="language model, so it cannot embed"):
        model.embed("a")


def test_hidden_states_and_edits(model, saved):
    import torch

    batch = [model.tokenize(text) for text in (TEXTS[0], TEXTS[5])]
    found = model.hidden_states(batch, positions=[0, -1])
    for tokens, states in zip(batch, found, strict=True):
        wanted = saved[1][0].auto_model(torch.tensor([tokens]), output_hidden_states=True).hidden_states[1:]
        assert_close(states, torch.cat(wanted)[:, [0, -1]].detach())
    assert model.activations(batch[0], "heads", layers=[1])[1].shape == (len(batch[0]), 4, 16)
    with model.intervene(after_layer=lambda layer, hidden, positions: hidden * 0 + 1):
        assert_close(model.embed("the"), np.full(64, 1 / 8))


def test_a_model_without_pooling_files_says_what_is_assumed(tmp_path):
    tiny.save_embedder(tmp_path, pooling="cls")
    (tmp_path / "modules.json").unlink()
    with colibri_jax.load(tmp_path) as model:
        assert any("names no pooling" in warning for warning in model.plan.warnings)
        assert_close(model.embed("the bird"), model.hidden_states(model.tokenize("the bird"))[-1].mean(0))


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"hidden_act": "mish"}, "hidden_act"),
        ("config.json", {"num_attention_heads": 5}, "does not make 5 heads"),
        ("config.json", {"architectures": ["BertForSequenceClassification"]}, "classifier with 2 labels"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling 'median'"),
        ("config_sentence_transformers.json", {"default_prompt_name": "title"}, "default_prompt_name"),
        ("config_sentence_transformers.json", {"prompts": {"query": 3}}, "prompts must name"),
    ],
)
def test_a_variant_that_would_be_computed_wrongly_is_refused(file, change, message, saved, tmp_path):
    import shutil

    path = shutil.copytree(saved[0], tmp_path / "model") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ModelError, match=message):
        colibri_jax.load(tmp_path / "model")


@pytest.mark.parametrize(
    ("model_type", "architecture", "pooling", "in_gguf"),
    [
        ("bert", "bert", "mean", "MEAN"),
        ("xlm-roberta", "bert", "cls", "CLS"),
        ("modernbert", "modern-bert", "cls", "CLS"),
        ("qwen3", "qwen3", "lasttoken", "LAST"),
    ],
)
def test_a_gguf_gives_the_same_vectors(model_type, architecture, pooling, in_gguf, tmp_path):
    oracle = tiny.save_embedder(
        tmp_path / "folder", model_type, pooling=pooling, hidden_act="silu" if model_type == "qwen3" else "gelu"
    )
    path = tiny.save_gguf(tmp_path / "folder", tmp_path / "model.gguf", architecture, in_gguf)
    with colibri_jax.load(path) as model:
        assert_close(model.embed(oracle.tokenizer(TEXTS).input_ids), oracle.encode(TEXTS))


def test_a_quantized_embedder_stays_close(saved):
    with colibri_jax.load(saved[0], quantize="q8_0") as model:
        found = tiny.cosines(model.embed(TEXTS), saved[1].encode(TEXTS))
    assert 0.999 < found.min() < 1 - 1e-6


@pytest.mark.real_model
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_published_embedders(name):
    from sentence_transformers import SentenceTransformer

    texts = [*TEXTS, "A hummingbird's wings beat fifty times a second. 🙂", LONG * 5]
    with colibri_jax.load(name) as model:
        assert_close(model.embed(texts, truncate=True), SentenceTransformer(name, device="cpu").encode(texts))
