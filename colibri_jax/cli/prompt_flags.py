"""The prompt of `run` and `decide`, from their flags and standard input."""

import argparse

from colibri_jax.cli.standard_input import MAX_INPUT_BYTES, read_input
from colibri_jax.errors import PromptError, SettingsError
from colibri_jax.generation.prompts import Prompt
from colibri_jax.notation.sizes import format_size


def add_prompt_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt", metavar="TEXT", help="The text to answer; - reads standard input.")
    parser.add_argument(
        "--stdin",
        action="store_true",
        help=f"Append standard input to the prompt, after a blank line. UTF-8, up to {format_size(MAX_INPUT_BYTES)}.",
    )
    parser.add_argument("--system", metavar="TEXT", help="A system prompt.")
    parser.add_argument("--raw", action="store_true", help="Continue the text as it is, without the chat template.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object with the answer and its figures.")


def add_image_flag(parser: argparse.ArgumentParser, about: str) -> None:
    parser.add_argument("--image", metavar="FILE", action="append", default=[], help=f"{about} Repeat it for several.")


def reads_input(arguments: argparse.Namespace) -> bool:
    return arguments.stdin or arguments.prompt == "-"


def prompt_of(arguments: argparse.Namespace) -> Prompt:
    if arguments.system and arguments.raw:
        raise SettingsError(
            "--system needs the chat template, which --raw leaves out. Drop --raw, or start the prompt with that text."
        )
    text = _text_of(arguments)
    if not text or (arguments.system and text.isspace()):
        raise PromptError(
            f"The prompt is {'missing' if text is None else 'empty'}. Give --prompt some text, or pipe it to --stdin."
        )
    if not arguments.system:
        return text
    return [{"role": "system", "content": arguments.system}, {"role": "user", "content": text}]


def _text_of(arguments: argparse.Namespace) -> str | None:
    if not reads_input(arguments):
        return arguments.prompt
    piped = read_input()
    if arguments.prompt in (None, "", "-"):
        return piped
    if not piped.strip():
        raise PromptError("Standard input is empty, so --stdin has nothing to append. Check the command that feeds it.")
    return f"{arguments.prompt}\n\n{piped}"
