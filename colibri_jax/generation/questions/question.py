"""A typed question, and the one check of what users give as questions and as a state."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from colibri_jax.errors import RequestError
from colibri_jax.plan.footprint import MAX_ANSWERS
from colibri_jax.settings.fields import suggestion

QuestionType = Literal["choice", "score", "noul"]
Content = str | dict[str, Any] | list[Any]  # A text, or JSON.

MAX_QUESTIONS = MAX_ANSWERS  # A server's budget has room for so many prompts of one request.
MAX_OPTIONS = 256  # Of each question.
MAX_NAME_CHARACTERS = 32_768  # Of a question's id or a choice's name.
# These hold for the state, and again for all the questions together.
MAX_DEPTH, MAX_VALUES, MAX_CHARACTERS = 32, 300_000, 4_000_000

NOUL_LABELS = ("false", "true")
_NOUL_SPELLINGS = {"false": "false", "no": "false", "true": "true", "yes": "true"}
_KEYS = ("type", "instructions", "criteria")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


@dataclass(frozen=True)
class Question:
    """`criteria` are as they were given, and in that order. A description is any JSON value, or None for none.

    A choice has a dictionary from each name to its description, and a score a list with that of each level. A noul,
    which is a question of yes or no, has a dictionary that may describe "true" and "false".
    """

    id: str
    type: QuestionType
    instructions: Content | None
    criteria: dict[str, Any] | list[Any]

    @property
    def labels(self) -> tuple[str, ...]:
        """Every distribution over the question's options is in this order."""
        if self.type == "score":
            return tuple(map(str, range(len(self.criteria))))
        return NOUL_LABELS if self.type == "noul" else tuple(self.criteria)

    @property
    def descriptions(self) -> tuple[Any, ...]:
        """For each label."""
        return tuple(self.criteria if isinstance(self.criteria, list) else map(self.criteria.get, self.labels))


def content_text(value: Any) -> str:
    """A text as it is, and any other value as JSON on one line."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def parse_state(value: Any) -> Content:
    if value is None:
        raise RequestError("The state is missing. Give the text or the JSON that the questions are about.", "state")
    state: Content = _Copier("The state has").content(value, "state")
    return state


def parse_questions(value: Any) -> list[Question]:
    """From a mapping of ids to questions as `/v1/systemone` takes them."""
    if not isinstance(value, Mapping) or not value:
        example = '{"spam": {"type": "noul", "instructions": "Is this spam?"}}'
        raise RequestError(f"The questions must be a mapping of one or more ids to questions: {example}.", "questions")
    if len(value) > MAX_QUESTIONS:
        raise RequestError(f"There are {len(value)} questions; the limit is {MAX_QUESTIONS}. Split them.", "questions")
    copier = _Copier("The questions have")
    return [_question(copier.name(name, "questions"), fields, copier) for name, fields in value.items()]


def _question(name: str, fields: Any, copier: "_Copier") -> Question:
    where = f"questions.{name:.80}"
    if not isinstance(fields, Mapping):
        raise _fault(where, f"expected a mapping of type, instructions and criteria, found {_kind(fields)}.")
    for key in fields:
        if key not in _KEYS:
            cure = suggestion(f"{key!s:.80}", _KEYS) or " A question has a type, instructions and criteria."
            raise _fault(where, f"the key {key!r:.80} is unknown.{cure}")
    kind, instructions, criteria = map(fields.get, _KEYS)
    if kind == "box":
        raise _fault(f"{where}.type", "a box question needs a model that reads images, and these read text only.")
    if kind not in get_args(QuestionType):
        found = repr(kind) if isinstance(kind, str) else _kind(kind)
        raise _fault(f"{where}.type", f"expected choice, score or noul (yes or no), found {found:.80}.")
    if instructions is not None:
        instructions = copier.content(instructions, f"{where}.instructions")
    parse = {"choice": _choices, "score": _levels, "noul": _outcomes}[str(kind)]
    question = Question(name, kind, instructions, parse(criteria, f"{where}.criteria", copier))  # type: ignore[arg-type]
    if kind == "noul" and not instructions and not any(question.descriptions):
        raise _fault(where, "a noul question needs instructions, or criteria that describe true or false.")
    return question


def _choices(criteria: Any, where: str, copier: "_Copier") -> dict[str, Any]:
    """A list of names stands for choices without descriptions."""
    if not isinstance(criteria, Mapping | list | tuple):
        raise _fault(where, f"expected a mapping of each choice to its description or null, found {_kind(criteria)}.")
    _check_count(len(criteria), where, "choices")
    choices: dict[str, Any] = {}
    for name in criteria:
        if copier.name(name, where) in choices:
            raise _fault(where, f"the choice {name!r:.80} is there twice.")
        choices[name] = copier.copy(criteria[name], f"{where}.{name:.80}") if isinstance(criteria, Mapping) else None
    return choices


def _levels(criteria: Any, where: str, copier: "_Copier") -> list[Any]:
    if not isinstance(criteria, list | tuple):
        raise _fault(where, f"expected a list that describes each level, the lowest first, found {_kind(criteria)}.")
    _check_count(len(criteria), where, "levels")
    return [copier.content(level, f"{where}[{index}]") for index, level in enumerate(criteria)]


def _outcomes(criteria: Any, where: str, copier: "_Copier") -> dict[str, Any]:
    """The labels may also be Python's booleans, or yes and no."""
    if criteria is None:
        return {}
    if not isinstance(criteria, Mapping):
        raise _fault(where, f"expected a mapping that describes true and false, found {_kind(criteria)}.")
    outcomes: dict[str, Any] = {}
    for key, description in criteria.items():
        if (label := _NOUL_SPELLINGS.get(str(key).lower())) is None or label in outcomes:
            raise _fault(where, f"only true and false can be described, once each, and not {key!r:.80}.")
        outcomes[label] = copier.copy(description, f"{where}.{label}")
    return outcomes


def _check_count(count: int, where: str, what: str) -> None:
    if not 1 <= count <= MAX_OPTIONS:
        raise _fault(where, f"there must be from 1 to {MAX_OPTIONS} {what}, not {count}.")


class _Copier:
    """Copies values as plain JSON, and counts all that it has copied against the limits."""

    def __init__(self, subject: str) -> None:
        self._subject, self._values, self._characters = subject, 0, 0

    def name(self, value: Any, where: str) -> str:
        if not isinstance(value, str) or not 1 <= len(value) <= MAX_NAME_CHARACTERS:
            found = f"{len(value)} characters" if isinstance(value, str) else _kind(value)
            raise _fault(where, f"a name must be a text of 1 to {MAX_NAME_CHARACTERS} characters, found {found}.")
        return self._text(value, where)

    def content(self, value: Any, where: str) -> Any:
        if not isinstance(value, str | Mapping | list | tuple):
            raise _fault(where, f"expected a text, a mapping or a list, found {_kind(value)}.")
        return self.copy(value, where)

    def copy(self, value: Any, where: str, depth: int = 0) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            raise RequestError(f"{self._subject} more than {MAX_VALUES} values, the limit.", where)
        if isinstance(value, str):
            return self._text(value, where)
        if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
            return value
        if not isinstance(value, Mapping | list | tuple):
            raise _fault(where, f"it holds {_kind(value)}, which JSON cannot. Turn that into a text.")
        if depth == MAX_DEPTH:
            raise _fault(where, f"it is nested more than {MAX_DEPTH} deep, the limit.")
        if not isinstance(value, Mapping):
            return [self.copy(item, where, depth + 1) for item in value]
        return {self._key(key, where): self.copy(item, where, depth + 1) for key, item in value.items()}

    def _key(self, key: Any, where: str) -> str:
        if not isinstance(key, str):
            raise _fault(where, f"one of its keys is {_kind(key)}, and JSON's keys are texts.")
        return self._text(key, where)

    def _text(self, text: str, where: str) -> str:
        self._characters += len(text)
        if self._characters > MAX_CHARACTERS:
            raise RequestError(f"{self._subject} more than {MAX_CHARACTERS} characters, the limit.", where)
        if surrogate := _SURROGATE.search(text):
            raise _fault(where, f"it is not valid Unicode: it holds {surrogate[0]!a}. Convert it to UTF-8.")
        return text


def _fault(where: str, message: str) -> RequestError:
    return RequestError(f"{where}: {message}", where)


def _kind(value: Any) -> str:
    if value is None:
        return "nothing"
    if isinstance(value, bool | float):
        return str(value).lower()
    kinds = {str: "a text", int: "a number", list: "a list", tuple: "a list", dict: "a mapping"}
    return kinds.get(type(value), f"a value of the type {type(value).__name__}")
