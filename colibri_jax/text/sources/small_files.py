"""The files beside a model's weights, read whole and within limits."""

import io
from pathlib import Path
from typing import Any

from colibri_jax.errors import ModelError
from colibri_jax.machine.regular_files import read_file
from colibri_jax.notation.json_text import HEADER_MEMORY_BYTES, parse_json
from colibri_jax.notation.sizes import MIB

MAX_FILE_BYTES = 100 * MIB  # Also the safetensors format's own limit on a header.


def read_bytes(path: Path) -> bytes:
    try:
        return read_file(path, MAX_FILE_BYTES)
    except OSError as error:
        raise unreadable(path, error) from error


def read_json(path: Path, memory_bytes: int = HEADER_MEMORY_BYTES) -> dict[str, Any]:
    return json_object(read_bytes(path), path, memory_bytes)


def read_optional_json(path: Path, memory_bytes: int = HEADER_MEMORY_BYTES) -> dict[str, Any]:
    """Empty if there is no such file."""
    return read_json(path, memory_bytes) if is_listed(path) else {}


def read_text(path: Path) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(read_bytes(path)), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise damaged(path, error) from error


def is_listed(path: Path) -> bool:
    """A dangling link, as a pruned download cache leaves, is a damaged file and not an absent one."""
    return path.is_symlink() or path.exists()


def read_json_value(path: Path) -> Any:
    """For a file that need not hold an object."""
    return _parsed(read_bytes(path), path, HEADER_MEMORY_BYTES)


def json_object(data: bytes, path: Path, memory_bytes: int = HEADER_MEMORY_BYTES) -> dict[str, Any]:
    if not isinstance(values := _parsed(data, path, memory_bytes), dict):
        raise damaged(path, "its JSON is not an object")
    return values


def _parsed(data: bytes, path: Path, memory_bytes: int) -> Any:
    try:
        return parse_json(data, memory_bytes)
    except ValueError as error:
        raise damaged(path, f"its JSON does not parse ({error})") from error


def unreadable(path: Path, error: OSError) -> ModelError:
    return ModelError(f"Cannot read {path}: {error.strerror}. Check the file, or download it again.")


def damaged(path: Path, reason: object) -> ModelError:
    return ModelError(f"{path} is damaged: {reason}. Download it again.")
