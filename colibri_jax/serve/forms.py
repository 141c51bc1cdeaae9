"""A body of multipart/form-data."""

from collections.abc import Collection
from typing import Any

from colibri_jax.serve.failures import ApiError

MAX_PARTS = 64


def parse_form(data: bytes | bytearray, content_type: str, file_fields: Collection[str]) -> dict[str, Any]:
    """Each of the `file_fields` is a list of files or data URLs, and may be called name[]. All other values are texts.

    A part may have a file's name or none, whatever its field. One that was left blank counts as left out.
    """
    import python_multipart
    from python_multipart.exceptions import FormParserError

    parts: list[tuple[bytes | None, bytes]] = []

    def take(name: bytes | None, value: bytes) -> None:
        if len(parts) == MAX_PARTS:
            raise ApiError(f"The form has more than {MAX_PARTS} parts, the limit.")
        parts.append((name, value))

    try:
        parser = python_multipart.create_form_parser(
            {"Content-Type": content_type.encode()},
            on_field=lambda field: take(field.field_name, field.value or b""),
            on_file=lambda file: take(file.field_name, file.file_object.getvalue()),  # type: ignore[union-attr]
            config={"MAX_MEMORY_FILE_SIZE": len(data)},
        )
        parser.write(bytes(data))
        parser.finalize()
    except (FormParserError, ValueError) as error:
        raise ApiError(f"The body is not a valid form: {error!s:.200}.") from None
    values: dict[str, Any] = {}
    for spelled, value in (part for part in parts if part[1]):
        name = (spelled or b"").decode(errors="replace").partition("[")[0]
        if name in file_fields:
            values.setdefault(name, []).append(_text(name, value) if value.startswith(b"data:") else value)
        else:
            values[name] = _text(name, value)
    return values


def _text(name: str, value: bytes) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise ApiError(f"The form's part {name:.80} must be text in UTF-8.", name[:80]) from None
