"""Bring the files of a store from its server into the cold folder. Each appears whole and verified, or not at all."""

import logging
import os
import uuid
from pathlib import Path

import xxhash

from colibri_jax.errors import FetchError
from colibri_jax.machine.disk import drop_cached
from colibri_jax.store.download.origin import Origin

log = logging.getLogger(__name__)


def fetch_file(origin: Origin, key: str, nbytes: int, expected: str, path: Path) -> None:
    """Other threads and processes may fetch the same file meanwhile."""
    part_file = path.with_name(f"{path.name}.{uuid.uuid4().hex}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        for is_last in (False, True):
            if _download(origin, key, nbytes, part_file) == expected:
                part_file.replace(path)
                return
            if not is_last:
                log.warning("%s/%s does not match its checksum. Fetching it again.", origin.name, key)
        raise mismatch(origin, key)
    except OSError as error:
        raise FetchError(
            f"Cannot keep {origin.name}/{key} in {path.parent}: {error.strerror}. Free space or pass --cold-dir."
        ) from error
    finally:
        if os.path.lexists(part_file):
            part_file.unlink()


def mismatch(origin: Origin, key: str) -> FetchError:
    return FetchError(
        f"{origin.name}/{key} does not match its checksum. Run `colibri doctor --repair` on the server's store."
    )


def _download(origin: Origin, key: str, nbytes: int, path: Path) -> str:
    """Returns the checksum of what was written."""
    state = xxhash.xxh3_64()
    with path.open("wb") as file:
        for data in origin.stream(key, nbytes):
            state.update(data)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # Only then can its pages leave the cache.
            drop_cached(file.fileno())
    return state.hexdigest()
