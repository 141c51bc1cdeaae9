"""`colibri convert`: import a model now, and print where its store is."""

import argparse

from colibri_jax.cli.flags import add_model_flags, given
from colibri_jax.cli.progress import ProgressDisplay
from colibri_jax.engine.loading import require_budget
from colibri_jax.plan import make_plan
from colibri_jax.plan.machine import probe_machine
from colibri_jax.settings import Settings
from colibri_jax.store.locate import locate


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser, only=("cold_dir", "quantize", "memory", "reserve"))


def main(arguments: argparse.Namespace) -> None:
    settings = Settings.parse(given(arguments, Settings))
    located = locate(arguments.model, settings.cold_dir, settings.quantize)
    if located.import_bytes:
        machine = probe_machine()
        require_budget(
            make_plan(located.outline, machine, settings), machine.process_bytes + located.import_bytes, "import"
        )
    with ProgressDisplay() as progress:
        print(located.open(progress).path)
