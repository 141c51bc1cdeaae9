"""colibri_jax beside llama.cpp: same file, prompt, context, threads and memory limit.

python -m experiments.benchmark --moe granite.gguf --wide granite-x8.gguf --dense smol.gguf --peer llama.cpp/build/bin

Each run is a fresh process with the model out of the page cache. The two take turns, and the median counts.
llama.cpp gets the best of several sets of flags; colibri_jax gets its defaults.
"""

import argparse
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np

from colibri_jax.machine.cpu import thread_count
from colibri_jax.plan.probes import disk_rate, median_s
from colibri_jax.sizes import MIB
from colibri_jax.store.extents import aligned_zeros
from colibri_jax.store.locate import locate
from experiments import harness, routing

PROMPT = "The history of the bicycle begins in the early nineteenth century, when"

# Repacking copies the weights, so under a limit it gets llama.cpp killed.
LIMITED_FLAGS = (["--no-repack"],)
RESIDENT_FLAGS = [[*repack, "-fa", flash] for repack in ([], ["--no-repack"]) for flash in ("on", "off")]


@dataclass(frozen=True)
class Row:
    model: str
    limit_bytes: int | None = None
    prompt_tokens: int = 0  # With these, the row measures the prompt and not decoding.

    @property
    def context(self) -> int:
        return 1024 if self.prompt_tokens else 512

    @property
    def tokens(self) -> int:
        return 32 if self.limit_bytes or self.prompt_tokens else 128


ROWS = {
    "moe-half": Row("wide", 3072 * MIB),
    "moe-quarter": Row("wide", 1536 * MIB),
    "dense-cold": Row("dense", 1500 * MIB),
    "moe-resident": Row("moe"),
    "wide-resident": Row("wide"),
    "dense-resident": Row("dense"),
    "prompt": Row("moe", prompt_tokens=512),
}
HEADER = "row", "colibri_jax, tok/s", "llama.cpp", "ratio", "share of bound", "hit rate", "Belady's", "llama.cpp flags"


def memory_rate(threads: int) -> float:
    """Bytes a second in a plain pass over memory, which owes nothing to either engine."""
    memory = aligned_zeros(1024 * MIB)
    memory[:] = 1
    shares = np.array_split(memory, threads)
    return len(memory) / median_s(lambda thread: shares[thread].max(), threads, seconds=0.5)


def peer_rate(peer: Path, model: Path, row: Row, prompt: str, flags: Sequence[str]) -> float:
    harness.evict(model)
    command = [peer / "llama-completion", "-m", model, "-t", thread_count(), "-c", row.context, "-n", row.tokens]
    done = harness.run([*command, "--temp", 0, "--ignore-eos", "-no-cnv", "-p", prompt, *flags], row.limit_bytes)
    line = "prompt eval" if row.prompt_tokens else "  eval"
    if not (found := re.search(rf"{line} time =.*?([\d.]+) tokens per second", done.stderr)):
        sys.exit(f"llama-completion ended with status {done.returncode}:\n{done.stderr[-2000:]}")
    return float(found[1])


def measure(name: str, model: Path, peer: Path, repeats: int) -> list[str]:
    row = ROWS[name]
    prompt = harness.text_of(model, row.prompt_tokens) if row.prompt_tokens else PROMPT
    choices = LIMITED_FLAGS if row.limit_bytes else RESIDENT_FLAGS
    flags = choices[0] if len(choices) == 1 else max(choices, key=lambda f: peer_rate(peer, model, row, prompt, f))
    command = "run", model, "--raw", "--prompt", prompt, "--context", row.context, "--max-tokens", row.tokens
    ours, theirs, shares = [], [], []
    for _ in range(repeats):
        harness.evict(model)
        result = harness.colibri(*command, "--ignore-eos", limit_bytes=row.limit_bytes)
        ours.append(result["prefill_tok_s" if row.prompt_tokens else "decode_tok_s"])
        used, missed = (result[f"decode_{kind}_bytes"] / (row.tokens - 1) for kind in ("used", "missed"))
        disk_s = missed / disk_rate(locate(model).path.parent) if missed else 0
        shares.append(result["decode_tok_s"] * max(disk_s, used / memory_rate(thread_count())))
        theirs.append(peer_rate(peer, model, row, prompt, flags))
    speeds = f"{median(ours):.3g}", f"{median(theirs):.3g}", f"{median(ours) / median(theirs):.2f}x"
    hits = [f"{1 - missed / used:.0%}", f"{best_hit_rate(model, row, used):.0%}"] if missed else ["", ""]
    return [name, *speeds, "" if row.prompt_tokens else f"{median(shares):.0%}", *hits, f"`{' '.join(flags)}`"]


def best_hit_rate(model: Path, row: Row, used_bytes: float) -> float:
    """Belady's, on the same tokens, given all the memory that the limit leaves for weights while decoding."""
    plan = harness.colibri("plan", model, "--context", row.context, limit_bytes=row.limit_bytes)
    recording = routing.record(str(model), [PROMPT], row.tokens, raw=True)
    sizes = [sum(recording.block_bytes[b] for b in visit.blocks) for visit in recording.visits if visit.tokens == 1]
    recorded_bytes = sum(sizes) / (row.tokens - 1)  # For each token. The rest of what it uses is always hot.
    capacity = plan["budget_bytes"] - plan["runtime_bytes"] - plan["trunk_bytes"] - (used_bytes - recorded_bytes)
    return 1 - routing.missed_share(recording, routing.Belady(recording), capacity) * recorded_bytes / used_bytes


def first_token_s(model: Path) -> float:
    """From the start of the process to its first byte of output."""
    harness.evict(model)
    command, started = [*harness.COLIBRI, "run", model, "--prompt", PROMPT, "--max-tokens", "8"], time.perf_counter()
    with subprocess.Popen([*command, "--quiet"], stdout=subprocess.PIPE) as process:
        process.stdout.read(1)
        elapsed = time.perf_counter() - started
        process.communicate()
    return elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--moe", type=Path, help="A small MoE model, as GGUF.")
    parser.add_argument("--wide", type=Path, help="An MoE model of about 6 GB.")
    parser.add_argument("--dense", type=Path, help="A dense model of about 2 GB.")
    parser.add_argument("--peer", type=Path, required=True, help="The folder that holds llama-completion.")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    models = {name: model for name in arguments.rows if (model := getattr(arguments, ROWS[name].model))}
    rows = (measure(name, model, arguments.peer, arguments.repeats) for name, model in models.items())
    harness.print_table(HEADER, rows)
    if arguments.moe:
        print(f"\nStart to first token: {median(first_token_s(arguments.moe) for _ in range(arguments.repeats)):.1f} s")


if __name__ == "__main__":
    main()
