"""What grows with the number of blocks: `python -m experiments.scale`.

The model is a random granitemoe whose layers are as small as they can be, so nearly all of the time is bookkeeping.
Only the number of experts varies. A token uses 8 in each layer, and the cache holds a quarter of them.
Times are processor time of the calling thread, without that of the threads that read and write.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import jax
import numpy as np

import colibri_jax
from colibri_jax.notation.sizes import format_size
from colibri_jax.plan import make_plan
from colibri_jax.store.locate import locate
from colibri_jax.store.manifest import MANIFEST
from colibri_jax.store.outline import Outline
from colibri_jax.store.store import Store
from colibri_jax.tiers.policies import Frequency
from colibri_jax.tiers.pool import Pool
from experiments.harness import print_table
from experiments.random_moe import TOP_K, VOCABULARY, write_model

T = TypeVar("T")

PROMPT_TOKENS, ANSWER_TOKENS = 64, 24
HEADER = [
    *("blocks", "manifest", "import, s", "open, ms", "plan, s", "load, s"),
    *("decoding, ms a token", "cache decisions, ms a token", "replay, ms a token"),
]


def timed(action: Callable[[], T]) -> tuple[T, float]:
    started = time.thread_time()
    return action(), time.thread_time() - started


def decider(outline: Outline) -> Callable[[], None]:
    """An answer's worth of the policy and the pool alone, with a full cache and experts chosen at random."""
    sizes, limit, random = outline.sizes.tolist(), outline.block_bytes // 4, np.random.default_rng(0)
    policy = Frequency(len(sizes))
    pool = Pool(sizes, jax.devices("cpu")[0])
    pool.set_limit(limit)

    def visit(stage: range, now: float, count: int) -> None:
        chosen, shares = random.permutation(len(stage))[:count], np.zeros(len(stage))
        shares[chosen] = 1
        policy.record(span := slice(stage.start, stage.stop), shares, 1, now)
        pool.set_worth(stage.start, policy.worth[span])
        pool.unpin(
            [block for block in (stage.start + chosen).tolist() if pool.pin_if_whole(block) or pool.claim(block)]
        )

    def run(tokens: range, count: int) -> None:
        for token in tokens:
            for layer, stage in enumerate(outline.stages.experts):
                visit(stage, token + layer / outline.config.layers, count)

    run(range(1), outline.config.experts // 3)
    return lambda: run(range(1, 1 + ANSWER_TOKENS), TOP_K)


def measure(folder: Path, layers: int, experts: int) -> list[object]:
    source, trace = write_model(folder / f"{experts}.gguf", layers, experts), folder / f"{experts}.jsonl"
    store, import_s = timed(lambda: locate(source, folder).open())
    open_s = min(timed(lambda: Store(store.path))[1] for _ in range(3))
    settings = {"hot_layer_limit": "25%", "threads": 1, "speculation": False, "heat_profile": False}
    prompt = np.random.default_rng(0).integers(0, VOCABULARY, PROMPT_TOKENS).tolist()
    options = {"max_tokens": ANSWER_TOKENS, "ignore_eos": True, "temperature": 100, "seed": 0}
    # This run records the trace, and leaves the machine's rates and the compiled functions for those that are timed.
    make_plan(store.path, **settings)
    with colibri_jax.load(store.path, trace=trace, **settings) as model:
        model.generate(prompt, **options)
    _, plan_s = timed(lambda: make_plan(store.path, **settings))
    model, load_s = timed(lambda: colibri_jax.load(store.path, **settings))
    with model:
        model.generate(prompt, **options | {"max_tokens": 2})
        _, decode_s = timed(lambda: model.generate(prompt[:1], **options))
    _, replay_s = timed(colibri_jax.read_trace(trace).replay)
    _, deciding_s = timed(decider(store.outline))
    return [
        *(f"{len(store.outline.blocks):,}", format_size((store.path / MANIFEST).stat().st_size)),
        *(f"{import_s:.1f}", f"{1000 * open_s:.0f}", f"{plan_s:.2f}", f"{load_s:.2f}"),
        *(f"{1000 * seconds / ANSWER_TOKENS:.0f}" for seconds in (decode_s, deciding_s, replay_s)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=80)
    parser.add_argument("--experts", type=int, nargs="+", default=[64, 256, 512])
    parser.add_argument("--folder", type=Path, help="Where the models go while it runs. Default: a temporary folder.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        print_table(HEADER, (measure(Path(folder), arguments.layers, experts) for experts in arguments.experts))


if __name__ == "__main__":
    main()
