"""Pick the subcommand, and turn a user's mistake into one message."""

import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from absl.flags import argparse_flags

from colibri_jax._version import VERSION
from colibri_jax.errors import ColibriError, MachineError
from colibri_jax.machine.address_space import is_refused_mapping, out_of_memory, require_room_to_start

COMMANDS = {
    "run": "Answer one prompt.",
    "chat": "Talk with a model.",
    "serve": "Serve OpenAI's, Anthropic's and Ollama's APIs, and a page. `colibri --config FILE` does the same.",
    "decide": "Give the probability of each of some answers to a prompt, or answer typed questions about it.",
    "embed": "Turn texts into vectors.",
    "rerank": "Order texts by how well they answer a query.",
    "convert": "Import a model into a store ahead of its first use.",
    "plan": "Predict a model's memory and speed, from its headers alone.",
    "doctor": "Check the install, the back end, a model's store and the machine.",
    "bench": "Measure a model's speed and memory on this machine.",
    "trace": "Tell from a trace whether tiering pays, or replay it through other cache policies.",
    "ablate": "Vary settings, and measure each variant in fresh processes.",
    "report": "Show an ablation's results, and write them as CSV and as a page.",
    "models": "List the stores and the short names, rank those by what suits a machine, or remove a store.",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    gc.disable()  # Until the imports are done. They make little garbage, and much to walk.
    _escape_what_cannot_be_encoded()
    try:
        return _dispatch(argv) or 0
    except ColibriError as error:
        print(f"colibri: {error}", file=sys.stderr)
        return 1
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not is_refused_mapping(error):
            raise
        print(f"colibri: {out_of_memory()}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:  # The reader has left, as `head` does. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    finally:
        gc.enable()


def _escape_what_cannot_be_encoded() -> None:
    """A model may answer in any script, whatever the locale. Input that does not decode is refused as a prompt."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # UTF-8 lacks no character, and a path that is printed must keep its bytes.
        sys.stdout.reconfigure(errors="surrogateescape" if sys.stdout.encoding == "utf-8" else "backslashreplace")


def _dispatch(argv: Sequence[str]) -> int | None:
    if argv and argv[0].startswith("-") and any(word.partition("=")[0] == "--config" for word in argv):
        argv = ["serve", *argv]
    parser = argparse_flags.ArgumentParser(
        prog="colibri", description="Run language models far larger than memory.", inherited_absl_flags=None
    )
    parser.add_argument("--version", action="store_true", help="Show the versions of colibri, JAX and the compiler.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, about in COMMANDS.items():
        command = commands.add_parser(
            name, help=about, description=about, inherited_absl_flags=None, allow_abbrev=False
        )
        if argv and argv[0] == name:  # Only the chosen command is imported.
            require_room_to_start()
            module = importlib.import_module(f"colibri_jax.cli.{name}")
            module.add_flags(command)
    arguments = parser.parse_args(argv)
    if arguments.version:
        print(_versions())
        return None
    if not arguments.command:
        parser.print_help(sys.stderr)
        return 2
    from colibri_jax.cli.process import prepare_process

    prepare_process(quiet=arguments.quiet)
    return module.main(arguments)


def _versions() -> str:
    import jax

    from colibri_jax.kernels.cpu import library

    try:
        kernels = f"kernels built with {library.compiler()}, using {library.instruction_sets()[-1]}"
    except MachineError:
        kernels = "no C++ kernels"
    return f"colibri {VERSION} (JAX {jax.__version__}, {kernels})"
