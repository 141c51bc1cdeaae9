"""`colibri decide --questions`, and its file."""

import json
import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import colibri_jax
from colibri_jax.cli.questions_file import read_questions
from tests.cli.test_commands import colibri
from tests.generation.questions.samples import QUESTIONS, STATE
from tests.generation.questions.test_question import SOUND

TYPED = """\
state: {country: NO, at: 12:30, day: 2026-01-02, orders: 12, paid: true, zip: "12", criteria: [1]}
questions:
  1: &first
    type: choice
    instructions: 2026
    criteria: [yes, no, true, 1.10]
  on:
    <<: *first
    type: noul
    criteria:
      true: off
      false:
"""


@pytest.fixture
def write(tmp_path):
    def written(text, name="q.yaml"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return written


@pytest.mark.parametrize("text", [TYPED, "\ufeff" + TYPED.replace("\n", "\r\n")], ids=["plain", "windows"])
def test_yaml_is_read_as_it_was_typed(write, text):
    file = read_questions(write(text))
    texts = {"country": "NO", "at": "12:30", "day": "2026-01-02", "zip": "12"}
    assert file.state == texts | {"orders": 12, "paid": True, "criteria": [1]}
    assert file.questions == {
        "1": {"type": "choice", "instructions": "2026", "criteria": ["yes", "no", "true", "1.10"]},
        "on": {"type": "noul", "instructions": "2026", "criteria": {"true": "off", "false": None}},
    }


@given(st.dictionaries(st.sampled_from(["a", "state", "questions", "type"]), SOUND, min_size=1), st.booleans())
def test_json_is_the_questions_alone_or_a_whole_request(tmp_path_factory, questions, is_whole):
    path = tmp_path_factory.getbasetemp() / "questions"
    request = {"model": "jev-latest", "state": STATE, "questions": questions, "truncate": True}
    path.write_text(json.dumps(request if is_whole else questions))
    assert read_questions(path) == ((questions, STATE, True) if is_whole else (questions, None, False))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("q.yaml", "", "one or more ids"),
        ("q.yaml", "a: {type: noul}\na: {type: noul}", "'a' is there twice"),
        ("q.json", '{"a": 1, "a": 2}', "'a' is there twice"),
        ("q.json", "// note\n{}", "line 1: this is not valid JSON"),
        ("q.json", '{"a": ' + "1" * 5000 + "}", "not valid JSON"),
        ("q.json", "[" * 100_000, "nested too deeply"),
        ("q.yaml", "a: &a [*a]", "holds itself"),
        ("q.yaml", "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "values"),
        ("q.yaml", "a: {type: noul, instructions: {{x}}}", "key in line 1 is no text"),
        ("q.yaml", "stat: a\nquestions: {}", "Did you mean state?"),
        ("q.yaml", "truncate: 3\nquestions: {a: {type: noul, instructions: b}}", "true or false, not 3"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_refused_by_name(write, name, text, message):
    with pytest.raises(colibri_jax.ColibriError, match=f"{name}.*{message}"):
        read_questions(write(text, name))


def test_the_file_is_checked_before_the_model_is_looked_for(write):
    _, err = colibri("decide", "/no/model", "--prompt", "a", "--questions", write("a: {type: bool}"), status=1)
    assert "q.yaml: questions.a.type: expected choice, score or noul" in err


def test_the_answers_are_the_librarys_as_json_and_as_text(dense, write):
    with colibri_jax.load(dense) as model:
        expected = model.decide("Z" * 300, questions=QUESTIONS, truncate=True).answers
    path = write(yaml.safe_dump({"state": "Z" * 300, "questions": QUESTIONS}, sort_keys=False))
    out, err = colibri("decide", dense, "--questions", path, "--truncate", "--json")
    assert (json.loads(out)["answers"], json.loads(out)["truncated"]) == (expected, True)
    assert "a part of it was left out" in err

    path = write(json.dumps({"state": "unread", "questions": QUESTIONS, "truncate": True}), "q.json")
    out, _ = colibri("decide", dense, "--questions", path, "--stdin", stdin=b"Z" * 300)
    team, urgency, outage = expected.values()
    assert out.startswith(f"team: {team['choice']} (confidence {team['confidence']:.2f})\n")
    assert f'  {urgency["probabilities"]["1"]:.4f}  1: {{"by": "Friday"}}\n' in out
    assert re.search(rf"\noutage: {'yes' if outage['noul'] > 0.5 else 'no'}\n  {outage['noul']:.4f}  yes\n", out)
