"""Compare real models' logits with those of transformers, and a GGUF's perplexity with llama.cpp's.

python -m experiments.accuracy --gguf granite.gguf --peer llama.cpp/build/bin
"""

import argparse
import re
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

import colibri_jax
from experiments import harness

MODELS = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
POSITIONS = 512
CHUNKS = 40


def log_probabilities(model: colibri_jax.Model, tokens: list[int]) -> torch.Tensor:
    return torch.tensor(np.asarray(model.logits(tokens))).double().log_softmax(-1)


def agreement(name: str) -> tuple[float, float]:
    """The share of equal top tokens and the mean KL divergence, teacher-forced, against float32."""
    with colibri_jax.load(name) as model:
        tokens = model.tokenize(harness.text_of(name, 2 * POSITIONS), raw=True)[:POSITIONS]
        ours = log_probabilities(model, tokens)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        theirs = oracle(torch.tensor([tokens])).logits[0].double().log_softmax(-1)
    same = (ours.argmax(-1) == theirs.argmax(-1)).double().mean()
    return float(same), float((theirs.exp() * (theirs - ours)).sum(-1).mean())


def perplexities(gguf: Path, peer: Path) -> tuple[float, float]:
    """Ours and llama-perplexity's, which scores the second half of each chunk."""
    # llama.cpp and IBM's tokenizer cut a space before a digit differently, and both must see the same ids.
    text = re.sub(r"\d", "", harness.text_of(gguf, (CHUNKS + 2) * POSITIONS))
    losses = []
    with colibri_jax.load(gguf, context=2 * CHUNKS * POSITIONS) as model:
        for chunk in np.reshape(model.tokenize(text, raw=True)[: CHUNKS * POSITIONS], (CHUNKS, -1)).tolist():
            scored = range(POSITIONS // 2, POSITIONS - 1)
            losses += (-log_probabilities(model, chunk)[scored, chunk[scored.start + 1 :]]).tolist()
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "text")).write_text(text, encoding="utf-8")
        done = harness.run([peer / "llama-perplexity", "-m", gguf, "-f", path, "-c", POSITIONS, "--chunks", CHUNKS])
    return float(np.exp(np.mean(losses))), float(re.search(r"PPL = ([\d.]+)", done.stdout + done.stderr)[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="*", default=MODELS)
    parser.add_argument("--gguf", type=Path)
    parser.add_argument("--peer", type=Path, default=Path(), help="The folder that holds llama-perplexity.")
    arguments = parser.parse_args()
    results = ((name, *agreement(name)) for name in arguments.models)
    harness.print_table(("model", "same top token", "mean KL"), ((n, f"{s:.1%}", f"{kl:.1e}") for n, s, kl in results))
    if arguments.gguf:
        ours, theirs = perplexities(arguments.gguf, arguments.peer)
        print(f"\nPerplexity: {ours:.3f}; llama.cpp's: {theirs:.3f} ({ours / theirs - 1:+.2%})")


if __name__ == "__main__":
    main()
