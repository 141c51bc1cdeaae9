"""Replay a model's real routing through each cache policy, and through Belady's optimum.

python -m experiments.routing granite.gguf
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import colibri_jax

PROMPTS = (
    "Write a story about a lighthouse keeper who finds a map.",
    "Write a Python class for a priority queue, with comments.",
    "请介绍一下中国古代的四大发明。",
    "Solve step by step: a train goes 240 km at 80 km/h and returns at 60 km/h. What is its mean speed?",
)


def record(model: Path, prompts: Sequence[str], tokens: int) -> colibri_jax.Trace:
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.jsonl")
        with colibri_jax.load(model, context=1024, speculation=False, prefix_reuse=False, trace=trace) as loaded:
            for prompt in prompts:
                loaded.generate(prompt, max_tokens=tokens, ignore_eos=True)
        return colibri_jax.read_trace(trace)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=96, help="To decode for each prompt.")
    arguments = parser.parse_args()
    print(record(arguments.model, PROMPTS, arguments.tokens).replay())


if __name__ == "__main__":
    main()
