"""Write the results of `embed` and `rerank`, of which there may be more than memory holds."""

import contextlib
import itertools
import json
import logging
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from colibri_jax.cli.out_file import replacing
from colibri_jax.errors import MachineError
from colibri_jax.machine.memory import peak_rss_bytes
from colibri_jax.notation.sizes import format_size

log = logging.getLogger(__name__)


@dataclass
class Totals:
    texts: int = 0
    tokens: int = 0
    truncated_texts: int = 0

    def add(self, text_count: int, token_count: int, cut_count: int) -> None:
        self.texts += text_count
        self.tokens += token_count
        self.truncated_texts += cut_count

    def to_json(self) -> dict[str, int]:
        return vars(self) | {"peak_rss_bytes": peak_rss_bytes()}

    def report(self) -> None:
        cut = f", {self.truncated_texts} of them truncated" if self.truncated_texts else ""
        log.info("%d texts%s; %d tokens; peak memory %s", self.texts, cut, self.tokens, format_size(peak_rss_bytes()))


@contextlib.contextmanager
def spool() -> Iterator[IO[str]]:
    """A temporary file, for what may be printed only when all is known."""
    try:
        with tempfile.TemporaryFile("w+", encoding="ascii") as file:
            yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        raise MachineError(
            f"Cannot write the results: {error.strerror}. They pass through {tempfile.gettempdir()}, which TMPDIR sets."
        ) from error


def print_object(model: str, key: str, rows: Iterable[str], totals: Totals) -> None:
    """One JSON object with a list of the rows, or on an error, nothing. `totals` are read after the rows."""
    with spool() as file:
        for place, row in enumerate(rows):
            file.write(f", {row}" if place else row)
        file.seek(0)
        head: dict[str, Any] = {"model": model, **totals.to_json(), key: []}
        print(json.dumps(head).removesuffix("]}"), end="")
        shutil.copyfileobj(file, sys.stdout)
    print("]}")


def write_array(path: Path, batches: Iterable[NDArray[np.float32]]) -> None:
    """As one `.npy` array."""
    with replacing(path) as file:
        count, batches = 0, iter(batches)
        first = next(batches)
        _write_header(file, count, first.shape[1])
        for batch in itertools.chain([first], batches):
            file.write(batch.astype("<f4").tobytes())
            count += len(batch)
        file.seek(0)
        _write_header(file, count, first.shape[1])


def _write_header(file: IO[bytes], count: int, width: int) -> None:
    """NumPy pads a header so that its length does not depend on the first axis."""
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (count, width)})
