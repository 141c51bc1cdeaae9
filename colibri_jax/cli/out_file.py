"""Write the file that `--out` names."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from colibri_jax.errors import MachineError


@contextmanager
def replacing(path: Path, cure: str = "") -> Iterator[IO[bytes]]:
    """Whatever is at `path` stays until all is written."""
    part_file = path.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with part_file.open("xb") as file:
            yield file
        part_file.replace(path)
    except OSError as error:
        raise MachineError(f"Cannot write {path}: {error.strerror}. {cure}".rstrip()) from error
    finally:
        with suppress(OSError):
            part_file.unlink()
