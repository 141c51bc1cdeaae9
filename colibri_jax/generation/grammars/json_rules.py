"""JSON values in llguidance's Lark.

Its own `%json` holds an object's keys to the schema's order. A model that begins with a later key can then never go
back for an earlier one, so the objects in a call's arguments get rules that take their keys in any order.
"""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from colibri_jax.errors import PromptError
from colibri_jax.text.arguments import Schema, branches

MAX_CHARACTERS = 250_000
MOST_REORDERED = 64  # The keys that an object has had are bits of a rule's parameter.
DEEPEST_REORDERED = 6  # References may go round in a circle.

# Free white space would let a model that has lost its way write nothing else for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}
_DEFINITIONS = "$defs", "definitions"
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment", *_DEFINITIONS}
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_PLAIN_KEY = r'/"[^"\\\x00-\x1f]{0,256}": /'


def require_short(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise PromptError(
            f"The schemas to enforce have {characters} characters or more; the limit is {MAX_CHARACTERS}."
        )


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def json_rule(schema: Schema, is_strict: bool = True) -> str:
    return f"%json {json.dumps({**schema, 'x-guidance': _LAYOUT | {'lenient': not is_strict}})}"


class ArgumentRules:
    """Collects the `rules` that the expressions it gives refer to."""

    def __init__(self, any_order: bool) -> None:
        self.rules: list[str] = []
        self._any_order, self._characters = any_order, 0

    def counted(self, lark: str) -> str:
        """Each argument repeats what it refers to, so the limit is checked as the grammar grows."""
        self._characters += len(lark)
        require_short(self._characters)
        return lark

    def value(self, schema: Schema, root: Schema, is_strict: bool, depth: int = 0) -> str:
        """Any JSON of a schema, which is `root` or a part of it."""
        text = self.counted(json.dumps(schema)) if schema is root else json.dumps(schema)
        is_self_contained = not _OTHER_REFERENCE.search(text)
        if self._any_order and is_self_contained and depth < DEEPEST_REORDERED:
            only, *others = branches(schema, root) or [schema]
            if not others and (lark := self._container(only, root, is_strict, depth + 1)):
                return lark
        if schema is root:
            return json_rule(schema, is_strict)
        definitions = {key: root[key] for key in _DEFINITIONS if key in root and '"$ref"' in text}
        return self.counted(json_rule({**definitions, **schema}, is_strict))

    def may_reorder(self, names: Collection[str]) -> bool:
        return self._any_order and 1 < len(names) <= MOST_REORDERED

    def in_any_order(
        self, members: Mapping[str, str], required: Collection[str], separator: str = "", other: str = ""
    ) -> str:
        """Each member once at most, the required ones for sure, and any number of the `other`."""
        names = sorted(members, key=lambda name: name not in required)  # A name's place here is its bit.
        own = [self._rule(members[name]) for name in names]
        rest, separator = f"members_{len(self.rules)}", literal(separator)
        endings = [f'"" %if is_ones([0:{len(required)}])' if required else '""']
        endings += [f"{separator} {rule} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, rule in enumerate(own)]
        starts = [f"{rule} {rest}::{1 << bit:#x}" for bit, rule in enumerate(own)]
        if other:
            endings.append(f"{separator} {other} {rest}::_")
            starts.append(f"{other} {rest}::0x0")
        self.rules.append(f"{rest}::_: {' | '.join(endings)}")
        return self._rule(" | ".join(starts)) + ("" if required else "?")

    def _rule(self, body: str) -> str:
        self.rules.append(f"part_{len(self.rules)}: {body}")
        return f"part_{len(self.rules) - 1}"

    def _container(self, schema: Schema, root: Schema, is_strict: bool, depth: int) -> str | None:
        """None for what `%json` must see whole, and for what has no keys to reorder."""
        keywords, kind = schema.keys() - _ANNOTATIONS - {"type"}, schema.get("type")
        if kind == "object" and keywords <= {"properties", "required", "additionalProperties"}:
            return self._object(schema, root, is_strict, depth)
        items, least = schema.get("items"), schema.get("minItems", 0)
        if kind == "array" and keywords <= {"items", "minItems"} and isinstance(items, Mapping) and least in (0, 1):
            item = self._rule(self.value(items, root, is_strict, depth))
            return f'"[" ({item} (", " {item})*){"" if least else "?"} "]"'
        return None

    def _object(self, schema: Schema, root: Schema, is_strict: bool, depth: int) -> str | None:
        properties, required = schema.get("properties"), schema.get("required", [])
        if not (isinstance(properties, Mapping) and 0 < len(properties) <= MOST_REORDERED):
            return None
        if not (_are_all(properties.values(), Mapping) and isinstance(required, list) and _are_all(required, str)):
            return None
        if not set(required) <= properties.keys():
            return None
        keys = {name: literal(json.dumps(name, ensure_ascii=False) + ": ") for name in properties}
        members = {
            name: f"{keys[name]} {self.value(each, root, is_strict, depth)}" for name, each in properties.items()
        }
        other = ""
        if (others := schema.get("additionalProperties", False)) is not False:
            key = f"KEY_{len(self.rules)}"
            self.rules.append(f"{key}: {_PLAIN_KEY} & ~({' | '.join(keys.values())})")
            value = self.value(others if isinstance(others, Mapping) else {}, root, is_strict, depth)
            other = self._rule(f"{key} {value}")
        return f'"{{" {self.in_any_order(members, set(required), ", ", other)} "}}"'


def _are_all(values: Collection[Any], kind: type) -> bool:
    return all(isinstance(value, kind) for value in values)
