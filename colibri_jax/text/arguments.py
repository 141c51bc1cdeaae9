"""The types of arguments that a model writes between tags, where `5` may be a number or a string."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

Schema = Mapping[str, Any]

_MOST_BRANCHES = 64
_REMARKS = {"title", "description", "default", "examples"}
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # As Qwen's templates write them into the history.
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The alternatives that a schema allows, each with one `type` at most."""
    found, waiting = list[Schema](), [schema]
    for _ in range(_MOST_BRANCHES):  # References may go round in a circle.
        if not waiting:
            return found
        branch = waiting.pop(0)
        if not isinstance(branch, Mapping):
            branch = {}
        key, alternatives = _alternatives(branch, root)
        common = {name: value for name, value in branch.items() if name != key}
        if not alternatives or any(_clash(common, alternative) for alternative in alternatives):
            found.append(branch)
            continue
        if len(waiting) + len(alternatives) > _MOST_BRANCHES:
            break
        for alternative in alternatives:
            waiting.append({**common, **alternative} if isinstance(alternative, Mapping) else common)
    return [schema]


def _clash(one: Schema, other: Any) -> bool:
    """Whether joining the two would lose a constraint, since both have the same keyword."""
    return isinstance(other, Mapping) and any(one[key] != other[key] for key in (one.keys() & other.keys()) - _REMARKS)


def _alternatives(schema: Schema, root: Schema) -> tuple[str, list[Any]]:
    """The keyword by which a schema stands for other schemas, and those schemas. There may be none."""
    for key in ("anyOf", "oneOf"):
        if isinstance(schema.get(key), list):
            return key, schema[key]
    if isinstance(schema.get("type"), list):
        return "type", [{"type": name} for name in schema["type"]]
    target = target_of(schema.get("$ref"), root)
    return "$ref", [] if target is None else [target]


def listed_values(branch: Schema) -> list[Any] | None:
    if "const" in branch:
        return [branch["const"]]
    values = branch.get("enum")
    return values if isinstance(values, list) else None


def types_of(parameters: Schema, key: str) -> frozenset[str]:
    """The JSON types that one of a tool's arguments may have. Empty if it may have any."""
    properties = parameters.get("properties")
    return value_types(properties.get(key) if isinstance(properties, Mapping) else None, parameters)


def value_types(schema: Any, root: Schema) -> frozenset[str]:
    types = set[str]()
    for branch in branches(schema, root):
        if isinstance(branch.get("type"), str):
            types.add(branch["type"])
        elif values := listed_values(branch):
            types.update(map(type_of, values))
        else:
            return frozenset()
    return frozenset(types | {"integer", "number"} if types & {"integer", "number"} else types)


def as_json(text: str, types: frozenset[str]) -> str:
    """What is not JSON stays a string, for the tool to refuse."""
    with suppress(ValueError, RecursionError):
        value = json.loads(_PYTHON.get(text.strip(), text))
        if "string" not in types or type_of(value) in types - {"string"}:
            written = json.dumps(value, ensure_ascii=False, allow_nan=False)
            written.encode()  # An escape may have spelled half of a surrogate pair.
            return written
    return json.dumps(text, ensure_ascii=False)


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def target_of(reference: Any, root: Schema) -> Any:
    if not (isinstance(reference, str) and reference.startswith("#/")):
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        target = target.get(step) if isinstance(target, Mapping) else None
    return target
