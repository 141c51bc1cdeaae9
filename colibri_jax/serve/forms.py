"""A body of multipart/form-data."""

from collections.abc import Collection
from typing import Any

from colibri_jax.serve.failures import ApiError

MAX_PARTS = 64


def parse_form(data: bytes | bytearray, content_type: str, file_fields: Collection[str]) -> dict[str, Any]:
    """Each of the `file_fields` is a list, and may be called name[]. All other values are texts."""
    import python_multipart
    from python_multipart.exceptions import FormParserError

    parts: list[tuple[bytes | None, bytes | str]] = []

    def take(name: bytes | None, value: bytes | str) -> None:
        if len(parts) == MAX_PARTS:
            raise ApiError(f"The form has more than {MAX_PARTS} parts, the limit.")
        parts.append((name, value))

    try:
        parser = python_multipart.create_form_parser(
            {"Content-Type": content_type.encode()},
            on_field=lambda field: take(field.field_name, (field.value or b"").decode()),
            on_file=lambda file: take(file.field_name, file.file_object.getvalue()),  # type: ignore[union-attr]
            config={"MAX_MEMORY_FILE_SIZE": len(data)},
        )
        parser.write(bytes(data))
        parser.finalize()
    except (FormParserError, ValueError) as error:
        raise ApiError(f"The body is not a valid form in UTF-8: {error!s:.200}.") from None
    values: dict[str, Any] = {}
    for spelled, value in parts:
        name = (spelled or b"").decode(errors="replace").partition("[")[0]
        values[name] = [*values.get(name, ()), value] if name in file_fields else value
    return values
