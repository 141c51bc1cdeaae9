"""What tracing costs, and how long a million lines take to analyse.

python -m experiments.tracing granite.gguf

A machine's pace drifts by more than the cost, so one loaded model decodes with and without its tracer, token by token
in turn.
"""

import argparse
import tempfile
import time
from itertools import count, islice
from pathlib import Path

import numpy as np

import colibri_jax
from colibri_jax.api.model import runtime_of
from colibri_jax.cli.process import prepare_process
from colibri_jax.notation.sizes import MIB
from experiments import harness
from experiments.rows import PROSE

LINES = 1_000_000


def cost(model: Path, trace: Path, tokens: int, **settings: object) -> tuple[float, float]:
    """The median time of a token, and what tracing adds to it as a share."""
    with colibri_jax.load(model, trace=trace, context=tokens + 64, speculation=False, **settings) as loaded:
        tiers, times = runtime_of(loaded).scheduler.engine.tiers, []
        tracer, pieces = tiers.tracer, loaded.stream(PROSE, raw=True, max_tokens=tokens, ignore_eos=True)._pieces
        for token in range(tokens):
            tiers.tracer, started = (tracer, None)[token % 2], time.perf_counter()
            next(pieces)
            times.append(time.perf_counter() - started)
    traced, plain = np.array(times[4::2]), np.array(times[3::2])
    return float(np.median(plain)), float(np.median(traced / ((plain[:-1] + plain[1:]) / 2)) - 1)


def analysis(trace: Path, long: Path) -> tuple[float, int]:
    """The time and the peak RSS of `colibri trace` on this trace, repeated as further requests."""
    start, *lines = trace.read_text().splitlines(keepends=True)
    with long.open("w") as file:
        file.write(start)
        file.writelines(islice((line.replace('"q-1"', f'"q-{n}"') for n in count() for line in lines), LINES))
    return harness.time_and_peak("trace", long)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    model = parser.parse_args().model
    prepare_process(quiet=True)
    with tempfile.TemporaryDirectory() as folder:
        for name, tokens, limit in ("resident", 600, None), ("half in memory", 300, "50%"):
            seconds, share = cost(model, trace := Path(folder, name), tokens, hot_layer_limit=limit, heat_profile=False)
            print(f"{name}: {1000 * seconds:.1f} ms a token, and tracing adds {share:.1%}", flush=True)
        seconds, peak = analysis(trace, Path(folder, "long"))
    print(f"a million lines: {seconds:.1f} s, {peak // MIB} MiB")


if __name__ == "__main__":
    main()
