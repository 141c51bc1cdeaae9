"""What grows with the number of blocks: `python -m experiments.scale`.

The model is a random granitemoe whose layers are as small as they can be, so nearly all of the time is bookkeeping.
Only the number of experts varies. A token uses 8 in each layer, and the cache holds a quarter of them.
Times are processor time of the calling thread, without that of the threads that read and write.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import gguf
import jax
import numpy as np

import colibri_jax
from colibri_jax.notation.sizes import format_size
from colibri_jax.plan import make_plan
from colibri_jax.store.locate import locate
from colibri_jax.store.manifest import MANIFEST
from colibri_jax.store.outline import Outline
from colibri_jax.store.store import Store
from colibri_jax.tiers.ledger import Ledger
from colibri_jax.tiers.policies import Frequency
from colibri_jax.tiers.pool import Pool
from colibri_jax.tiers.slab import Slab
from experiments.harness import print_table

T = TypeVar("T")

WIDTH, HIDDEN_WIDTH, VOCABULARY, TOP_K = 64, 32, 256, 8
PROMPT_TOKENS, ANSWER_TOKENS = 64, 24
HEADER = [
    *("blocks", "manifest", "import, s", "open, ms", "plan, s", "load, s"),
    *("decoding, ms a token", "cache decisions, ms a token", "replay, ms a token"),
]


def write_model(path: Path, layers: int, experts: int) -> Path:
    """Every other layer has larger experts, as in most GGUF mixes."""
    writer, random = gguf.GGUFWriter(path, "granitemoe"), np.random.default_rng(0)
    writer.add_block_count(layers)
    writer.add_context_length(256)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN_WIDTH)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_expert_count(experts)
    writer.add_expert_used_count(TOP_K)
    for add in (writer.add_attention_scale, writer.add_embedding_scale, writer.add_logit_scale):
        add(1.0)
    writer.add_residual_scale(0.1)

    def matrix(name: str, *shape: int, encoding: str = "Q8_0") -> None:
        kind, values = gguf.GGMLQuantizationType[encoding], random.standard_normal(shape, np.float32) / shape[-1] ** 0.5
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, kind), raw_dtype=kind)

    matrix("token_embd", VOCABULARY, WIDTH)
    writer.add_tensor("output_norm.weight", np.ones(WIDTH, np.float32))
    for layer in range(layers):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(WIDTH, np.float32))
        for name in ("attn_q", "attn_k", "attn_v", "attn_output"):
            matrix(f"blk.{layer}.{name}", WIDTH, WIDTH)
        matrix(f"blk.{layer}.ffn_gate_inp", experts, WIDTH, encoding="F32")
        for name in ("gate", "up"):
            matrix(f"blk.{layer}.ffn_{name}_exps", experts, HIDDEN_WIDTH, WIDTH)
        matrix(f"blk.{layer}.ffn_down_exps", experts, WIDTH, HIDDEN_WIDTH, encoding=("Q8_0", "F16")[layer % 2])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def timed(action: Callable[[], T]) -> tuple[T, float]:
    started = time.thread_time()
    return action(), time.thread_time() - started


def decider(outline: Outline) -> Callable[[], None]:
    """An answer's worth of the policy and the pool alone, with a full cache and experts chosen at random."""
    sizes, limit, random = outline.sizes.tolist(), outline.block_bytes // 4, np.random.default_rng(0)
    policy = Frequency(len(sizes))
    pool = Pool(
        partial(Slab, cpu=jax.devices("cpu")[0]), sizes, Ledger(limit), limit, lambda: policy.worth, lambda block: None
    )

    def visit(stage: range, now: float, count: int) -> None:
        chosen, shares = random.permutation(len(stage))[:count], np.zeros(len(stage))
        shares[chosen] = 1
        policy.record(slice(stage.start, stage.stop), shares, 1, now)
        pool.rerank()
        for block in (blocks := (stage.start + chosen).tolist()):
            pool.pin(block) if block in pool.slots else pool.claim(block)
        for block in blocks:
            pool.unpin(block)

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
