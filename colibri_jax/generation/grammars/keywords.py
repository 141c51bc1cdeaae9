"""The keywords of a JSON schema, for arguments that are not written in JSON."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from colibri_jax.errors import PromptError
from colibri_jax.text.arguments import Schema

# These can be enforced on JSON only.
JOINT_KEYWORDS = ("$ref", "allOf", "anyOf", "oneOf", "not", "if", "enum", "const", "pattern", "format")
_OBJECT_KEYWORDS = ("minProperties", "maxProperties", "patternProperties", "propertyNames", "dependentRequired")


class Members(NamedTuple):
    schemas: dict[str, Any]  # Of each key that an object's schema names.
    required: set[str]
    others: Any  # The schema of any other key, or False.


def members_of(schema: Schema, is_strict: bool) -> Members:
    refuse(schema, (*JOINT_KEYWORDS, *_OBJECT_KEYWORDS), is_strict)
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not (isinstance(properties, Mapping) and isinstance(required, list) and set(map(type, required)) <= {str}):
        raise PromptError("The JSON schema cannot be enforced: properties must be an object, and required names.")
    others = schema.get("additionalProperties", True)
    return Members({name: properties.get(name, others) for name in (*properties, *required)}, set(required), others)


def sized_text(schema: Schema) -> str:
    """Lark for any text of a length that the schema allows."""
    least, most = schema.get("minLength", 0), schema.get("maxLength")
    if not all(type(length) is int and length >= 0 for length in (least, 0 if most is None else most)):
        raise PromptError("The JSON schema cannot be enforced: minLength and maxLength must be whole numbers.")
    return f"/(?s:.{{{least},{'' if most is None else most}}})/"


def refuse(schema: Schema, keywords: Collection[str], is_strict: bool) -> None:
    if is_strict and (found := next((keyword for keyword in keywords if keyword in schema), None)):
        raise PromptError(
            f"The JSON schema cannot be enforced: this model does not write its arguments in JSON, so {found} is not "
            "supported. Leave out that keyword, or strict."
        )
