"""One BERT layer's operations on the CPU, each beside torch's in float32.

python -m experiments.encoder_layer --width 384 --hidden 1536 --heads 12 --encoding f32

The weights are random. The best of many timings counts, and torch gets its texts with no padding. Each of our figures
includes a call from Python, which a model pays once for a whole layer.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gguf
import jax
import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from colibri_jax.formats.packing import Layout, Packing, to_panels
from colibri_jax.formats.registry import ENCODINGS
from colibri_jax.kernels import formulas
from colibri_jax.kernels.cpu.library import instruction_sets
from colibri_jax.kernels.cpu.ops import CpuOps
from colibri_jax.kernels.operands import Matrix, Rows
from colibri_jax.machine.cpu import thread_count

EPSILON = 1e-12


def best_s(function: Callable[[], Any], seconds: float) -> float:
    function()
    timings, deadline = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline:
        function()
        timings.append(time.perf_counter() - start)
    return min(timings)


def packed(weights: NDArray[np.float32], name: str, layout: Layout) -> Matrix:
    encoding = ENCODINGS[name]
    rows = gguf.quantize(weights, gguf.GGMLQuantizationType(encoding.ggml_type)).view(np.uint8)
    flat = to_panels(rows, encoding) if layout == "panels" else rows.reshape(-1)
    return (Rows(flat[None], np.zeros(2, np.int32), Packing(name, layout, *weights.shape)),)


class Ours:
    def __init__(self, ops: CpuOps, heads: int, length: int) -> None:
        self._ops, self._heads, self._length = ops, heads, length

    def linear(self, x: Any, *projections: Any) -> Any:
        matrices, biases = zip(*projections, strict=True)
        return self._ops.linear(x, matrices, np.int32(len(x)), biases=biases)

    def attend(self, queries: Any, keys: Any, values: Any) -> Any:
        firsts = np.arange(len(queries), dtype=np.int32) // self._length * self._length
        spans, width = np.stack([firsts, firsts + self._length], axis=1), queries.shape[1] // self._heads
        return self._ops.attend_within(queries, keys, values, spans, np.int32(len(queries)), width, width**-0.5)

    def norm(self, x: Any, residual: Any, vector: Any) -> Any:
        return self._ops.layer_norm(x, vector, vector, EPSILON, residual)

    def gelu(self, x: Any) -> Any:
        return self._ops.map(formulas.gelu, x)


class Torch:
    def __init__(self, heads: int, length: int) -> None:
        self._heads, self._length = heads, length

    def linear(self, x: Any, *projections: Any) -> Any:
        return [functional.linear(x, *projection) for projection in projections]

    def attend(self, *vectors: Any) -> Any:
        tokens, width = vectors[0].shape
        by_head = (each.view(-1, self._length, self._heads, width // self._heads).transpose(1, 2) for each in vectors)
        return functional.scaled_dot_product_attention(*by_head).transpose(1, 2).reshape(tokens, width)

    def norm(self, x: Any, residual: Any, vector: Any) -> Any:
        return functional.layer_norm(x + residual, vector.shape, vector, vector, EPSILON)

    def gelu(self, x: Any) -> Any:
        return functional.gelu(x)


def whole_layer(side: Ours | Torch, given: Any) -> Any:
    x = given["x"]
    (attended,) = side.linear(side.attend(*side.linear(x, given["q"], given["k"], given["v"])), given["output"])
    x = side.norm(attended, x, given["norm"])
    (down,) = side.linear(side.gelu(*side.linear(x, given["up"])), given["down"])
    return side.norm(down, x, given["norm"])


PARTS: dict[str, Callable[[Ours | Torch, Any], Any]] = {
    "qkv": lambda side, given: side.linear(given["x"], given["q"], given["k"], given["v"]),
    "attention": lambda side, given: side.attend(given["x"], given["x"], given["x"]),
    "output": lambda side, given: side.linear(given["x"], given["output"]),
    "layer_norm": lambda side, given: side.norm(given["x"], given["x"], given["norm"]),
    "up": lambda side, given: side.linear(given["x"], given["up"]),
    "gelu": lambda side, given: side.gelu(given["hidden"]),
    "down": lambda side, given: side.linear(given["hidden"], given["down"]),
    "layer": whole_layer,
}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"width": 384, "hidden": 1536, "heads": 12, "texts": 8, "length": 64}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--encoding", choices=["f32", "f16", "bf16", "q8_0", "q4_0"], default="f32")
    parser.add_argument("--layout", choices=["rows", "panels"], default="rows")
    parser.add_argument("--kernels", choices=instruction_sets(), default=instruction_sets()[-1])
    parser.add_argument("--threads", type=int, default=thread_count())
    parser.add_argument("--seconds", type=float, default=0.5, help="for each timing")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(argv)
    width, hidden, tokens = options.width, options.hidden, options.texts * options.length
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    shapes = dict.fromkeys(("q", "k", "v", "output"), (width, width)) | {"up": (hidden, width), "down": (width, hidden)}
    projections = {name: (normal(shape) * 0.02, normal(shape[0])) for name, shape in shapes.items()}
    plain = {"x": normal((tokens, width)), "hidden": normal((tokens, hidden)), "norm": normal(width)}
    for_torch = jax.tree.map(torch.tensor, plain | projections)
    for name, (weights, bias) in projections.items():
        plain[name] = packed(weights, options.encoding, options.layout), bias
    for_us = jax.tree.map(jax.numpy.array, plain)

    products = {"qkv": 3 * width, "attention": 2 * options.length, "output": width, "up": hidden, "down": hidden}
    products["layer"] = sum(products.values())
    ours = Ours(CpuOps(options.kernels, options.threads), options.heads, options.length)
    theirs = Torch(options.heads, options.length)
    torch.set_num_threads(options.threads)
    print(f"{'':12}{'µs':>8}{'GFLOP/s':>9}{'torch µs':>10}{'GFLOP/s':>9}")
    for name, part in PARTS.items():
        compiled = jax.jit(partial(part, ours))
        our_s = best_s(lambda run=compiled: jax.block_until_ready(run(for_us)), options.seconds)  # type: ignore[misc]
        their_s = best_s(partial(part, theirs, for_torch), options.seconds)
        gflop = 2e-9 * tokens * width * products.get(name, 0)
        print(f"{name:12}{our_s * 1e6:8.0f}{gflop / our_s:9.0f}{their_s * 1e6:10.0f}{gflop / their_s:9.0f}")


if __name__ == "__main__":
    main()
