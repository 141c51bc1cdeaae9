"""Give way where a tool's schema cannot be enforced. Only `strict` promises that its arguments will match."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

from colibri_jax.generation.grammars.lark import Form
from colibri_jax.text.arguments import Schema

# Word boundaries, back-references and look-around, none of which llguidance's regular expressions have.
_BEYOND_GRAMMAR = re.compile(r"\\[bBk1-9]|\(\?<?[=!]")
_ANY_OBJECT = {"type": "object"}
_VALUES = "const", "enum", "default", "examples"  # These hold data, in which a key is no keyword.


def loosenings(form: Form, passes: Callable[[Form], bool]) -> Iterator[Form]:
    """Ever looser forms, for one that has failed. `passes` tries a form of one tool, so that only bad ones change."""
    if not form.tools:
        return
    mended = replace(form, tools={name: _mended(form, name, passes) for name in form.tools})
    in_order = replace(mended, any_order=False)
    unheld = {name: schema if name in form.strict_tools else _ANY_OBJECT for name, schema in form.tools.items()}
    for before, looser in pairwise([form, mended, in_order, replace(in_order, tools=unheld)]):
        if looser != before:
            yield looser


def _mended(form: Form, name: str, passes: Callable[[Form], bool]) -> Schema:
    schema = form.tools[name]
    if name in form.strict_tools:
        return schema
    for is_dropped in _is_nothing, _is_beyond_grammar, _is_about_text:
        looser = _without(schema, is_dropped)
        if passes(Form(None, {name: looser}, (), form.dialect, may_talk=False, any_order=False)):
            return looser
    return _ANY_OBJECT


def _is_nothing(keyword: str, value: str) -> bool:
    return False


def _is_about_text(keyword: str, value: str) -> bool:
    return keyword in ("pattern", "format")


def _is_beyond_grammar(keyword: str, value: str) -> bool:
    return keyword == "pattern" and bool(_BEYOND_GRAMMAR.search(value))


def _without(schema: Any, is_dropped: Callable[[str, str], bool]) -> Any:
    """Drops keywords whose values are texts. A property that is called `pattern` has a schema, and stays."""
    if isinstance(schema, list):
        return [_without(each, is_dropped) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    return {
        key: value if key in _VALUES else _without(value, is_dropped)
        for key, value in schema.items()
        if not (isinstance(value, str) and is_dropped(key, value))
    }
