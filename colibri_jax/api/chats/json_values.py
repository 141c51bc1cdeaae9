"""Parse and check the JSON of a request, within stated limits."""

import re
from typing import Any, TypeVar

import msgspec
import numpy as np

from colibri_jax.errors import RequestError

MAX_DEPTH = 64
# These bound the memory of what a body is parsed into.
MAX_VALUES, MAX_STRINGS, MAX_CONTAINERS = 300_000, 100_000, 20_000

_STRING = re.compile(rb'"(?:[^"\\]++|\\.?)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def parse_json(data: bytes | bytearray | str, what: str = "The body") -> Any:
    data = data.encode() if isinstance(data, str) else data.removeprefix(b"\xef\xbb\xbf")
    bare, strings = _STRING.subn(b"", data, MAX_STRINGS + 1)
    brackets = np.frombuffer(bare.translate(None, _NOT_BRACKETS), np.uint8)
    if strings <= MAX_STRINGS and len(brackets) <= 2 * MAX_CONTAINERS and bare.count(b",") <= MAX_VALUES:
        if np.cumsum(np.where(np.isin(brackets, list(b"[{")), 1, -1)).max(initial=0) > MAX_DEPTH:
            raise RequestError(f"{what} is nested more than {MAX_DEPTH} deep.")
        try:
            return msgspec.json.decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise RequestError(f"{what} is not valid JSON in UTF-8: {error}.") from None
    raise RequestError(
        f"{what} has more than {MAX_VALUES} values, {MAX_STRINGS} strings, or {MAX_CONTAINERS} objects and arrays."
    )


T = TypeVar("T")


def convert(value: Any, schema: type[T], where: str = "", from_texts: bool = False) -> T:
    """With `from_texts`, numbers and truth values may be spelled out."""
    try:
        return msgspec.convert(value, schema, strict=not from_texts)
    except msgspec.ValidationError as error:
        fault, _, path = str(error).rpartition(" - at `$") if " - at `$" in str(error) else (str(error), "", "")
        path = (where + path.removesuffix("`")).removeprefix(".")
        prefix = f"{path}: " if path else ""
        raise RequestError(f"{prefix}{fault:.300}.", path or None) from None
