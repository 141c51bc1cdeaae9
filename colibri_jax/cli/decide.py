"""`colibri decide`: the probability of each of some answers, or the answers to typed questions."""

import argparse
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from colibri_jax.api.loading import open_model
from colibri_jax.cli.flags import add_model_flags, configuration_of
from colibri_jax.cli.progress import ProgressDisplay
from colibri_jax.cli.prompt_flags import add_prompt_flags, prompt_of, reads_input
from colibri_jax.cli.questions_file import read_questions
from colibri_jax.cli.standard_input import IgnoredInput
from colibri_jax.generation.decision import Decision, check_choices
from colibri_jax.generation.questions.answers import Answers, probabilities_of
from colibri_jax.generation.questions.question import content_text
from colibri_jax.notation.tables import Section, as_text

log = logging.getLogger(__name__)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_prompt_flags(parser)
    asked = parser.add_mutually_exclusive_group(required=True)
    asked.add_argument("--choice", action="append", metavar="TEXT", help="An answer. Give two or more.")
    asked.add_argument(
        "--questions",
        type=Path,
        metavar="FILE",
        help="Typed questions about the prompt, in JSON or YAML; or a whole request, with its state.",
    )
    parser.add_argument("--truncate", action="store_true", help="Cut a state that is too long, and say so.")
    add_model_flags(parser)
    parser.set_defaults(usage_error=parser.error)  # argparse has no group for "one or both of these flags".


def main(arguments: argparse.Namespace) -> None:
    asked = _with_questions(arguments) if arguments.questions else _with_choices(arguments)
    configuration = configuration_of(arguments)
    ignored_input = IgnoredInput(reads_input(arguments))
    ignored_input.check()
    with (
        ProgressDisplay() as progress,
        open_model(configuration, progress, whole_process=True, needs="decide") as model,
    ):
        result: Decision | Answers = model.decide(**asked)
    ignored_input.check()
    if result.truncated:
        log.warning("The state or a question was too long for the model, and a part of it was left out.")
    if arguments.json:
        print(json.dumps(result.to_json()))
    elif isinstance(result, Answers):
        print(as_text("", _sections(result)).lstrip("\n"))
    else:
        for choice, probability in sorted(result.probabilities.items(), key=lambda item: -item[1]):
            print(f"{probability:.4f}  {choice}")


def _has_prompt(arguments: argparse.Namespace) -> bool:
    return arguments.prompt is not None or arguments.stdin


def _with_choices(arguments: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `Model.decide`, checked, as for the next."""
    if not _has_prompt(arguments):
        arguments.usage_error("--prompt or --stdin is required")
    prompt = prompt_of(arguments)
    check_choices(arguments.choice)
    return {"prompt": prompt, "choices": arguments.choice, "raw": arguments.raw, "truncate": arguments.truncate}


def _with_questions(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.raw or arguments.system:
        arguments.usage_error("--raw and --system do not go with --questions, which have a prompt of their own")
    file = read_questions(arguments.questions)
    if file.state is None and not _has_prompt(arguments):
        arguments.usage_error(f"--prompt or --stdin is required, since {arguments.questions} has no state")
    state = prompt_of(arguments) if _has_prompt(arguments) else file.state
    return {"state": state, "questions": file.questions, "truncate": arguments.truncate or file.truncate}


def _sections(result: Answers) -> Iterator[Section]:
    for name, answer in result.answers.items():
        shares = probabilities_of(answer)
        if answer["type"] == "noul":
            verdict = "yes" if answer["noul"] > 0.5 else "no"
            rows = [("yes", shares["true"]), ("no", shares["false"])]
        elif answer["type"] == "choice":
            verdict = f"{answer['choice']} (confidence {answer['confidence']:.2f})"
            rows = sorted(shares.items(), key=lambda item: -item[1])
        else:
            verdict = f"{answer['score']:.2f} from 0 to {len(shares) - 1} (confidence {answer['confidence']:.2f})"
            rows = [(f"{level}: {content_text(answer['legend'][level])}", share) for level, share in shares.items()]
        yield Section(f"{name}: {verdict}", "><", [[f"{share:.4f}", label] for label, share in rows])
