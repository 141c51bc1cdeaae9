"""`colibri plan`: a model's memory and speed on this machine, from its headers alone."""

import argparse
import gc
import importlib
import json
import logging
from dataclasses import replace
from pathlib import Path

import colibri_jax.cli.run  # noqa: F401 (The plan counts this process's size, which must be that of a run.)
from colibri_jax.cli.flags import add_fields, add_model_flags, configuration_of, given
from colibri_jax.errors import SettingsError
from colibri_jax.notation.sizes import MIB
from colibri_jax.plan.cautions import SUPPOSED_GPU
from colibri_jax.plan.survey import WhatIf, survey
from colibri_jax.settings.configuration import PLANNED_SERVING, write_config
from colibri_jax.settings.fields import expand, parse_fields
from colibri_jax.settings.schema import Serving

log = logging.getLogger(__name__)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    parser.add_argument(
        "--write-config", "--write_config", metavar="FILE", type=Path, help="Save this plan's settings for --config."
    )
    parser.add_argument("--serve", action="store_true", help="Plan for `colibri serve`, which needs more memory.")
    add_fields(parser, Serving, "server (each of these implies --serve)", PLANNED_SERVING)
    add_fields(parser, WhatIf, "what if")
    add_model_flags(parser)


def main(arguments: argparse.Namespace) -> None:
    gc.disable()  # A large model's outline is very many objects and no garbage, and this process ends soon.
    serves = arguments.serve or bool(given(arguments, Serving))
    configuration = configuration_of(arguments, serves)
    if serves:
        importlib.import_module("colibri_jax.cli.serve")  # For its size, too.
    what_if = WhatIf(**parse_fields(WhatIf, given(arguments, WhatIf)))
    plan = survey(configuration, what_if, whole_process=True, serves=serves)
    print(json.dumps(plan.to_json()) if arguments.json else plan)
    if arguments.write_config:
        if plan.verdict == "too-small" or SUPPOSED_GPU in plan.warnings:
            raise SettingsError(f"{arguments.write_config} was not written, because this plan does not run.")
        settings = replace(configuration.settings, context=plan.context)
        if settings.memory is None:  # What is free today may not be tomorrow, and the plan would change with it.
            settings = replace(settings, memory=plan.budget_bytes // MIB * MIB, reserve=None)
        write_config(
            expand(arguments.write_config), configuration.model, settings, configuration.serving if serves else None
        )
        log.info("Wrote %s.", arguments.write_config)
