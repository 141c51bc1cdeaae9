"""A model's tokenizer and config, and the options of `generate` that go beyond sampling."""

import dataclasses
import functools
import json

import jax
import numpy as np
import psutil
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import colibri_jax
from colibri_jax import BudgetError, PromptError, SettingsError
from colibri_jax.api.model import runtime_of
from colibri_jax.plan.footprint import grammar_bytes

TOOL = {"name": "time"}
BOOLEAN = {"type": "boolean"}


@pytest.fixture(scope="module", params=["moe", "dense"])
def opened(request):
    """A model from a GGUF or from safetensors, and the folder that transformers wrote for it."""
    source = request.getfixturevalue(request.param)
    with colibri_jax.load(source) as model:
        yield model, source if source.is_dir() else source.parent


@pytest.fixture(scope="module")
def model(dense):
    with colibri_jax.load(dense) as model:
        yield model


def test_the_config_has_the_sources_shapes_and_cannot_be_changed(opened):
    model, folder = opened
    config, own = model.config, json.loads((folder / "config.json").read_text())
    assert (config.vocabulary, config.width, config.layers, config.max_context, config.experts, config.top_k) == (
        *(own[key] for key in ("vocab_size", "hidden_size", "num_hidden_layers", "max_position_embeddings")),
        *(own.get(key, 0) for key in ("num_local_experts", "num_experts_per_tok")),
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.layers = 1


def test_the_tokenizer_is_the_sources_and_cannot_be_changed(opened):
    model, folder = opened
    tokenizer, oracle = model.tokenizer, tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = tokenizer.encode("the lazy dog")
    assert ids == oracle.encode("the lazy dog", add_special_tokens=False).ids
    assert tokenizer.encode("the lazy dog", bos=True) == model.tokenize("the lazy dog", raw=True)
    assert tokenizer.pieces(ids) == [oracle.decode([token]) for token in ids]
    end = tokenizer.special_tokens["eos_token"]
    assert tokenizer.token_id(end) == oracle.token_to_id(end) in tokenizer.stop_ids
    assert tokenizer.vocabulary == model.config.vocabulary
    assert "messages" in tokenizer.chat_template
    with pytest.raises(AttributeError):
        tokenizer.chat_template = ""
    with pytest.raises(TypeError):
        tokenizer.special_tokens["eos_token"] = ""


def test_detokenize_spells_special_tokens_only_if_asked(opened):
    model, folder = opened
    oracle, ids = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")), model.tokenize("why")
    assert model.detokenize(ids) == oracle.decode(ids) != model.detokenize(ids, special=True)
    assert model.detokenize(ids, special=True) == oracle.decode(ids, skip_special_tokens=False)


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufdd0"), max_size=30))
def test_detokenize_undoes_encode(model, text):
    assert model.detokenize(model.tokenizer.encode(text), special=True) == text


def test_detokenize_takes_arrays_and_single_ids_and_refuses_others(model):
    ids = model.tokenizer.encode("the dog")
    assert model.detokenize(np.array(ids)) == model.detokenize(jax.numpy.array(ids)) == "the dog"
    assert model.detokenize(ids[0]) == model.detokenize(jax.numpy.array(ids)[0]) == model.detokenize(ids[:1])
    for bad in [-1], [model.config.vocabulary], [1.5], "text", [ids, ids], None:
        with pytest.raises(PromptError, match="whole numbers from 0 to"):
            model.detokenize(bad)


def test_top_logprobs_are_the_likeliest_of_the_logits_and_change_nothing(model):
    prompt, options = [5, 6, 7], {"max_tokens": 3, "ignore_eos": True}
    plain, scored = model.generate(prompt, **options), model.generate(prompt, top_logprobs=4, **options)
    assert (plain.logprobs, plain.top_logprobs) == (scored.logprobs, [])
    rows = np.asarray(jax.nn.log_softmax(model.logits(prompt + scored.token_ids[:-1])))[2:]
    for row, top in zip(rows, scored.top_logprobs, strict=True):
        best = np.argsort(-row)[:4]
        assert [each.id for each in top] == best.tolist()
        assert [each.logprob for each in top] == pytest.approx(row[best].tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"top_logprobs": 21}, SettingsError, "from 0 to 20"),
        ({"top_logprob": 2}, SettingsError, "top_logprobs"),
        ({"schema": "{}"}, SettingsError, "schema: Give a dictionary"),
        ({"schema": functools.reduce(lambda inner, _: {"items": inner}, range(99), {})}, SettingsError, "nested"),
        ({"schema": BOOLEAN, "ignore_eos": True}, PromptError, "ignore_eos"),
        ({"schema": BOOLEAN, "ignore_eos": True, "raw": True}, PromptError, "ignore_eos"),
        ({"tools": TOOL}, SettingsError, "in brackets"),
        ({"tools": [print]}, SettingsError, "as in JSON"),
        ({"tools": [TOOL | {"input_schema": {}}]}, SettingsError, "no input_schema"),
        ({"tools": [{"type": "function", "function": {}}]}, PromptError, r"tools\[0\].function: .*name"),
        ({"tools": [{"type": "web_search"}]}, SettingsError, "its provider"),
        ({"tools": [TOOL], "tool_choice": "date"}, PromptError, "'date', which is not among the tools"),
        ({"tool_choice": "required"}, PromptError, "there are no tools"),
        ({"tools": [TOOL], "raw": True}, PromptError, "need the chat template"),
        ({"chat_template_kwargs": {"a": 1}, "raw": True}, PromptError, "need the chat template"),
    ],
)
def test_a_bad_option_is_named(model, options, error, message):
    with pytest.raises(error, match=message):
        model.generate("why", **options)


def test_the_workers_of_a_schema_come_out_of_the_budget_and_end_with_the_model(dense):
    others = set(psutil.Process().children())
    with colibri_jax.load(dense, memory="2G") as model:
        least_bytes, needed_bytes = model.plan.least_budget_bytes, grammar_bytes(runtime_of(model).store.outline)
        model.replan(memory=least_bytes + needed_bytes // 2)
        with pytest.raises(BudgetError, match="Enforcing a schema") as refusal:
            model.generate("why", schema=BOOLEAN)
        assert model.generate("why", max_tokens=1).token_ids
        model.replan(memory=refusal.value.needed_bytes)
        assert model.generate("why", schema=BOOLEAN).text in ("true", "false")
        assert model.replan(memory="2G").least_budget_bytes >= least_bytes + needed_bytes - (1 << 20)
        assert set(psutil.Process().children()) - others
    assert set(psutil.Process().children()) <= others
