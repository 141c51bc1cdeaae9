"""`colibri plan`: how a model would be placed, from its headers alone."""

import argparse
import json

import jax

from colibri_jax.cli.flags import add_model_flags, given
from colibri_jax.plan import make_plan
from colibri_jax.plan.machine import probe_machine
from colibri_jax.settings import Settings
from colibri_jax.store.locate import locate


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    add_model_flags(parser)


def main(arguments: argparse.Namespace) -> None:
    settings = Settings.parse(given(arguments, Settings))
    outline = locate(arguments.model, settings.cold_dir, settings.quantize).outline
    jax.devices("cpu")
    plan = make_plan(outline, probe_machine(), settings)
    print(json.dumps(plan.to_json()) if arguments.json else plan)
