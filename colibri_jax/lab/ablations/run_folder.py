"""An ablation on disk. checkpoints/records.md has the format."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from colibri_jax.errors import RecordError
from colibri_jax.machine.regular_files import read_file
from colibri_jax.notation.sizes import MIB

log = logging.getLogger(__name__)

VERSION = 1
MAX_BYTES = 256 * MIB  # Of each of its files.
SPEC, RUN, ROWS, CODE, TRACES = "spec.yaml", "run.json", "rows.jsonl", "code", "traces"

Figures = dict[str, int | float | None]


class Variant(msgspec.Struct, frozen=True):
    name: str
    changes: dict[str, Any]  # From the base. A baseline that was added has none.
    settings: dict[str, Any]
    conditions: dict[str, Any]
    baseline: str | None  # The variant that it is compared with.


class Run(msgspec.Struct, frozen=True, kw_only=True):
    version: int = VERSION
    name: str
    started: str
    repeats: int
    versions: dict[str, str | None]  # With the commit.
    machine: dict[str, Any]
    available_bytes: int  # When the run began. Every trial that states no budget gets its own from this.
    cgroup_fault: str | None  # Why trials have no cgroup.
    stores: dict[str, dict[str, Any]]  # By variant.
    variants: list[Variant]


class Row(msgspec.Struct, frozen=True, kw_only=True):
    variant: str = ""
    repeat: int | None = None  # None for the one untimed trial that measures quality.
    status: str = "ok"  # Or refused, killed, timeout or failed.
    message: str = ""
    figures: Figures = {}
    requests: list[Figures] = []
    peak_phase: str | None = None
    output_hash: str | None = None
    reader: str | None = None
    plan: dict[str, Any] | None = None


class _Versioned(msgspec.Struct):
    version: int


def is_run(folder: Path) -> bool:
    return (folder / RUN).is_file()


def read_run(folder: Path) -> Run:
    try:
        data = read_file(folder / RUN, MAX_BYTES).decode("utf-8-sig")
        if (version := msgspec.json.decode(data, type=_Versioned).version) > VERSION:
            raise RecordError(f"{folder} is a run of version {version}. Upgrade colibri_jax to read it.")
        return msgspec.json.decode(data, type=Run)
    except OSError as error:
        raise RecordError(f"{folder} is not a run folder: cannot read its {RUN} ({error.strerror}).") from error
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise RecordError(f"{folder / RUN} is damaged ({error}).") from error


def read_rows(folder: Path) -> list[Row]:
    """A row that was cut off is left out, and so is measured again when the run resumes."""
    try:
        lines = read_file(folder / ROWS, MAX_BYTES).decode("utf-8-sig", errors="replace").split("\n")
    except FileNotFoundError:
        return []
    except OSError as error:
        raise RecordError(f"Cannot read {folder / ROWS}: {error.strerror}.") from error
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            rows += [msgspec.json.decode(line, type=Row)] if line.strip() else []
        except (RecursionError, msgspec.DecodeError) as error:
            log.warning("%s, line %d is not a whole row (%s), and is left out.", folder / ROWS, number, error)
    return rows


def write_run(folder: Path, run: Run, spec: str) -> None:
    """Write the spec and then, atomically, the file that marks the folder as a run."""
    with writing(folder):
        (folder / SPEC).write_text(spec, encoding="utf-8")
        partial = folder / f"{RUN}.part"
        partial.write_bytes(msgspec.json.format(msgspec.json.encode(run)) + b"\n")
        partial.replace(folder / RUN)


def add_row(folder: Path, row: Row) -> None:
    with writing(folder), (folder / ROWS).open("a+b") as file:
        is_cut = file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
        separator = b"\n" if is_cut else b""
        file.write(separator + msgspec.json.encode(row) + b"\n")
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RecordError(
            f"Cannot write in {folder}: {error.strerror}. What it holds is kept, and the same command resumes."
        ) from error
