"""GLiNER2, against the `gliner2` package's classification."""

import json
import shutil
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import colibri_jax
from colibri_jax import ModelError, PromptError
from colibri_jax.api.model import runtime_of
from colibri_jax.generation.encoders.scheduler import EncoderJob
from colibri_jax.generation.questions.layouts.gliner2 import MARKERS, words_of
from tests.encoders.deciding import QUESTIONS, STATES, TICKET, decided, sheet_of, specials_in
from tests.encoders.tiny_deberta import save_gliner2

CONTEXT = 512
# QUESTIONS, as the package takes them.
TASKS = {
    "team": {
        "labels": ["billing", "support", "Vertrieb ü", "other"],
        "prompt": "Which team should take this ticket?",
        "label_descriptions": {"billing": "money", "Vertrieb ü": '{"sells": ["日本", 0]}'},
    },
    "urgency": {"labels": {"0": "low", "1": '["medium"]', "2": "high"}, "prompt": '{"ask": "How urgent, é?"}'},
    "angry": {"labels": ["yes", "no"], "prompt": "Is the customer angry?"},
    "refund": {"labels": {"yes": "wants money", "no": "false"}, "prompt": "A refund?"},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("gliner2")


@pytest.fixture(scope="module")
def oracle(folder):
    return save_gliner2(folder)


@pytest.fixture(scope="module")
def model(folder, oracle):
    with colibri_jax.load(folder, context=CONTEXT) as model:
        yield model


def classified(oracle, state, tasks=TASKS, **options):
    """It lists every label only for a task that may have several, which can still ask for the softmax."""
    text = state if isinstance(state, str) else json.dumps(state, ensure_ascii=False)
    every_label = {"multi_label": True, "class_act": "softmax", "cls_threshold": 0.0}
    listing = {name: task | every_label for name, task in tasks.items()}
    found, shares = oracle.classify_text(text, listing, include_confidence=True, **options), []
    for name, task in tasks.items():
        by_label = {each["label"]: each["confidence"] for each in found[name]}
        shares += [by_label[label] for label in (["no", "yes"] if "yes" in by_label else task["labels"])]
    return shares


@pytest.mark.parametrize("state", STATES, ids=range(len(STATES)))
def test_probabilities_match_the_package(model, oracle, state):
    ours = decided(model, state)
    np.testing.assert_allclose(ours, classified(oracle, state), atol=2e-5)
    assert np.ptp(ours[:4]) > 0.1


def test_plain_choices_are_the_packages_plain_call(model, oracle):
    labels = ["billing", "support", "sales"]
    expected = oracle.classify_text(TICKET, {"choice": labels}, include_confidence=True)["choice"]
    decision = model.decide(TICKET, labels)
    assert decision.choice == expected["label"]
    assert decision.probabilities[decision.choice] == pytest.approx(expected["confidence"], abs=2e-5)


def test_the_boundary_architecture_has_a_temperature(tmp_path):
    oracle = save_gliner2(tmp_path, architecture="boundary", boundary_head={"classification_temperature": 1.7})
    with colibri_jax.load(tmp_path) as model:
        np.testing.assert_allclose(decided(model, TICKET), classified(oracle, TICKET), atol=2e-5)


_BITS = [
    "a",
    "B",
    "İ",
    "\u212a",
    "ΟΣ",
    "\u0301",
    "\u0947",
    "\u200d",
    "日",
    "🙂",
    "http://",
    "WWW.",
    ".com",
    *"-_.@%! \n\xa01",
]


@given(st.lists(st.sampled_from(_BITS), max_size=30).map("".join))
def test_words_and_tokens_are_the_packages(model, oracle, state):
    processor = oracle.processor
    assert [word.span() for word in words_of(state)] == [word[1:] for word in processor.word_splitter(state)]
    schema = oracle.create_schema().classification("q", {"a": f"{state}!"}, prompt=state)
    question = {"type": "choice", "instructions": state, "criteria": {"a": f"{state}!"}}
    (text,) = sheet_of(model, state, {"q": question}).texts
    assert text.tokens == processor.collate_fn_inference([(state, schema)]).input_ids[0].tolist()


def test_the_spelling_of_a_marker_stays_text(model, oracle):
    marks = " ".join([*MARKERS, "[SEP]", "[CLS]", "[MASK]", "[E]", "http://a/[L]"])
    question = {"type": "choice", "instructions": "[L] x", "criteria": {"[L]": marks, "[SEP_TEXT]": None}}
    (text,) = sheet_of(model, marks, {"[P]": question}).texts
    specials = [each for each in specials_in(model, text) if each != "[UNK]"]
    assert specials == ["[P]", "[DESCRIPTION]", "[L]", "[L]", "[SEP_TEXT]"]
    assert len(text.spans) == 2
    assert marks in oracle.processor.tokenizer.decode(text.tokens, skip_special_tokens=True)


def test_a_long_state_is_refused_or_else_cut_after_a_word(model, oracle):
    room = CONTEXT - len(sheet_of(model, "").texts[0].tokens) + 2  # An empty state is a full stop, of two tokens.
    state = "xyzzy " * 500  # Six tokens each.
    with pytest.raises(
        PromptError, match=rf"The state has (29|30)\d\d tokens, but the questions leave room for {room} "
    ):
        model.decide(state, questions=QUESTIONS)
    assert sheet_of(model, state, truncate=True).is_cut and not sheet_of(model, TICKET, truncate=True).is_cut
    expected = classified(oracle, state, max_len=room // 6)
    np.testing.assert_allclose(decided(model, state, truncate=True), expected, atol=2e-5)


def test_a_first_word_that_is_too_long_is_cut_and_not_left_out(model):
    assert len(sheet_of(model, "xyzzy" * 1000, truncate=True).texts[0].tokens) == CONTEXT


def test_questions_that_are_far_too_long_are_not_tokenized_to_their_end(model):
    options = dict.fromkeys(map(str, range(256)), "xyzzy " * 10)
    with pytest.raises(PromptError, match="The questions take at least") as refusal:
        model.decide(TICKET, questions={"q": {"type": "choice", "criteria": options}})
    assert refusal.value.tokens < 3 * CONTEXT


def test_questions_that_fill_the_context_are_refused(model):
    with pytest.raises(PromptError, match=r"The questions take (at least )?\d+ tokens.*--context"):
        model.decide(TICKET, questions={"q": {"type": "noul", "instructions": "the " * CONTEXT}}, truncate=True)


def test_a_huge_state_that_looks_like_an_address_is_refused_quickly(model):
    start_s = time.process_time()
    with pytest.raises(PromptError, match="The state has"):
        sheet_of(model, "a." * 2_000_000)
    assert time.process_time() - start_s < 3


def test_the_bits_are_the_same_alone_in_a_batch_and_all_cold(folder, model):
    texts = [sheet_of(model, state, {"q": QUESTIONS["angry"]}).texts[0] for state in STATES]

    def outputs(model, texts):
        scheduler = runtime_of(model).scheduler
        scheduler.submit([job := EncoderJob(texts)])
        while not job.has_ended:
            scheduler.step()
        assert not job.error
        return job.outputs

    together = outputs(model, texts)
    np.testing.assert_array_equal([outputs(model, [text])[0] for text in texts], together)
    with colibri_jax.load(folder, hot_layers=0) as cold:
        np.testing.assert_array_equal(outputs(cold, texts), together)
        assert cold.plan.cold_bytes and not cold.plan.hot_layers


def test_quantized_weights_come_close(folder, model):
    with colibri_jax.load(folder, quantize="q8_0") as quantized:
        assert 0 < abs(decided(quantized, TICKET) - decided(model, TICKET)).max() < 0.05


@pytest.mark.parametrize(
    ("file", "change"),
    [("config.json", {"architecture": "other"}), ("encoder_config/config.json", {"model_type": "modernbert"})],
)
def test_another_architecture_or_encoder_is_refused(folder, oracle, file, change, tmp_path):
    path = shutil.copytree(folder, tmp_path / "changed") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ModelError, match=f"{next(iter(change))} = .* is not supported"):
        colibri_jax.load(tmp_path / "changed")
