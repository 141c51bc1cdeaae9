"""What verifying each read costs a token.

python -m experiments.verifying granite-x8.gguf --memory 2750M

A machine's pace drifts by more than the cost, so one loaded model decodes with and without checksums, token by token in
turn. It answers twice, so that each token is timed both ways.
"""

import argparse
import time
from pathlib import Path

import numpy as np

import colibri_jax
from colibri_jax.api.model import runtime_of
from colibri_jax.cli.process import prepare_process
from experiments.rows import PROSE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--memory", required=True, help="What the model may add to the process.")
    parser.add_argument("--tokens", type=int, default=48)
    given = parser.parse_args()
    prepare_process(quiet=True)
    settings = {"context": 512, "speculation": False, "heat_profile": False, "prefix_reuse": False}
    times_s: dict[bool, list[float]] = {True: [], False: []}
    with colibri_jax.load(given.model, memory=given.memory, **settings) as model:
        store = runtime_of(model).store
        verify = store.verify
        for turn in range(2):
            started = None
            for number, _ in enumerate(model.stream(PROSE, raw=True, max_tokens=given.tokens, ignore_eos=True)):
                if started:
                    times_s[store.verify == verify].append(time.perf_counter() - started)
                store.verify = verify if (number + turn) % 2 else lambda index, data: None
                started = time.perf_counter()
    with_s, without_s = np.mean(times_s[True]), np.mean(times_s[False])
    print(f"{1000 * without_s:.1f} ms a token, and verifying adds {with_s / without_s - 1:.1%}")


if __name__ == "__main__":
    main()
