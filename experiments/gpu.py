"""Check a GPU against the CPU, and time it with its weights in each tier, beside transformers with accelerate.

python -m experiments.gpu ibm-granite/granite-3.1-1b-a400m-instruct

The model is a Hugging Face name or a folder, which both engines read in its own precision. Each figure comes from a
fresh process. The peer needs `pip install accelerate`, and a torch that sees the GPU. `--rehearse` puts a CPU device
in the GPU's place, which tests this script and measures nothing of use.
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from numpy.typing import NDArray

import colibri_jax
from colibri_jax.lab.prose import prose
from colibri_jax.notation.sizes import GIB, MIB
from colibri_jax.plan.measure.probes import median_s
from experiments import harness

T = TypeVar("T")

HEADER = "weights", "same top token", "mean KL", "same bits", "tok/s", "of memory's rate", "accelerate", "ratio"
SHARES = {"all on the device": (1, 0), "half in pinned memory": (1 / 2, 1 / 2), "a third on disk": (1 / 3, 1 / 3)}
SCORED_TOKENS, PROMPT_TOKENS, CONTEXT = 256, 16, 512


class Run(NamedTuple):
    tokens: list[int]
    logits: NDArray[np.float32]
    tok_s: float
    used_bytes: float  # For each token.


def fresh(function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def own_run(name: str, count: int, settings: dict[str, Any]) -> Run:
    with colibri_jax.load(name, context=CONTEXT, speculation=False, heat_profile=False, **settings) as model:
        tokens = model.tokenize(prose(SCORED_TOKENS), raw=True)[:SCORED_TOKENS]
        logits = np.asarray(model.logits(tokens))
        for prompt in tokens[-PROMPT_TOKENS:], tokens[:PROMPT_TOKENS]:  # The first compiles.
            answer = model.generate(prompt, max_tokens=count, ignore_eos=True)
    return Run(tokens, logits, answer.decode_tok_s, answer.decode_used_bytes / (count - 1))


def memory_bytes_s(platform: str) -> float:
    words, total = jax.numpy.ones(GIB // 4, np.float32, device=jax.devices(platform)[0]), jax.jit(jax.numpy.sum)
    total(words).block_until_ready()
    return GIB / median_s(lambda _: total(words).block_until_ready(), 1, 0.5)


def peer_tok_s(name: str, tokens: list[int], count: int, memory: dict[Any, int]) -> float:
    import torch
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        options = {"dtype": "auto", "device_map": "auto", "max_memory": memory, "offload_folder": folder}
        model, times = transformers.AutoModelForCausalLM.from_pretrained(name, **options), []
        for length in 2, 1, count:  # The first warms it up, and the second times the prompt.
            started, prompt = time.perf_counter(), torch.tensor([tokens[:PROMPT_TOKENS]], device=next(iter(memory)))
            model.generate(prompt, min_new_tokens=length, max_new_tokens=length, do_sample=False).tolist()
            times.append(time.perf_counter() - started)
    return (count - 1) / (times[2] - times[1])


def divergence(reference: NDArray[np.float32], logits: NDArray[np.float32]) -> float:
    ours, theirs = (each - np.logaddexp.reduce(each, 1, float, keepdims=True) for each in (reference, logits))
    return float((np.exp(ours) * (ours - theirs)).sum(axis=1).mean())


def rows(name: str, count: int, rehearses: bool, has_peer: bool) -> Iterator[Sequence[object]]:
    cpu, first = fresh(own_run, name, count, {"device": "cpu"}), None
    plan = harness.colibri("plan", name, "--context", CONTEXT, "--device", "cpu" if rehearses else "gpu")
    weights, bandwidth = plan["weights_bytes"], fresh(memory_bytes_s, "cpu" if rehearses else "gpu")
    if not rehearses and plan["device_bytes"] + plan["trunk_bytes"] < weights:
        sys.exit(f"{name} does not fit this GPU whole. Choose a smaller model.")
    for title, (on_device, on_host) in SHARES.items():
        room = int(on_device * weights) + MIB
        settings: dict[str, Any] = {"hot_layer_limit": int(on_host * weights)} if on_device + on_host < 1 else {}
        if rehearses:
            settings |= {"device_memory": room, "kernels": "jax"}
        else:
            settings |= {"gpu_memory": plan["gpu_bytes"] - plan["device_bytes"] + room}
        run = fresh(own_run, name, count, settings)
        first = first or run
        cells = [title, f"{(run.logits.argmax(1) == cpu.logits.argmax(1)).mean():.1%}"]
        cells += [f"{divergence(cpu.logits, run.logits):.1e}", "yes" if (run.logits == first.logits).all() else "NO"]
        cells += [f"{run.tok_s:.3g}", f"{run.tok_s * run.used_bytes / bandwidth:.0%}"]
        limits = [room, int(on_host * weights)] if on_device + on_host < 1 else [room, 2 * weights]
        memory = {0: limits[0], "cpu": limits[1]} if on_host else {0: 2 * weights}
        memory = {"cpu": sum(memory.values())} if rehearses else memory
        theirs = fresh(peer_tok_s, name, run.tokens, count, memory) if has_peer else None
        yield [*cells, *((f"{theirs:.3g}", f"{run.tok_s / theirs:.2f}x") if theirs else ("", ""))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--no-peer", action="store_true", help="Leave transformers out, as for a GGUF.")
    parser.add_argument("--rehearse", action="store_true")
    given = parser.parse_args()
    harness.print_table(HEADER, rows(given.model, given.tokens, given.rehearse, not given.no_peer))


if __name__ == "__main__":
    main()
