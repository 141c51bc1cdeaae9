"""`colibri convert`: import a model now, and print where its store is."""

import argparse

from colibri_jax.cli.flags import add_model_flags, configuration_of
from colibri_jax.cli.progress import ProgressDisplay
from colibri_jax.plan.machine import probe_machine
from colibri_jax.plan.planner import plan_for
from colibri_jax.plan.refusals import require_budget
from colibri_jax.store.locate import locate_with


def add_flags(parser: argparse.ArgumentParser) -> None:
    storing = "cold_dir", "mirror", "quantize", "in_place", "as_language_model", "denoiser", "keep_download"
    add_model_flags(parser, only=(*storing, "memory", "reserve"))


def main(arguments: argparse.Namespace) -> None:
    configuration = configuration_of(arguments)
    settings = configuration.settings
    machine = probe_machine(whole_process=True)
    located = locate_with(configuration.model, settings, whole=True)
    if located.import_bytes:
        plan = plan_for(located.outline, machine, settings)
        require_budget(plan, machine.process_bytes + located.import_bytes, "import", machine.rounding_bytes)
    with ProgressDisplay() as progress:
        print(located.open(progress).path)
