"""`colibri chat`: a conversation in the terminal."""

import argparse
import contextlib
import importlib
import signal
import sys
from collections.abc import Iterator

from colibri_jax.cli.flags import add_fields, add_model_flags, configuration_of, given
from colibri_jax.cli.progress import ProgressDisplay
from colibri_jax.cli.run import report
from colibri_jax.engine.generation import Completion
from colibri_jax.engine.loading import open_model
from colibri_jax.engine.sampling import Sampling
from colibri_jax.engine.stream import Stream
from colibri_jax.errors import PromptError, StoreError

HELP = "Ctrl-C stops an answer. /clear forgets the conversation. /exit or Ctrl-D leaves."


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="A system prompt.")
    add_fields(parser, Sampling, "sampling")
    add_model_flags(parser)


def main(arguments: argparse.Namespace) -> None:
    configuration, options = configuration_of(arguments), given(arguments, Sampling)
    sampling = Sampling.parse(options)
    opening = [{"role": "system", "content": arguments.system}] if arguments.system else []
    with ProgressDisplay() as progress, open_model(configuration, progress, whole_process=True) as model:
        model._engine.fill_cache()
        print(HELP, file=sys.stderr)
        history = opening
        for line in _lines():
            if line in ("/exit", "/quit"):
                break
            if line == "/clear":
                history = opening
            elif line.startswith("/") and line[1:].isalpha():
                print(HELP, file=sys.stderr)
            else:
                asked = [*history, {"role": "user", "content": line}]
                try:
                    completion = _show(model.stream(asked, **options))
                except (PromptError, StoreError) as error:  # That ends this answer, and not the conversation.
                    progress.clear()
                    print(f"colibri: {error}", file=sys.stderr)
                    continue
                progress.clear()
                report(completion, sampling)
                if completion.token_ids:
                    history = [*asked, {"role": "assistant", "content": completion.text}]


def _lines() -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # Gives `input` line editing and the arrow keys' history.
    while True:
        try:
            if line := input("> " if interactive else "").strip():
                yield line
        except EOFError:
            return
        except KeyboardInterrupt:
            if not interactive:
                raise
            print()


def _show(stream: Stream) -> Completion:
    previous = signal.signal(signal.SIGINT, lambda *_: stream.cancel())
    try:
        for piece in stream:
            print(piece, end="", flush=True)
    finally:
        signal.signal(signal.SIGINT, previous)
        print(flush=True)
    assert stream.completion
    return stream.completion
