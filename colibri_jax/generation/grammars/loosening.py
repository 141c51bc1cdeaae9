"""Give way where a tool's schema cannot be enforced. Only `strict` promises that its arguments will match."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from colibri_jax.generation.grammars.lark import Form

# Word boundaries, back-references and look-around, none of which llguidance's regular expressions have.
_BEYOND_GRAMMAR = re.compile(r"\\[bBk1-9]|\(\?<?[=!]")
_VALUES = "const", "enum", "default", "examples"  # These hold data, in which a key is no keyword.


def loosenings(form: Form) -> Iterator[Form]:
    """The form, and then ever looser ones, each of which differs from the one before."""
    yield form
    if not form.tools:
        return
    steps: list[Callable[[Form], Form]] = [
        lambda form: _changed(form, lambda schema: _without(schema, _is_beyond_grammar)),
        lambda form: _changed(form, lambda schema: _without(schema, lambda key, _: key in ("pattern", "format"))),
        lambda form: replace(form, any_order=False),
        lambda form: _changed(form, lambda _: {"type": "object"}),
    ]
    for step in steps:
        if (looser := step(form)) != form:
            yield (form := looser)


def _changed(form: Form, change: Callable[[Any], Any]) -> Form:
    tools = {name: schema if name in form.strict_tools else change(schema) for name, schema in form.tools.items()}
    return replace(form, tools=tools)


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
