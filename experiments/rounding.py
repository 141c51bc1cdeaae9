"""What kernels that trade accuracy lose against the exact ones, on teacher-forced prose.

python -m experiments.rounding granite.gguf cuda-fast --emulate
python -m experiments.rounding HuggingFaceTB/SmolLM2-135M-Instruct avx512bf16
"""

import argparse
from contextlib import nullcontext

import jax
import numpy as np

import colibri_jax
from experiments import harness
from experiments.emulator import emulated_gpu


def log_probabilities(source: str, count: int, **settings: str) -> tuple[np.ndarray, list[int]]:
    with colibri_jax.load(source, context=count, **settings) as model:
        tokens = model.tokenize(harness.text_of(source, 2 * count), raw=True)[:count]
        return np.asarray(jax.nn.log_softmax(model.logits(tokens)), np.float64), tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("kernels", choices=["cuda-fast", "avx512bf16"])
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--emulate", action="store_true", help="Use the emulated GPU, which takes minutes.")
    given = parser.parse_args()
    with emulated_gpu() if given.emulate else nullcontext():
        fast, tokens = log_probabilities(given.model, given.tokens, kernels=given.kernels)
    exact, _ = log_probabilities(given.model, given.tokens, device="cpu")
    perplexities = [np.exp(-each[range(len(tokens) - 1), tokens[1:]].mean()) for each in (fast, exact)]
    print("perplexity {:.2f} against {:.2f}".format(*perplexities))
    print(f"same top token at {np.mean(fast.argmax(-1) == exact.argmax(-1)):.1%}")
    print(f"mean KL {(np.exp(exact) * (exact - fast)).sum(-1).mean():.1e}")


if __name__ == "__main__":
    main()
