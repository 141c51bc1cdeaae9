"""`colibri ablate`: vary settings, and measure each variant in fresh processes."""

import argparse
import logging

from colibri_jax.cli.progress import ProgressDisplay
from colibri_jax.cli.report import SAVED, add_output_flags, show
from colibri_jax.lab.ablations.ablation import ablate

log = logging.getLogger(__name__)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("spec", metavar="SPEC", help="A YAML spec; or a run folder, to resume it or run it again.")
    parser.add_argument("--out", metavar="FOLDER", help="The run folder. Default: one under runs/.")
    parser.add_argument("--model", help="Run this model in place of the spec's.")
    add_output_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    with ProgressDisplay() as progress:
        report = ablate(arguments.spec, arguments.out, model=arguments.model, progress=progress)
    status = show(report, arguments)
    log.info(SAVED, report.path)
    return status
