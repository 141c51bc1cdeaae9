"""Where the keys and values of a denoiser's prefix wait between steps."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from colibri_jax.errors import StoreError
from colibri_jax.machine.disk import drop_cached
from colibri_jax.models.stacks.stack import Floats
from colibri_jax.store.files import no_read_ahead


class InMemory:
    def __init__(self) -> None:
        self._arrays: list[Floats] = []

    def keep(self, array: Floats) -> int:
        self._arrays.append(array)
        return len(self._arrays) - 1

    def fetch(self, number: int) -> Floats:
        return self._arrays[number]

    def close(self) -> None:
        self._arrays.clear()


class OnDisk:
    """In a file that has no name, and so is gone however the process ends. None of it stays in the page cache."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._places: list[tuple[int, tuple[int, ...]]] = []

    def keep(self, array: Floats) -> int:
        with self._using() as file:
            self._places.append((file.seek(0, os.SEEK_END), array.shape))
            file.write(array.data)
            file.flush()
            os.fsync(file.fileno())
        return len(self._places) - 1

    def fetch(self, number: int) -> Floats:
        offset, shape = self._places[number]
        array = np.empty(shape, np.float32)
        with self._using() as file:
            file.seek(offset)
            file.readinto(array.data)  # type: ignore[attr-defined]
        return array

    def close(self) -> None:
        if self._file:
            self._file.close()

    @contextmanager
    def _using(self) -> Iterator[IO[bytes]]:
        try:
            if not self._file:
                self._folder.mkdir(parents=True, exist_ok=True)
                self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
                no_read_ahead(self._file.fileno())
            yield self._file
            drop_cached(self._file.fileno())
        except OSError as error:
            raise StoreError(
                f"Cannot keep the prompt's keys and values in {self._folder}: {error.strerror}. Free space there, or "
                "raise --memory, so that they stay in memory."
            ) from error
