"""Filling in the middle, llama.cpp's own routes, and what an evaluation harness asks."""

import json

import pytest

import colibri_jax

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

MIDDLE = "<|fim_prefix|>def f(<|fim_suffix|>):<|fim_middle|>"


def length_of(server, text):
    return server.call("/tokenize", {"prompt": text})[1]["count"]


def test_each_route_asks_for_the_middle_and_stops_at_the_next_file(actor):
    actor.says("x, y<|file_sep|>more")
    completion = actor.openai.completions.create(model="colibri", prompt="def f(", suffix="):")
    generated = actor.ollama.generate("colibri", "def f(", "):")
    infilled = actor.call("/infill", {"input_prefix": "def ", "prompt": "f(", "input_suffix": "):"})[1]
    assert (completion.choices[0].text, generated.response, infilled["content"]) == ("x, y",) * 3
    counts = {completion.usage.prompt_tokens, generated.prompt_eval_count, infilled["tokens_evaluated"]}
    assert (counts, infilled["stop_type"]) == ({length_of(actor, MIDDLE)}, "eos")


def test_the_middle_has_the_models_own_probabilities(actor, reasoner):
    completion = actor.says("x").openai.completions.create(model="colibri", prompt="def f(", suffix="):", logprobs=3)
    with colibri_jax.load(reasoner, context=64) as model:
        logits = model.logits(model.tokenize(MIDDLE, raw=True))[-1]
    best, second = sorted(logits.tolist())[:-3:-1]
    top = sorted(value for name, value in completion.choices[0].logprobs.top_logprobs[0].items() if name != "x")
    assert top[-1] - top[-2] == pytest.approx(best - second, abs=1e-4)


def test_the_oldest_other_files_are_left_out_if_they_do_not_fit(actor):
    files = [{"filename": "old.py", "text": "#" * 5000}, {"filename": "a.py", "text": "import b\n"}]
    body = {"input_prefix": "def f(", "input_suffix": "):", "input_extra": files, "n_predict": 0, "t_max_prompt_ms": 1}
    found = actor.call(
        "/infill", body | {"response_fields": ["content", "truncated", "tokens_evaluated", "timings/predicted_n"]}
    )[1]
    prompt = f"<|repo_name|>project\n<|file_sep|>a.py\nimport b\n<|file_sep|>file\n{MIDDLE}"
    assert found == {
        "content": "",
        "truncated": True,
        "tokens_evaluated": length_of(actor, prompt),
        "timings/predicted_n": 0,
    }


def test_a_prompt_that_an_editor_wrote_out_stops_at_a_special_tokens_spelling(actor):
    create = actor.says("x<|file_sep|>more").openai.completions.create
    (choice,) = create(model="colibri", prompt=MIDDLE, stop=["<|file_sep|>"]).choices
    assert (choice.text, choice.finish_reason) == ("x", "stop")


def test_a_completion_streams_as_llama_cpps_does(server, library):
    expected = library.generate("the fox", raw=True, max_tokens=6)
    body = {"prompt": "the fox", "n_predict": 6, "temperature": 0, "seed": -1, "n_probs": 2, "stream": True}
    *pieces, last = (json.loads(line[6:]) for line in server.call("/completion", body)[1].splitlines() if line)
    assert [token for piece in pieces for token in piece["tokens"]] == expected.token_ids
    assert [each["logprob"] for piece in pieces for each in piece["completion_probabilities"]] == expected.logprobs
    assert (last["stop"], last["stop_type"], last["timings"]["predicted_n"]) == (True, "limit", 6)


def test_lm_eval_finds_the_end_token_and_one_place_after_an_echo(actor):
    end = actor.call("/tokenizer_info")[1]["eos_token"]
    assert actor.call("/tokenize", {"prompt": end, "add_special_tokens": False})[1]["tokens"] == [0]
    options = {"model": "colibri", "prompt": [[5, 6, 7]], "logprobs": 1, "max_tokens": 1}
    create = actor.says("").openai.completions.create
    assert len(create(**options, echo=True).choices[0].logprobs.token_logprobs) == 4
    assert create(**options).choices[0].logprobs.token_logprobs == []
