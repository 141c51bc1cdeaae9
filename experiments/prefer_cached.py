"""What `prefer_cached` loses on a real MoE model, and what it gains on the benchmark's moe-half row.

python -m experiments.prefer_cached granite.gguf --wide granite-x8.gguf

The loss is teacher-forced, a token a step, with half of the weights in memory, against the model fully resident.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean, mean, median

import colibri_jax
from colibri_jax.lab.ablations.quality import measure_quality
from colibri_jax.lab.prose import prose
from experiments import harness
from experiments.measuring import Sitting
from experiments.rows import ROWS

STRENGTHS = 0, 0.05, 0.1, 0.2, 0.4
CONTEXT, WORDS_APART = 512, 3000
HEADER = "`prefer_cached`", "missed, MB a token", "perplexity", "mean KL", "same top token", "moe-half, tok/s"
QUIET = {"context": CONTEXT, "heat_profile": False, "speculation": False}


def qualities(model: colibri_jax.Model, baselines: Sequence[Path], is_baseline: bool) -> list[dict[str, float]]:
    """On a passage of prose for each file of the baseline's logits."""
    texts = (prose(CONTEXT, skip=number * WORDS_APART) for number in range(len(baselines)))
    return [measure_quality(model, text, path, is_baseline) for text, path in zip(texts, baselines, strict=True)]


def loss_cells(source: Path, strength: float, baselines: Sequence[Path]) -> list[str]:
    with colibri_jax.load(source, hot_layer_limit="50%", chunk_tokens=1, prefer_cached=strength, **QUIET) as model:
        found = qualities(model, baselines, is_baseline=False)
        missed_bytes = model.counters()["missed_bytes"] / sum(each["quality_tokens"] for each in found)
    perplexity = geometric_mean(each["perplexity"] for each in found)
    kl, same = (mean(each[key] for each in found) for key in ("kl", "same_top_share"))
    return [f"{missed_bytes / 1e6:.1f}", f"{perplexity:.2f}", f"{kl:.4f}", f"{same:.1%}"]


def speed_tok_s(wide: Path, strength: float, repeats: int) -> float:
    flags = "--no-speculation", "--prefer-cached", str(strength)
    return median(Sitting(ROWS["moe-half"], wide, None, None, 1).complete(flags).decode_tok_s for _ in range(repeats))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--wide", type=Path, help="An MoE model of about 6 GB, for the speed.")
    parser.add_argument("--passages", type=int, default=3, help=f"Of {CONTEXT} tokens each.")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        baselines = [Path(folder, f"{number}.npz") for number in range(given.passages)]
        with colibri_jax.load(given.model, tiering=False, **QUIET) as exact:
            qualities(exact, baselines, is_baseline=True)

        def cells(strength: float) -> list[object]:
            speed = f"{speed_tok_s(given.wide, strength, given.repeats):.2f}" if given.wide else ""
            return [strength, *loss_cells(given.model, strength, baselines), speed]

        harness.print_table(HEADER, map(cells, STRENGTHS))


if __name__ == "__main__":
    main()
