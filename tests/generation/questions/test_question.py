"""The parser of questions and states, and the answers that distributions give."""

import datetime
import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from colibri_jax.errors import RequestError
from colibri_jax.generation.questions import question
from colibri_jax.generation.questions.answers import answer_to
from colibri_jax.generation.questions.question import parse_questions, parse_state
from colibri_jax.generation.questions.sheets import tokens_up_to
from tests.fuzz.mutations import mutate_json
from tests.generation.questions.samples import QUESTIONS

NAMES = st.text(min_size=1, max_size=6)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)
CONTENTS = NAMES | st.lists(VALUES, min_size=1, max_size=2) | st.dictionaries(NAMES, VALUES, min_size=1, max_size=2)
CRITERIA = {
    "choice": st.dictionaries(NAMES, VALUES, min_size=1, max_size=4),
    "score": st.lists(CONTENTS, min_size=1, max_size=4),
    "noul": st.dictionaries(st.sampled_from(["true", "false"]), VALUES),
}
SOUND = st.one_of(
    st.fixed_dictionaries({"type": st.just(kind), "instructions": CONTENTS, "criteria": criteria})
    for kind, criteria in CRITERIA.items()
)


def one(**fields):
    return parse_questions({"q": fields})[0]


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@given(st.dictionaries(NAMES, SOUND, min_size=1, max_size=3))
def test_questions_are_kept_as_they_were_given_and_in_order(given_questions):
    parsed = parse_questions(given_questions)
    again = {q.id: {"type": q.type, "instructions": q.instructions, "criteria": q.criteria} for q in parsed}
    assert list(again) == list(given_questions)
    for name, fields in again.items():
        assert all(json.dumps(value) == json.dumps(given_questions[name][key]) for key, value in fields.items())
    assert all(len(set(each.labels)) == len(each.descriptions) > 0 for each in parsed)


def test_damaged_questions_are_parsed_or_refused_with_their_place(pytestconfig):
    refused = 0
    for seed in range(pytestconfig.getoption("fuzz")):
        try:
            parse_questions(mutate_json(random.Random(seed), QUESTIONS))
        except RequestError as error:
            assert error.param.startswith("questions")
            refused += 1
    assert refused


def test_each_type_has_its_labels_and_their_descriptions():
    assert [(each.labels, each.descriptions) for each in parse_questions(QUESTIONS)] == [
        (("technical", "billing", "sales"), ("Bugs", None, {"sells": ["plans"]})),
        (("0", "1", "2"), ("Can wait", {"by": "Friday"}, "Today")),
        (("false", "true"), (None, "Nobody can use it")),
    ]
    assert one(type="choice", criteria=("b", "a")).criteria == {"b": None, "a": None}
    assert one(type="noul", criteria={True: "a", "No": "b"}).descriptions == ("b", "a")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"type": "box"}, "q.type: a box question needs a model that reads images"),
        ({"type": "bool"}, "q.type: expected choice, score or noul .* found 'bool'"),
        ({"type": "noul", "instruction": "a"}, "'instruction' is unknown. Did you mean instructions?"),
        ({"type": "noul", "criteria": {"true": None}}, "needs instructions, or criteria"),
        ({"type": "noul", "instructions": 3}, "q.instructions: expected a text, a mapping or a list, found a number"),
        ({"type": "noul", "criteria": {"true": "a", "yes": "b"}}, "once each, and not 'yes'"),
        ({"type": "choice"}, "q.criteria: expected a mapping .* found nothing"),
        ({"type": "choice", "criteria": ["a", "b", "a"]}, "'a' is there twice"),
        ({"type": "choice", "criteria": {"": None}}, "found 0 characters"),
        ({"type": "choice", "criteria": list(map(str, range(257)))}, "from 1 to 256 choices, not 257"),
        ({"type": "score", "criteria": []}, "from 1 to 256 levels, not 0"),
        ({"type": "score", "criteria": ["a", None]}, r"q.criteria\[1\]: expected a text"),
    ],
)
def test_a_bad_question_is_refused_with_the_cause(fields, message):
    with pytest.raises(RequestError, match=message):
        one(**fields)


def test_the_limits_hold_exactly():
    noul = {"type": "noul", "instructions": "a"}
    assert len(parse_questions(dict.fromkeys(map(str, range(64)), noul))) == 64
    with pytest.raises(RequestError, match="65 questions; the limit is 64"):
        parse_questions(dict.fromkeys(map(str, range(65)), noul))
    for make, most in (nested, 32), ("a".__mul__, 4_000_000), (lambda count: [0] * (count - 1), question.MAX_VALUES):
        assert parse_state(make(most)) == make(most)
        with pytest.raises(RequestError, match=f"more than {most} "):
            parse_state(make(most + 1))


def test_a_state_that_is_no_json_is_refused():
    (loop := []).append(loop)
    faults = [(loop, "nested"), ([float("nan")], "nan"), ({1: "a"}, "keys is a number"), ("\ud800", "Unicode")]
    for state, message in [*faults, ([datetime.date.min], "type date"), (3, "found a number"), (None, "missing")]:
        with pytest.raises(RequestError, match=message):
            parse_state(state)


@given(st.lists(st.floats(1e-6, 1), min_size=1, max_size=7), st.sampled_from(["choice", "score"]))
def test_confidence_is_typesafes_as_laya_computes_it(weights, kind):
    from laya.confidence import jev_confidence

    shares = np.array(weights) / sum(weights)
    answer = answer_to(one(type=kind, criteria=[f"o{index}" for index in range(len(shares))]), shares)
    assert answer["confidence"] == pytest.approx(jev_confidence(answer), abs=1e-9)


def test_each_type_has_its_answer():
    team, urgency, outage = parse_questions(QUESTIONS)
    assert answer_to(team, np.array([0.25, 0.5, 0.25]))["choice"] == "billing"
    assert answer_to(outage, np.array([0.25, 0.75], np.float32)) == {"type": "noul", "noul": 0.75}
    scored = answer_to(urgency, np.array([0.25, 0, 0.75]))
    assert (scored["score"], scored["legend"]["1"]) == (1.5, {"by": "Friday"})


@given(st.integers(0, 9000), st.integers(1, 3000))
def test_a_long_text_is_counted_and_only_its_start_is_tokenized(words, most):
    lengths = []

    def encode(text):
        lengths.append(len(text))
        return list(map(len, text.split()))

    text = "word " * words
    kept, count = tokens_up_to(encode, text, most)
    assert kept == [4] * min(words, most)
    assert count == words if words <= most else most < count == pytest.approx(words, rel=0.002)
    assert max(lengths) <= 5 * most + 3 * 4096


def test_the_time_to_cut_a_text_does_not_grow_with_what_is_left_out():
    def encode(text):
        lengths.append(len(text))
        return list(map(len, text.split()))

    lengths = []
    assert tokens_up_to(encode, "word " * 800_000, 100) == ([4] * 100, pytest.approx(800_000, rel=0.002))
    assert sum(lengths) < 200_000
