"""Compare what `--quantize` makes of a model with llama-quantize's file of it. This engine scores both.

python -m experiments.quantizing --gguf granite.gguf
"""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

import colibri_jax
from colibri_jax.lab.prose import prose_tokens
from colibri_jax.notation.sizes import MIB
from colibri_jax.store.locate import locate
from experiments import harness

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
MIXES = "q4_k", "experts=q4_k,dense=q8_0"
POSITIONS = 512
HEADER = "weights", "MiB", "import, s", "its peak RSS, MiB", "perplexity", "against the GGUF", "mean KL from the floats"


def log_probabilities(model: colibri_jax.Model, tokens: Sequence[int]) -> np.ndarray:
    logits = np.array(model.logits(tokens))
    logits -= logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def rows(name: str, gguf: Path, mixes: Sequence[str], windows: int, kl_windows: int) -> Iterator[Sequence[object]]:
    """Every model gets the same ids, from the tokenizer of the original."""
    with colibri_jax.load(name, context=POSITIONS) as model:
        tokens = prose_tokens(model, windows * POSITIONS)
        samples = np.reshape(tokens, (windows, POSITIONS))[:: max(windows // kl_windows, 1)].tolist()
        truths = [log_probabilities(model, sample) for sample in samples]
        original = model.perplexity(tokens)
    theirs = None
    for label, source, mix in [("the GGUF", gguf, None), *((f"`{mix}`", name, mix) for mix in mixes)]:
        with tempfile.TemporaryDirectory() as cold:
            flags = ["--quantize", mix] if mix else []
            import_s, peak_bytes = harness.time_and_peak("convert", source, "--cold-dir", cold, "--quiet", *flags)
            nbytes = locate(source, Path(cold), mix).outline.block_bytes
            with colibri_jax.load(source, cold_dir=cold, quantize=mix, context=POSITIONS) as model:
                perplexity = model.perplexity(tokens)
                divergences = [
                    (np.exp(truth) * (truth - log_probabilities(model, sample))).sum(axis=1).mean()
                    for truth, sample in zip(truths, samples, strict=True)
                ]
        theirs = theirs or perplexity
        cost = f"{nbytes / MIB:.1f}", f"{import_s:.0f}", peak_bytes // MIB
        yield label, *cost, f"{perplexity:.3f}", f"{perplexity / theirs - 1:+.2%}", f"{np.mean(divergences):.4f}"
    yield (
        "floats",
        f"{locate(name).outline.block_bytes / MIB:.1f}",
        "",
        "",
        f"{original:.3f}",
        f"{original / theirs - 1:+.2%}",
        0,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--gguf", type=Path, required=True, help="What llama-quantize made of the model.")
    parser.add_argument("--mixes", nargs="+", default=MIXES)
    parser.add_argument("--windows", type=int, default=32, help=f"Of {POSITIONS} tokens each, for the perplexity.")
    parser.add_argument("--kl-windows", type=int, default=4, help="How many of them the divergence is taken over.")
    arguments = parser.parse_args()
    measured = rows(arguments.model, arguments.gguf, arguments.mixes, arguments.windows, arguments.kl_windows)
    harness.print_table(HEADER, measured)


if __name__ == "__main__":
    main()
