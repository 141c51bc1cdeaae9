"""JSON values in llguidance's Lark.

Its own `%json` holds an object's keys to the schema's order. A model that begins with a later key can then never go
back for an earlier one, so the objects in a call's arguments get rules that take their keys in any order.
"""

import itertools
import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from colibri_jax.errors import PromptError
from colibri_jax.text.arguments import Schema, target_of

MAX_CHARACTERS = 250_000
MOST_REORDERED = 64  # The keys that an object has had are bits of a rule's parameter.
DEEPEST_REORDERED = 12  # References may go round in a circle.
MOST_WALKED_CHARACTERS = 16 * MAX_CHARACTERS  # They may also branch at each step.
MOST_COUNTED_ITEMS = 1024

# Free white space would let a model that has lost its way write nothing else for ever.
_LAYOUT = {"whitespace_flexible": False, "coerce_one_of": True}
_DEFINITIONS = "$defs", "definitions"
_ANNOTATIONS = {
    "title",
    "description",
    "default",
    "examples",
    "deprecated",
    "$schema",
    "$comment",
    "$id",
    *_DEFINITIONS,
}
_FOR_ANY_TYPE = {"$ref", "allOf", "anyOf", "oneOf", "not", "if", "enum", "const"}  # These could rule null out.
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_PLAIN_KEY = r'/"([^"\\\x00-\x1f]|\\["\\nrt])*"/'


def require_short(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise PromptError(
            f"The schemas to enforce have {characters} characters or more; the limit is {MAX_CHARACTERS}."
        )


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def json_rule(schema: Schema, is_strict: bool = True, comma: str = ", ", colon: str = ": ") -> str:
    layout = _LAYOUT | {"item_separator": comma, "key_separator": colon, "lenient": not is_strict}
    return f"%json {json.dumps({**schema, 'x-guidance': layout})}"


class ArgumentRules:
    """Collects the `rules` that the expressions it gives refer to."""

    def __init__(self, any_order: bool, is_compact: bool = False) -> None:
        self.rules: list[str] = []
        self._comma, self._colon = (",", ":") if is_compact else (", ", ": ")
        self._numbers = itertools.count()
        self._any_order, self._characters, self._walked_characters = any_order, 0, 0
        self._names: dict[str, str] = {}  # Of the rules, by their bodies.

    def counted(self, lark: str) -> str:
        """Each argument repeats what it refers to, so the limit is checked as the grammar grows."""
        self._characters += len(lark)
        require_short(self._characters)
        return lark

    def value(self, schema: Schema, root: Schema, is_strict: bool, depth: int = 0) -> str:
        """Any JSON of a schema, which is `root` or a part of it."""
        text = json.dumps(schema)
        self._walked_characters += len(text)
        is_within_limits = depth < DEEPEST_REORDERED and self._walked_characters < MOST_WALKED_CHARACTERS
        may_open = self._any_order and is_within_limits and not _OTHER_REFERENCE.search(text)
        if may_open and (lark := self._container(schema, root, is_strict, depth + 1)):
            return lark
        if schema is root:
            return self.counted(json_rule(schema, is_strict, self._comma, self._colon))
        keywords = {key: schema[key] for key in schema if not _is_annotation(key)}
        whole = _self_contained(keywords, root) if '"$ref"' in text else keywords
        return self._rule(json_rule(whole, is_strict, self._comma, self._colon))

    def new_name(self) -> str:
        """For a rule that is defined later, since it may refer to itself."""
        return f"value_{next(self._numbers)}"

    def define(self, name: str, body: str) -> None:
        self.rules.append(self.counted(f"{name}: {body}"))

    def members(self, members: Mapping[str, str], required: Collection[str], separator: str) -> str:
        """In any order where that can be allowed, and else in the order given."""
        if self.may_reorder(members):
            return self.in_any_order(members, required, separator)
        if not separator:
            return " ".join(f"({member})" + ("" if name in required else "?") for name, member in members.items())
        start = rest = ""  # From a member on: if none has come before it, and if one has.
        for name, member in reversed(list(members.items())):
            own, is_optional = self._rule(member), name not in required
            start = self._rule(f"{own} {rest}" + (f" | {start}" if is_optional and start else ""))
            rest = self._rule(f"({literal(separator)} {own}){'?' if is_optional else ''} {rest}")
        return start + ("" if required else "?")

    def may_reorder(self, names: Collection[str]) -> bool:
        return self._any_order and 1 < len(names) <= MOST_REORDERED

    def in_any_order(
        self, members: Mapping[str, str], required: Collection[str], separator: str = "", other: str = ""
    ) -> str:
        """Each member once at most, and the required ones for sure.

        Any number of the `other` may come once those have, so that a model cannot misspell a key that it needs.
        """
        names = sorted(members, key=lambda name: name not in required)  # A name's place here is its bit.
        own = [self._rule(members[name]) for name in names]
        rest, separator = f"members_{len(self.rules)}", literal(separator)
        has_required = f" %if is_ones([0:{len(required)}])" if required else ""
        endings = [f'""{has_required}']
        endings += [f"{separator} {rule} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, rule in enumerate(own)]
        starts = [f"{rule} {rest}::{1 << bit:#x}" for bit, rule in enumerate(own)]
        if other:
            endings.append(f"{separator} {other} {rest}::_{has_required}")
            starts += [] if required else [f"{other} {rest}::0x0"]
        self.rules.append(f"{rest}::_: {' | '.join(endings)}")
        return self._rule(" | ".join(starts)) + ("" if required else "?")

    def _rule(self, body: str) -> str:
        """Many arguments are alike, and share one."""
        if body not in self._names:
            self._names[body] = f"part_{len(self.rules)}"
            self.rules.append(self.counted(f"{self._names[body]}: {body}"))
        return self._names[body]

    def _container(self, schema: Schema, root: Schema, is_strict: bool, depth: int) -> str | None:
        """None for what `%json` must see whole, and for what has no keys to reorder."""
        keywords, kind = {key for key in schema if not _is_annotation(key)}, schema.get("type")
        if keywords == {"$ref"} and isinstance(target := target_of(schema["$ref"], root), Mapping):
            return self.value(target, root, is_strict, depth)
        if (inner := _without_null(schema, keywords)) is not None:
            return f'({self.value(inner, root, is_strict, depth)} | "null")'
        if kind == "object" and keywords <= {"type", "properties", "required", "additionalProperties"}:
            return self._object(schema, root, is_strict, depth)
        if kind == "array" and keywords <= {"type", "items", "minItems", "maxItems"}:
            return self._array(schema, root, is_strict, depth)
        return None

    def _array(self, schema: Schema, root: Schema, is_strict: bool, depth: int) -> str | None:
        items, least, most = schema.get("items"), schema.get("minItems", 0), schema.get("maxItems")
        if not (isinstance(items, Mapping) and least in range(MOST_COUNTED_ITEMS)):
            return None
        if most is not None and most not in range(max(int(least), 2), MOST_COUNTED_ITEMS):
            return None
        item = self._rule(self.value(items, root, is_strict, depth))
        further = f"{{{max(int(least) - 1, 0)},{'' if most is None else int(most) - 1}}}"
        return f'"[" ({item} ({literal(self._comma)} {item}){further}){"" if least else "?"} "]"'

    def _object(self, schema: Schema, root: Schema, is_strict: bool, depth: int) -> str | None:
        properties, required = schema.get("properties"), schema.get("required", [])
        if not (isinstance(properties, Mapping) and 0 < len(properties) <= MOST_REORDERED):
            return None
        if not (_are_all(properties.values(), Mapping) and isinstance(required, list) and _are_all(required, str)):
            return None
        if not set(required) <= properties.keys():
            return None
        keys = {name: literal(json.dumps(name, ensure_ascii=False) + self._colon) for name in properties}
        members = {
            name: f"{keys[name]} {self.value(each, root, is_strict, depth)}" for name, each in properties.items()
        }
        other = ""
        if (others := schema.get("additionalProperties", True)) is not False:
            key = f"KEY_{len(self.rules)}"
            self.rules.append(f"{key}: ({_PLAIN_KEY} {literal(self._colon)}) & ~({' | '.join(keys.values())})")
            value = self.value(others if isinstance(others, Mapping) else {}, root, is_strict, depth)
            other = self._rule(f"{key} {value}")
        return f'"{{" {self.in_any_order(members, set(required), self._comma, other)} "}}"'


def _self_contained(part: Schema, root: Schema) -> Schema:
    """A part of a schema, with what it refers to."""
    with_definitions = {**{key: root[key] for key in _DEFINITIONS if key in root}, **part}
    if not _OTHER_REFERENCE.search(json.dumps(with_definitions)):
        return with_definitions
    whole = json.dumps({**part, "$defs": {"root": root}})
    return json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/root'))


def _is_annotation(keyword: str) -> bool:
    return keyword in _ANNOTATIONS or keyword.startswith("x-")


def _without_null(schema: Schema, keywords: set[str]) -> Schema | None:
    """What an optional container is when it is there."""
    null = {"type": "null"}
    if keywords == {"anyOf"} and isinstance(both := schema["anyOf"], list) and len(both) == 2 and null in both:
        inner = both[1 - both.index(null)]
        is_container = isinstance(inner, Mapping) and ("$ref" in inner or inner.get("type") in ("object", "array"))
        return inner if is_container else None
    kind = next((kind for kind in ("object", "array") if schema.get("type") in ([kind, "null"], ["null", kind])), None)
    return {**schema, "type": kind} if kind and not keywords & _FOR_ANY_TYPE else None


def _are_all(values: Collection[Any], kind: type) -> bool:
    return all(isinstance(value, kind) for value in values)
