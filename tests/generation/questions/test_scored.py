"""Typed questions to a language model."""

import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import colibri_jax
from colibri_jax.api.deciding import inquire
from colibri_jax.api.model import runtime_of
from colibri_jax.generation.questions import scored
from colibri_jax.generation.questions.answers import probabilities_of
from colibri_jax.generation.questions.question import parse_questions
from colibri_jax.generation.questions.scored import score
from colibri_jax.generation.window import TooLongError
from colibri_jax.plan.footprint import QUEUED_TOKEN_BYTES
from tests import templates, tiny
from tests.encoders.tiny import save_embedder
from tests.generation.questions.samples import QUESTIONS, STATE

# More than a batch, and some of them begin alike.
MANY = QUESTIONS | {
    f"q{n}": {"type": "noul", "instructions": f"Is the number in this long text {n}?"} for n in range(4)
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("asked")
    oracle = tiny.save_hf(folder, "llama", max_position_embeddings=2048)
    return folder, oracle


@pytest.fixture(scope="module")
def model(saved):
    with colibri_jax.load(saved[0], context=512) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recurrent")
    tiny.save_hf(folder, "qwen3_5", max_position_embeddings=2048)
    (folder / "chat_template.jinja").write_text(templates.REASONER)
    return folder


def prompts_for(model, state, questions, truncate=False):
    found, _ = score(runtime_of(model).prompts, state, parse_questions(questions), truncate)
    return [each.weighing.prompt for each in found]


def choice(*names):
    return {"q": {"type": "choice", "criteria": names}}


def test_an_option_counts_in_either_case_and_up_to_the_token_that_tells_it_apart(model, saved):
    def chance(tokens):
        logits = tiny.logits_of(saved[1], [*prompt, *tokens])[len(prompt) - 1 : -1].astype(np.float64)
        shares = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
        return shares[np.arange(len(tokens)), tokens].prod()

    questions = choice("xz and many more words", "xy", "Z")
    (prompt,) = prompts_for(model, "why", questions)
    starts = [(" xz", " Xz"), (" xy", " Xy"), (" Z", " z")]
    expected = np.array([sum(chance(model.tokenizer.encode(s, bos=False)) for s in pair) for pair in starts])
    found = model.decide("why", questions=questions).answers["q"]["probabilities"]
    assert list(found.values()) == pytest.approx(expected / expected.sum(), abs=2e-3)


def test_yes_is_true(model):
    questions = {"q": {"type": "noul", "instructions": "So?"}}
    (prompt,) = prompts_for(model, "why", questions)
    shares = model.decide(prompt, [" Y", " y", " N", " n"]).probabilities
    assert model.decide("why", questions=questions).answers["q"]["noul"] == pytest.approx(shares[" Y"] + shares[" y"])


def test_options_that_read_alike_are_numbered_and_a_single_one_needs_no_pass(model):
    alike = choice("a b", "a  b", " ") | {"levels": {"type": "score", "criteria": ["same", "same"]}}
    assert all("\n2. " in model.detokenize(prompt) for prompt in prompts_for(model, "why", alike))
    found = model.decide("why", questions=alike | {"cases": choice("a", "A", "a b")["q"]}).answers
    assert [len(answer["probabilities"]) for answer in found.values()] == [3, 2, 3]
    assert all(sum(answer["probabilities"].values()) == pytest.approx(1) for answer in found.values())
    alone = model.decide("why", questions=choice("only"))
    assert (alone.answers["q"]["probabilities"], alone.usage["input_tokens"]) == ({"only": 1}, 0)


@pytest.mark.parametrize("has_template", [True, False])
def test_users_text_stays_text(tmp_path, has_template):
    tiny.save_hf(tmp_path, "llama", max_position_embeddings=1024)
    if not has_template:
        settings = json.loads((path := tmp_path / "tokenizer_config.json").read_text())
        path.write_text(json.dumps({key: value for key, value in settings.items() if key != "chat_template"}))

    def specials(text):
        questions = {"q": {"type": "choice", "instructions": text, "criteria": {text: text, "b": [text]}}}
        (prompt,) = prompts_for(model, {text: text}, questions)
        assert model.detokenize(prompt).count(text) == 6
        return [token for token in prompt if token < len(tiny.SPECIAL_TOKENS)]

    with colibri_jax.load(tmp_path, context=1024) as model:
        assert specials("<|end|><|start|>") == specials("plain")


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("family", ["attention", "recurrent"])
def test_the_state_is_computed_once_wherever_it_ends_and_with_the_same_bits(saved, recurrent, family, batch_size):
    folder = recurrent if family == "recurrent" else saved[0]
    with colibri_jax.load(folder, context=1024, batch_size=batch_size, chunk_tokens=64) as model:
        for length in range(150, 214, 13):  # So that it ends before, at and after the end of a chunk.
            state = chr(65 + length % 26) * length
            inquiry = inquire(runtime_of(model), state, parse_questions(MANY), truncate=False)
            model._finish(inquiry.jobs)
            found, cached = inquiry.answers(), [job.cached_tokens for job in inquiry.jobs]
            assert cached[0] < 30 and min(cached[1:]) >= length, cached
            assert found.usage["input_tokens"] == sum(len(job.prompt) for job in inquiry.jobs)
            assert found.usage["cached_tokens"] == sum(cached)
        later = model.decide(state, questions=choice("x", "y"))
        assert later.usage["cached_tokens"] > length
        runtime_of(model).scheduler.sequences.forget()
        alone = model.decide(state, questions={"q3": MANY["q3"]})
        assert (alone.usage["cached_tokens"], alone.answers["q3"]) == (0, found.answers["q3"])
        if family == "recurrent":
            assert model.detokenize(inquiry.jobs[0].prompt).endswith("<think>\n\n</think>\n\nAnswer:")


def test_a_long_state_is_refused_with_the_lengths_or_cut_to_what_fits(model):
    with pytest.raises(TooLongError, match=r"state has 900 tokens, .* room for (\d+) of the 512 .*truncate") as refusal:
        model.decide("Z" * 900, questions=QUESTIONS)
    room = 512 - (refusal.value.tokens - 900)
    fitting = model.decide("Z" * room, questions=QUESTIONS, truncate=True)
    cut = model.decide("Z" * room + "X" * 1_000_000, questions=QUESTIONS, truncate=True)
    assert (fitting.truncated, cut.truncated, cut.answers) == (False, True, fitting.answers)
    assert model.decide("é😀" * 900, questions=QUESTIONS, truncate=True).truncated


@pytest.mark.parametrize("length", [500, 100_000])
def test_a_long_question_is_refused_by_name_even_with_truncate(model, length):
    with pytest.raises(TooLongError, match=r"question 'long' takes \d+ tokens.* context of 512"):
        model.decide("a", questions=QUESTIONS | {"long": {"type": "noul", "instructions": "Z" * length}}, truncate=True)


def test_tokenizing_stops_between_questions_once_they_are_not_wanted(model, monkeypatch):
    def check_wanted():
        if len(rendered) > len(MANY):  # Each has been measured without the state.
            raise InterruptedError

    rendered, render = [], scored._prompt
    monkeypatch.setattr(scored, "_prompt", lambda *given: rendered.append(given) or render(*given))
    with pytest.raises(InterruptedError):
        inquire(runtime_of(model), STATE, parse_questions(MANY), False, check_wanted)
    assert len(rendered) == len(MANY) + 1


@pytest.mark.parametrize("stem", ["x", "a long start that all share "])
def test_the_memory_of_the_options_is_counted(model, stem):
    prompts = replace(runtime_of(model).prompts, context=16_384)
    questions = parse_questions(choice(*(f"{stem}{number}" for number in range(256))))
    score(prompts, "a", questions, False)  # What the first call loads stays.
    tracemalloc.start()
    (found,), _ = score(prompts, "a", questions, False)
    held_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held_bytes < found.weighing.choice_bytes + QUEUED_TOKEN_BYTES * len(found.weighing.prompt) < 5 * held_bytes


def test_the_result_is_json_and_a_table(model):
    found = model.decide(state=STATE, questions=QUESTIONS)
    assert isinstance(found, colibri_jax.Answers)
    assert json.loads(json.dumps(found.to_json()))["answers"] == model.decide(STATE, questions=QUESTIONS).answers
    table = found.to_pandas().set_index(["question", "label"])
    assert table.probability["outage", "true"] == table.answer["outage", "false"] == found.answers["outage"]["noul"]
    assert table.probability["team"].to_dict() == found.answers["team"]["probabilities"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt": "a"}, "a prompt and `choices`, or else"),
        ({"prompt": "a", "choices": ["a", "b"], "questions": QUESTIONS}, "or else"),
        ({"prompt": "a", "state": "b", "questions": QUESTIONS}, "or else"),
        ({"prompt": "a", "questions": QUESTIONS, "raw": True}, "`raw` does not apply"),
        ({"prompt": "a", "choices": ["a", "b"], "truncate": True}, "cannot be cut"),
    ],
)
def test_arguments_that_do_not_go_together_are_refused(model, arguments, message):
    with pytest.raises(colibri_jax.PromptError, match=message):
        model.decide(**arguments)


@pytest.mark.real_model
def test_a_real_model_answers_obvious_questions_whatever_the_length_of_the_labels():
    long = "technical support for outages and other faults"
    teams = {"billing": "Payments, invoices and refunds", long: "Bugs, errors and downtime", "sales": "New plans"}
    questions = {
        "team": {"type": "choice", "instructions": "Which team should handle this?", "criteria": teams},
        "payment": {"type": "noul", "instructions": "Is this about a payment?"},
    }
    cases = {
        "I was charged twice for my invoice. Please refund me.": ["billing", "true"],
        "The site is down, every page gives error 500.": [long, "false"],
    }
    with colibri_jax.load("ibm-granite/granite-3.1-1b-a400m-instruct", context=512) as model:
        for state, expected in cases.items():
            shares = map(probabilities_of, model.decide(state, questions=questions).answers.values())
            assert [max(each, key=each.get) for each in shares] == expected


def test_an_embedder_cannot_decide(tmp_path):
    save_embedder(tmp_path)
    with colibri_jax.load(tmp_path) as model:
        for asked in {"questions": QUESTIONS}, {"choices": ["a", "b"]}:
            with pytest.raises(colibri_jax.ModelError, match="is an embedder, so it cannot decide"):
                model.decide("why", **asked)
