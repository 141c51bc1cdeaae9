"""`colibri decide`: the probability of each of some answers."""

import argparse
import json

from colibri_jax.api.loading import open_model
from colibri_jax.cli.flags import add_model_flags, configuration_of
from colibri_jax.cli.progress import ProgressDisplay
from colibri_jax.cli.prompt_flags import add_prompt_flags, prompt_of, reads_input
from colibri_jax.cli.standard_input import IgnoredInput
from colibri_jax.generation.decision import check_choices


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_prompt_flags(parser)
    parser.add_argument("--choice", required=True, action="append", metavar="TEXT", help="An answer. Give two or more.")
    add_model_flags(parser)
    parser.set_defaults(usage_error=parser.error)  # argparse has no group for "one or both of these flags".


def main(arguments: argparse.Namespace) -> None:
    if arguments.prompt is None and not arguments.stdin:
        arguments.usage_error("--prompt or --stdin is required")
    configuration, prompt = configuration_of(arguments), prompt_of(arguments)
    check_choices(arguments.choice)
    ignored_input = IgnoredInput(reads_input(arguments))
    ignored_input.check()
    with ProgressDisplay() as progress, open_model(configuration, progress, whole_process=True) as model:
        decision = model.decide(prompt, arguments.choice, raw=arguments.raw)
    ignored_input.check()
    if arguments.json:
        print(json.dumps(decision.to_json()))
        return
    for choice, probability in sorted(decision.probabilities.items(), key=lambda item: -item[1]):
        print(f"{probability:.4f}  {choice}")
