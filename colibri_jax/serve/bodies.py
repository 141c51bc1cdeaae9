"""From a request's bytes to its parameters, within stated limits."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec

from colibri_jax.api.chats.json_values import convert, parse_json
from colibri_jax.models.abilities import Ability
from colibri_jax.serve.failures import ApiError
from colibri_jax.serve.forms import parse_form
from colibri_jax.settings.fields import suggestion

MOST_SUGGESTED = 100  # Looking for a near miss is slow, so it is not done in a body with more keys.


class Parameters(msgspec.Struct, kw_only=True):
    """A request's fields. Clients gain new ones all the time, so an undeclared key is ignored, and that is logged."""

    harmless: ClassVar[tuple[str, ...]] = ()  # These cannot change the answer, and are not logged.
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {}  # Nor can these, with these values.
    essential: ClassVar[tuple[str, ...]] = ()  # Without these the answer would be wrong, so they are refused.
    is_closed: ClassVar[bool] = False  # Whether all are refused, as on a route that only this server has.
    needs: ClassVar[Ability | None] = "generate"  # Of the model that is to answer. None if any can.
    hosted_names: ClassVar[tuple[str, ...]] = ()  # The starts of names that this API's clients send by default.
    file_fields: ClassVar[tuple[str, ...]] = ()  # If it has any, its body may be a form.

    model: Annotated[str, msgspec.Meta(max_length=4096)] = ""

    @property
    def needs_template(self) -> bool:
        return bool(getattr(self, "messages", None))

    @property
    def is_bulk(self) -> bool:
        """Whether it has so many texts that tokenizing them may take seconds."""
        return False


P = TypeVar("P", bound=Parameters)


def read_parameters(
    data: bytes | bytearray, schema: type[P], ignore: Callable[[str], None], content_type: str = ""
) -> P:
    """A null is the same as a key left out."""
    is_form = bool(schema.file_fields) and content_type.lower().startswith("multipart/form-data")
    values = parse_form(data, content_type, schema.file_fields) if is_form else parse_json(data)
    if not isinstance(values, dict):
        raise ApiError("The body must be a JSON object.")
    values = {key: value for key, value in values.items() if value is not None}
    for key, value in values.items():
        if key in schema.__struct_fields__ or key in schema.harmless or value in schema.neutral.get(key, ()):
            continue
        near_miss = suggestion(key, schema.__struct_fields__, cutoff=0.8) if len(values) <= MOST_SUGGESTED else ""
        if schema.is_closed or (key in schema.essential and value not in ("", [], {})):
            cure = near_miss or " Leave it out."
            if key in schema.neutral:
                cure = f" Leave it out, or set it to {msgspec.json.encode(schema.neutral[key][0]).decode()}."
            raise ApiError(f"The parameter {key:.80} is not supported.{cure}", key[:80], code="unsupported_parameter")
        ignore(f"the parameter {key:.60}" + (f" ({near_miss.strip()})" if near_miss else ""))
    return convert(values, schema, from_texts=is_form)
