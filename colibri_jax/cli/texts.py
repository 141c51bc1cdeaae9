"""The texts of `embed` and `rerank`: from flags, or one to a line from a file or standard input."""

import argparse
import contextlib
import io
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TextIO, TypeVar

from colibri_jax.api.chats.json_values import parse_json
from colibri_jax.api.runtime import Runtime
from colibri_jax.cli.results import Totals
from colibri_jax.errors import PromptError, SettingsError
from colibri_jax.generation.encoders.embedding import Embedding
from colibri_jax.generation.encoders.inputs import Intake
from colibri_jax.generation.encoders.reranking import Reranking
from colibri_jax.notation.sizes import MIB
from colibri_jax.settings.fields import expand, folder

log = logging.getLogger(__name__)

MAX_LINE_CHARACTERS = 2_000_000
BATCH_TEXTS, BATCH_CHARACTERS = 256, 256 * 1024  # A batch ends with the text that reaches either.
# Of the budget: a batch with its tokens and outputs, and the forms that the longest line takes while it is read.
BATCH_BYTES = 48 * MIB
_JSON_SUFFIXES = (".jsonl", ".ndjson")

J = TypeVar("J", Embedding, Reranking)


class Item(NamedTuple):
    place: int  # Among the texts, from 0.
    text: str
    name: str  # For messages.
    carried: dict[str, Any]  # The `id` of a line of JSON, which goes with its result.


def add_text_flags(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--text", action="append", metavar="TEXT", help="A text. Repeat it for several.")
    source.add_argument("--file", metavar="FILE", help="UTF-8, one text to a line. Default: standard input.")
    parser.add_argument(
        "--jsonl",
        action="store_true",
        help='Each line is JSON: a string, or {"text": ..., "id": ...}. Default for .jsonl and .ndjson files.',
    )
    parser.add_argument("--truncate", action="store_true", help="Cut a text that is too long, and do not refuse it.")


@contextlib.contextmanager
def opened_texts(arguments: argparse.Namespace) -> Iterator[Iterator[Item]]:
    """A file that cannot be opened is refused on entry, before a model is loaded. It is read as it is used."""
    if arguments.text:
        if arguments.jsonl:
            raise SettingsError("--jsonl is for a file or standard input, and --text is taken as it is. Keep one.")
        yield (Item(place, text, f"Text {place + 1}", {}) for place, text in enumerate(arguments.text))
        return
    is_file = arguments.file not in (None, "-")
    is_json = arguments.jsonl or (is_file and arguments.file.lower().endswith(_JSON_SUFFIXES))
    origin = arguments.file if is_file else "standard input"
    with io.TextIOWrapper(_binary(arguments.file if is_file else None), "utf-8-sig", "surrogateescape") as stream:
        lines = _lines(stream, origin, warns_of_blank=not is_json)
        yield _at_least_one(_from_json(lines) if is_json else lines, origin)


def computed(
    runtime: Runtime, items: Iterable[Item], job_for: Callable[[list[str], Intake], J], totals: Totals
) -> Iterator[tuple[list[Item], J]]:
    """Each batch with its job, once that has ended."""
    for batch in _batches(items):
        names = [item.name for item in batch]
        job = job_for([item.text for item in batch], Intake(name_of=names.__getitem__))
        runtime.scheduler.submit([job])
        job.finish(runtime.scheduler.step)
        totals.add(len(batch), job.token_count, len(job.cut_places))
        yield batch, job


def _batches(items: Iterable[Item]) -> Iterator[list[Item]]:
    batch, characters = list[Item](), 0
    for item in items:
        batch.append(item)
        characters += len(item.text) + len(str(item.carried))
        if len(batch) == BATCH_TEXTS or characters >= BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _binary(name: str | None) -> Any:
    if name is not None:
        try:
            return expand(folder(name)).open("rb")
        except OSError as error:
            raise PromptError(f"Cannot read {name}: {error.strerror}.") from error
    if sys.stdin is None:
        raise PromptError("Standard input is closed. Pipe the texts in, or give them with --text or --file.")
    if sys.stdin.isatty():
        print("Type one text to a line, and then Ctrl-D on a line of its own.", file=sys.stderr)
    return sys.stdin.buffer


def _lines(stream: TextIO, origin: str, warns_of_blank: bool) -> Iterator[Item]:
    place = 0
    try:
        while line := stream.readline(MAX_LINE_CHARACTERS + 1):
            name, text = f"Line {place + 1} of {origin}", line.removesuffix("\n")
            if len(text) > MAX_LINE_CHARACTERS:
                raise PromptError(f"{name} has over {MAX_LINE_CHARACTERS} characters, the limit. Split it.")
            if "\0" in text or text.encode(errors="ignore").decode() != text:
                raise PromptError(f"{name} is not UTF-8 text, or has a null character. Save it as UTF-8.")
            if warns_of_blank and not text.strip():
                warns_of_blank = False
                log.warning(
                    "%s is blank. Each blank line gets a result too, so that rows and lines stay aligned.", name
                )
            yield Item(place, text, name, {})
            place += 1
    except OSError as error:
        raise PromptError(f"Cannot read {origin}: {error.strerror}.") from error


def _at_least_one(items: Iterator[Item], origin: str) -> Iterator[Item]:
    if (first := next(items, None)) is None:
        raise PromptError(f"There is no text in {origin}. Give one to a line, or use --text.")
    yield first
    yield from items


def _from_json(lines: Iterable[Item]) -> Iterator[Item]:
    """Empty lines hold no value, and get no result."""
    values = ((line, parse_json(line.text, line.name)) for line in lines if line.text.strip())
    for place, (line, value) in enumerate(values):
        fields = value if isinstance(value, dict) else {"text": value}
        if not isinstance(text := fields.get("text"), str):
            raise PromptError(f'{line.name} must be a string, or an object whose "text" is one.')
        yield Item(place, text, line.name, {"id": fields["id"]} if "id" in fields else {})
