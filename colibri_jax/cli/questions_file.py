"""The file of `decide --questions`: JSON or YAML, with the questions alone or a whole request."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, get_args

import yaml

from colibri_jax.errors import PromptError, SettingsError
from colibri_jax.generation.questions.question import MAX_VALUES, QuestionType, parse_questions, parse_state
from colibri_jax.notation.sizes import MIB
from colibri_jax.settings.config_files import read_text, yaml_nodes
from colibri_jax.settings.fields import suggestion

MAX_BYTES = 4 * MIB

_IS_JSON = {".json": True, ".yaml": False, ".yml": False}
_REQUEST_KEYS = "state", "questions", "truncate", "model"  # The command line names the model, so that is not read.
_WORDED_KEYS = "instructions", "criteria"  # Of a question.
_JSON_LITERAL = re.compile(r"true|false|-?(0|[1-9]\d{0,99})(\.\d+)?([eE][-+]?\d\d?)?", re.ASCII)


class QuestionsFile(NamedTuple):
    questions: dict[str, Any]
    state: Any = None
    truncate: bool = False


def read_questions(path: Path) -> QuestionsFile:
    text = read_text(path, MAX_BYTES, "file of questions")
    is_json = _IS_JSON.get(path.suffix.lower(), text.lstrip().startswith("{"))
    try:
        if is_json:
            return _checked(json.loads(text, object_pairs_hook=_unique))
        root = yaml_nodes(text, str(path))
        return _checked(root and _from_yaml(root, itertools.count()))
    except PromptError as error:
        raise PromptError(f"{path}: {error}") from None
    except json.JSONDecodeError as error:
        raise PromptError(f"{path}, line {error.lineno}: this is not valid JSON ({error.msg}).") from None
    except SettingsError:
        raise
    except ValueError:
        raise PromptError(f"{path} is not valid JSON: a number in it has too many digits.") from None
    except RecursionError:
        raise PromptError(f"{path} is nested too deeply, or holds itself.") from None


def _checked(document: Any) -> QuestionsFile:
    match document:
        case {"questions": {"type": str()}}:  # A question of that name.
            found = QuestionsFile(document)
        case {"questions": questions}:
            for key in document.keys() - _REQUEST_KEYS:
                cure = suggestion(key, _REQUEST_KEYS) or " A request has a state, questions and truncate."
                raise PromptError(f"the key {key!r:.80} is unknown.{cure}")
            found = QuestionsFile(questions, document.get("state"), document.get("truncate") or False)
        case _:
            found = QuestionsFile(document)
    parse_questions(found.questions)
    if found.state is not None:
        parse_state(found.state)
    if not isinstance(found.truncate, bool):
        raise PromptError(f"truncate must be true or false, not {found.truncate!r:.80}.")
    return found


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise PromptError(f"the key {key!r:.80} is there twice.")
        mapping[key] = value
    return mapping


def _from_yaml(node: yaml.Node, counter: Iterator[int], is_worded: bool = False) -> Any:
    """A value is a number or a boolean only if JSON would spell it so: `no`, `NO` and `12:30` are texts.

    So is every key, and whatever `is_worded`, such as the levels in `criteria: [1, 2, 3]`.
    """
    if next(counter) > MAX_VALUES:  # Aliases can make many values out of few bytes.
        raise PromptError(f"it has more than {MAX_VALUES} values, the limit.")
    if isinstance(node, yaml.SequenceNode):
        return [_from_yaml(item, counter, is_worded) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return _mapping(node, counter)
    if node.tag.endswith(":null"):
        return None
    is_quoted = isinstance(node, yaml.ScalarNode) and node.style
    return node.value if is_worded or is_quoted or not _JSON_LITERAL.fullmatch(node.value) else json.loads(node.value)


def _mapping(node: yaml.MappingNode, counter: Iterator[int]) -> dict[str, Any]:
    own, merged = [], dict[str, Any]()
    is_question = any(key.value == "type" and item.value in get_args(QuestionType) for key, item in node.value)
    for key, item in node.value:
        where = f"line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise PromptError(f"the key in {where} is no text. Put it in quotes.")
        value = _from_yaml(item, counter, is_worded=is_question and key.value in _WORDED_KEYS)
        if not key.tag.endswith(":merge"):
            own.append((key.value, value))
        elif isinstance(value, dict):
            merged |= value
        else:
            raise PromptError(f"the << in {where} must be followed by one mapping.")
    return merged | _unique(own)
