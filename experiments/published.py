"""Plan each published checkpoint from the list of its tensors, as an import does before it reads a weight.

    python -m experiments.published [--only TEXT ...]

The time is the CPU's, to match every tensor, cut the blocks and plan; the lists are in memory, so it leaves out
parsing them. The least memory is to run, with the default settings and no tokenizer. It fails if one takes over 5 s.
"""

import argparse
import gc
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from colibri_jax.notation.sizes import format_size
from colibri_jax.plan.planner import plan_for
from colibri_jax.settings.schema import Settings
from colibri_jax.store.importing.conversion import plan_conversion
from experiments.harness import print_table
from tests import specimens
from tests.models import published
from tests.plan.outlines import MACHINE

TARGET_S = 5.0


def measure(model: published.Published) -> tuple[float, Sequence[object]]:
    """Gives the seconds, and the model's row of the table."""
    with tempfile.TemporaryDirectory() as name:
        headers = model.headers(folder := Path(name))
        started = time.process_time()
        outline = plan_conversion(model.source(folder, headers), None).outline
        plan = plan_for(outline, MACHINE, Settings())
        seconds = time.process_time() - started
    sizes = map(format_size, (outline.stored_bytes + outline.trunk_bytes, plan.least_budget_bytes))
    return seconds, (model.name, f"{len(headers):,}", f"{seconds:.2f}", *sizes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", metavar="TEXT", default=[""], help="Those with one of these in the name.")
    texts = parser.parse_args().only
    models = [each for each in (*published.MODELS, *specimens.published()) if any(text in each.name for text in texts)]
    if not models:
        parser.error(f"no published model has {' or '.join(texts)} in its name")
    gc.freeze()  # As the command line does after its imports.
    slow = []

    def rows() -> Iterator[Sequence[object]]:
        for model in models:
            seconds, row = measure(model)
            if seconds > TARGET_S:
                slow.append(model.name)
            yield row

    print_table(("model", "tensors", "seconds", "store", "least memory"), rows())
    if slow:
        sys.exit(f"Over {TARGET_S:g} s: {', '.join(slow)}.")


if __name__ == "__main__":
    main()
