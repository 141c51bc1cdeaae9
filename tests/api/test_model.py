"""`colibri_jax.load` and the model it returns."""

import shutil
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest
import torch
import transformers

import colibri_jax
from colibri_jax import BudgetError, ColibriError, PromptError, SettingsError, StoreError
from colibri_jax.store.locate import locate
from tests import tiny
from tests.store.probes import ROOT, edit_json, flip

PROMPT = list(range(10, 40))


@pytest.fixture(scope="module")
def model(moe):
    with colibri_jax.load(moe, hot_layers=1, context=128) as loaded:
        yield loaded


def test_a_greedy_chat_answer_is_that_of_transformers(tmp_path):
    oracle = tiny.save_hf(tmp_path, "granitemoe", embedding_multiplier=0.3)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    messages = [{"role": "user", "content": "why is the sky blue"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    wanted = oracle.generate(prompt, max_new_tokens=12, do_sample=False)
    with torch.no_grad():
        logprobs = oracle(wanted).logits[0, prompt.shape[1] - 1 : -1].log_softmax(-1).max(-1).values
    with colibri_jax.load(tmp_path) as model:
        completion = model.generate("why is the sky blue", max_tokens=12)
    assert completion.token_ids == wanted[0, prompt.shape[1] :].tolist()
    assert completion.text == tokenizer.decode(completion.token_ids, skip_special_tokens=True)
    np.testing.assert_allclose(completion.logprobs, logprobs, atol=1e-4)


def test_an_answer_ends_at_a_stop_id_from_the_generation_config(tmp_path):
    tiny.save_hf(tmp_path, "llama")
    with colibri_jax.load(tmp_path) as model:
        free = model.generate(PROMPT, max_tokens=8).token_ids
    edit_json(tmp_path / "generation_config.json", eos_token_id=[0, free[3]])
    with colibri_jax.load(tmp_path) as model:
        stopped = model.generate(PROMPT, max_tokens=8)
        assert (stopped.token_ids, stopped.finish_reason) == (free[: free.index(free[3]) + 1], "stop")
        assert model.generate(PROMPT, max_tokens=8, ignore_eos=True).token_ids == free


def test_a_seed_reproduces_and_a_stop_string_cuts(model):
    def sample(seed, **options):
        return model.generate(PROMPT, max_tokens=30, temperature=3, seed=seed, ignore_eos=True, **options)

    text = sample(1).text
    assert sample(1).text == text != sample(2).text
    stop = next(character for character in text[5:] if character.isascii())
    assert sample(1, stop=stop).text == text[: text.index(stop)]


def test_max_tokens_is_clamped_to_the_context(model):
    completion = model.generate(PROMPT * 4, max_tokens=128, ignore_eos=True)
    assert (len(completion.token_ids), completion.finish_reason) == (8, "length")


def test_a_shared_prefix_is_not_computed_again_and_changes_nothing(model):
    model.logits([1])
    fresh = model.generate(PROMPT, max_tokens=4)
    model.generate([*PROMPT[:25], 1, 2, 3], max_tokens=4)
    reused = model.generate(PROMPT, max_tokens=4)
    assert (fresh.cached_tokens, reused.cached_tokens) == (0, 25)
    assert reused.logprobs == fresh.logprobs


def test_a_prompt_reads_each_block_at_most_once(moe):
    with colibri_jax.load(moe, hot_layers=0, prefetch=False) as model:
        completion = model.generate(list(range(200)), max_tokens=1)
        assert 0.8 * model.plan.cold_bytes < completion.disk_read_bytes <= model.plan.weights_bytes


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        (" \n", "empty"),
        ([], "empty"),
        ([1] * 128, "128 tokens.* context is 128"),
        ("word " * 10_000, "50000 characters"),
        ("word " * 5_000, r"about \d+ tokens, but the context is 128"),
        ([300], "from 0 to 299"),
        ([-1], "from 0 to 299"),
        ([1.5], "whole numbers"),
        ([[1, 2]], "flat list"),
        (None, "flat list"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bad_prompt_is_refused_with_its_cause(model, prompt, message):
    with pytest.raises(PromptError, match=message):
        model.generate(prompt)


def test_an_unknown_keyword_gets_a_suggestion(moe, model):
    with pytest.raises(SettingsError, match="Did you mean hot_layers"):
        colibri_jax.load(moe, hot_layer=2)
    with pytest.raises(SettingsError, match="Did you mean temperature"):
        model.generate(PROMPT, temprature=1)


def test_a_small_budget_is_refused_with_one_that_works(moe):
    with pytest.raises(BudgetError, match=r"smallest that works is --memory \d+M") as refusal:
        colibri_jax.load(moe, memory="10M")
    with colibri_jax.load(moe, memory=refusal.value.needed_bytes) as model:
        assert len(model.generate(PROMPT * 8, ignore_eos=True).token_ids) == 16


def test_cancelling_ends_a_prefill_within_a_layer_and_harms_nothing(moe, model):
    reports = []

    def progress(stage, done, total):
        if stage == "prefill" and not stream.completion:
            reports.append(done)
            stream.cancel()

    with colibri_jax.load(moe, hot_layers=0, progress=progress) as cancelled:
        stream = cancelled.stream(PROMPT)
        assert list(stream) == []
        assert (stream.completion.finish_reason, len(reports)) == ("cancelled", 1)
        assert cancelled.generate(PROMPT, max_tokens=4).logprobs == model.generate(PROMPT, max_tokens=4).logprobs


def test_a_later_request_ends_an_earlier_stream(model):
    stream = model.stream(PROMPT, temperature=3, seed=0, ignore_eos=True)
    next(stream)
    model.logits([1, 2])
    with pytest.raises(ColibriError, match="later request"):
        next(stream)


def test_threads_take_turns(model):
    prompts = [PROMPT[start:] for start in range(4)]
    wanted, got = [model.generate(prompt, max_tokens=6).logprobs for prompt in prompts], {}

    def ask(index):
        got[index] = model.generate(prompts[index], max_tokens=6).logprobs

    threads = [threading.Thread(target=ask, args=(index,)) for index in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert got == dict(enumerate(wanted))


def test_logits_outlive_the_model_and_closing_stops_its_threads(moe):
    before = threading.active_count()
    with colibri_jax.load(moe, hot_layers=0) as model:
        logits = model.logits(PROMPT)
        copy = np.array(logits)
        model.logits(PROMPT[::-1])
    assert isinstance(logits, jax.Array)
    np.testing.assert_array_equal(logits, copy)
    assert threading.active_count() == before
    with pytest.raises(ColibriError, match="closed"):
        model.generate(PROMPT)


@pytest.mark.parametrize("reader", ["direct", "tensorstore"])
@pytest.mark.parametrize("damage", [lambda path: flip(path, 100), lambda path: path.unlink()], ids=["flip", "delete"])
def test_a_damaged_block_ends_the_request_and_not_the_model(moe, model, tmp_path, reader, damage):
    store = locate(shutil.copytree(locate(moe).open().path, tmp_path / "store")).open()
    block = next(block for block in store.outline.blocks if (block.role, block.layer) == ("dense", 2))
    path = store.extents(block.index)[0].path
    whole = path.read_bytes()
    damage(path)
    with colibri_jax.load(store.path, hot_layers=0, reader=reader) as damaged:
        with pytest.raises(StoreError, match=rf"layer 2, dense.*{path.name}"):
            damaged.generate(PROMPT)
        path.write_bytes(whole)
        assert damaged.generate(PROMPT, max_tokens=4).logprobs == model.generate(PROMPT, max_tokens=4).logprobs


def test_importing_the_package_imports_no_jax():
    code = "import sys, colibri_jax; sys.exit('jax' in sys.modules or 'absl.flags' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
