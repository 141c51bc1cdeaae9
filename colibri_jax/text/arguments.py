"""The types of arguments that a model writes between tags, where `5` may be a number or a string."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

Schema = Mapping[str, Any]

_MOST_BRANCHES = 64
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # As Qwen's templates write them into the history.
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The alternatives that a schema allows, each with one `type` at most."""
    found, waiting = list[Schema](), [schema]
    for _ in range(_MOST_BRANCHES):  # References may go round in a circle.
        if not waiting:
            return found
        each = waiting.pop(0)
        each = each if isinstance(each, Mapping) else {}
        key = next((key for key in ("anyOf", "oneOf", "type") if isinstance(each.get(key), list)), "$ref")
        if key == "$ref":
            inner = [target] if (target := _target(each.get(key), root)) is not None else []
        else:
            inner = [{key: one} if key == "type" else one for one in each[key]]
        rest = {name: value for name, value in each.items() if name != key}
        waiting += [{**rest, **one} if isinstance(one, Mapping) else rest for one in inner]
        found += [] if inner else [each]
    return [schema]


def listed_values(branch: Schema) -> list[Any] | None:
    return [branch["const"]] if "const" in branch else each if isinstance(each := branch.get("enum"), list) else None


def types_of(parameters: Schema, key: str) -> frozenset[str]:
    """Of one of a tool's arguments. Empty if it may be of any."""
    properties, types = parameters.get("properties"), set[str]()
    for branch in branches(properties.get(key) if isinstance(properties, Mapping) else None, parameters):
        if isinstance(branch.get("type"), str):
            types.add(branch["type"])
        elif values := listed_values(branch):
            types.update(map(_type_of, values))
        else:
            return frozenset()
    return frozenset(types | {"integer", "number"} if types & {"integer", "number"} else types)


def as_json(text: str, types: frozenset[str]) -> str:
    """What is not JSON stays a string, for the tool to refuse."""
    with suppress(ValueError, RecursionError):
        value = json.loads(_PYTHON.get(text.strip(), text))
        if "string" not in types or _type_of(value) in types - {"string"}:
            written = json.dumps(value, ensure_ascii=False, allow_nan=False)
            written.encode()  # An escape may have spelled half of a surrogate pair.
            return written
    return json.dumps(text, ensure_ascii=False)


def _type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def _target(reference: Any, root: Schema) -> Any:
    if not (isinstance(reference, str) and reference.startswith("#/")):
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        target = target.get(step) if isinstance(target, Mapping) else None
    return target
