"""Arguments that nest in a notation other than JSON, in llguidance's Lark."""

import json
from collections.abc import Callable
from typing import Any

from colibri_jax.errors import PromptError
from colibri_jax.generation.grammars.json_rules import MOST_COUNTED_ITEMS, ArgumentRules, literal
from colibri_jax.generation.grammars.keywords import JOINT_KEYWORDS, members_of, refuse, sized_text
from colibri_jax.text.arguments import Schema, branches, listed_values
from colibri_jax.text.dialects import KEY, Nesting

DEEPEST = 48

_LIST_KEYWORDS = "prefixItems", "contains", "uniqueItems"
_SCALARS = "integer", "number", "boolean", "null"
_ANY_KEY = r"/[^\s<>\/\"':,{}\[\]]([^\n<>\"':,{}\[\]]{0,254}[^\s<>\"':,{}\[\]])?/"


class NestedRules:
    """For one tool. Each schema within it gets one rule, so that references may go round in a circle."""

    def __init__(
        self, nesting: Nesting, root: Schema, is_strict: bool, rules: ArgumentRules, spelled: Callable[[str], str]
    ) -> None:
        """`spelled` gives the Lark for a fixed text."""
        self._nesting, self._root, self._is_strict = nesting, root, is_strict
        self._rules, self._spelled = rules, spelled
        self._names: dict[str, str] = {}

    def arguments(self) -> str:
        return self._object(self._root, 0)

    def _value(self, schema: Any, depth: int) -> str:
        if (text := json.dumps(schema)) not in self._names:
            if depth > DEEPEST:
                raise PromptError(f"The JSON schema cannot be enforced: it is nested more than {DEEPEST} deep.")
            self._names[text] = name = self._rules.new_name()
            options = (self._branch(branch, depth + 1) for branch in branches(schema, self._root))
            self._rules.define(name, " | ".join(options))
        return self._names[text]

    def _branch(self, schema: Schema, depth: int) -> str:
        if values := listed_values(schema):
            return " | ".join(self._constant(value) or '""' for value in values)
        kind, quote = schema.get("type"), self._spelled(self._nesting.quote)
        if kind in _SCALARS:
            return self._rules.value(schema, self._root, self._is_strict)
        refuse(schema, JOINT_KEYWORDS, self._is_strict)
        options = []
        if kind in ("string", None):
            options.append(f"{quote} {sized_text(schema)} {quote}")
        if kind in ("object", None):
            options.append(self._object(schema, depth))
        if kind in ("array", None):
            options.append(self._array(schema, depth))
        if kind is None and quote:  # Without quotes, a string covers these.
            options += [
                self._rules.value({**schema, "type": each}, self._root, self._is_strict) for each in _SCALARS[1:]
            ]
        if not options:
            raise PromptError(f"The JSON schema cannot be enforced: {kind!r:.40} is not a type.")
        return " | ".join(options)

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            quote = self._spelled(self._nesting.quote)
            return f"{quote} {literal(value)} {quote}".strip()
        return self._spelled(self._nesting.spell(value))

    def _object(self, schema: Schema, depth: int) -> str:
        nesting = self._nesting
        schemas, required, others = members_of(schema, self._is_strict)
        if schemas:
            members = {key: self._member(key, self._value(each, depth)) for key, each in schemas.items()}
            body = self._rules.members(members, required, nesting.separator)
        elif others is False:
            body = ""
        else:
            body = self._series(self._member(None, self._value(others, depth)), 0, None)
        return self._between(nesting.object, body)

    def _member(self, key: str | None, value: str) -> str:
        """Of any key, if none is given."""
        marks = []
        for form in self._nesting.member:
            before, has_key, after = form.partition(KEY)
            spelled_key = _ANY_KEY if key is None else literal(key)
            marks.append(f"{self._spelled(before)} {spelled_key if has_key else ''} {self._spelled(after)}")
        return f"{marks[0]} {value} {marks[1]}"

    def _array(self, schema: Schema, depth: int) -> str:
        refuse(schema, _LIST_KEYWORDS, self._is_strict)
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if not all(type(count) is int and 0 <= count <= MOST_COUNTED_ITEMS for count in (least, most or 0)):
            raise PromptError(
                f"The JSON schema cannot be enforced: minItems and maxItems must be from 0 to {MOST_COUNTED_ITEMS}."
            )
        item = self._between(self._nesting.item, self._value(schema.get("items", {}), depth))
        return self._between(self._nesting.array, "" if most == 0 else self._series(item, least, most))

    def _series(self, part: str, least: int, most: int | None) -> str:
        counts = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        further = "" if most == 1 else f"({literal(self._nesting.separator)} {part}){counts}"
        return f"({part} {further}){'' if least else '?'}"

    def _between(self, marks: tuple[str, str], body: str) -> str:
        return f"{self._spelled(marks[0])} {body} {self._spelled(marks[1])}".strip() or '""'
