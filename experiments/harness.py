"""Run a command in a fresh process, with a cold page cache and a limit on its memory."""

import contextlib
import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from colibri_jax.lab.prose import prose
from colibri_jax.machine.confine import confined
from colibri_jax.store.files import forget, forget_tree
from colibri_jax.store.locate import locate
from colibri_jax.store.routing import routing_path

COLIBRI = [sys.executable, "-m", "colibri_jax"]


def evict(model: Path) -> None:
    """Drop a GGUF and its store from the page cache, and its heat profile. It is imported first if need be."""
    forget_tree(store := locate(model).open().path)
    routing_path(store).unlink(missing_ok=True)
    forget(model)


def run(command: Sequence[object], limit_bytes: int | None = None) -> subprocess.CompletedProcess[str]:
    with confined(limit_bytes) if limit_bytes else contextlib.nullcontext([]) as prefix:
        words = [*prefix, *map(str, command)]
        return subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")


def colibri(*arguments: object, limit_bytes: int | None = None) -> dict[str, Any]:
    """The JSON that a colibri command prints."""
    done = run([*COLIBRI, *arguments, "--json"], limit_bytes)
    if done.returncode:
        sys.exit(f"colibri ended with status {done.returncode}:\n{done.stderr}")
    return json.loads(done.stdout)


def text_of(model: object, tokens: int) -> str:
    """English prose of this many of the model's tokens."""
    tokenizer = Tokenizer.from_str(locate(model).open().text().tokenizer_json)
    return tokenizer.decode(tokenizer.encode(prose(tokens)).ids[:tokens]).strip()


def print_table(header: Sequence[str], rows: Iterator[Sequence[object]]) -> None:
    """Markdown, a row at a time as each is measured."""
    print("|", " | ".join(header), "|\n|" + " --- |" * len(header), flush=True)
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)
