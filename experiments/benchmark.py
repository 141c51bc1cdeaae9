"""colibri_jax beside llama.cpp: same file, prompt, context, threads and memory limit.

python -m experiments.benchmark --moe granite.gguf --wide granite-x8.gguf --dense smol.gguf --peer llama.cpp/build/bin

Each run is a fresh process with the model out of the page cache and no heat profile. The two take turns, and the
median counts. llama.cpp gets the best of several sets of flags; colibri_jax gets its defaults. A further run without
speculation gives the share of the bound and the hit rate.
"""

import argparse
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from colibri_jax.generation.answer import Completion
from colibri_jax.lab.bench import measure_bound
from colibri_jax.lab.traces.replay import Belady, hit_rates, recording_of
from colibri_jax.lab.traces.trace_file import read_trace_file
from colibri_jax.machine.cpu import thread_count
from colibri_jax.notation.sizes import GIB
from colibri_jax.store.locate import locate
from experiments import harness
from experiments.rows import PROSE, ROWS, Row

HEADER = "row", "tok/s", "llama.cpp", "ratio", "no speculation", "share of bound", "hit rate", "Belady's", "its flags"


def peer_rate(peer: Path, model: Path, row: Row, prompt: str, flags: Sequence[str]) -> float:
    harness.evict(model)
    command = [peer / "llama-completion", "-m", model, "-t", thread_count(), "-c", row.context, "-n", row.tokens]
    command += "--temp", row.temperature, "--top-k", 0, "--top-p", 1, "--min-p", 0, "--seed", 1
    done = harness.run([*command, "--ignore-eos", "-no-cnv", "-p", prompt, *flags], row.limit_bytes)
    if done.returncode == -signal.SIGKILL and flags != row.peer_flags[0]:  # These need more than the limit.
        return 0
    line = "prompt eval" if row.tokens == 1 else "  eval"
    if not (found := re.search(rf"{line} time =.*?([\d.]+) tokens per second", done.stderr)):
        sys.exit(f"llama-completion ended with status {done.returncode}:\n{done.stderr[-2000:]}")
    return float(found[1])


def own_run(model: Path, row: Row, prompt: str, *flags: object) -> Completion:
    harness.evict(model)
    command = "run", model, "--raw", "--prompt", prompt, "--context", row.context, "--max-tokens", row.tokens
    command += "--temperature", row.temperature, "--seed", 1
    return Completion(**harness.colibri(*command, "--ignore-eos", *flags, limit_bytes=row.limit_bytes))


def measure(name: str, model: Path, peer: Path, draft: str | None, repeats: int, trace: Path) -> list[str]:
    row, store = ROWS[name], locate(model).open()
    prompt = row.prompt if isinstance(row.prompt, str) else harness.text_of(model, row.prompt)
    best, flags = max((peer_rate(peer, model, row, prompt, flags), flags) for flags in row.peer_flags)
    ours, theirs, plain, shares = [], [best], [], []
    for _ in range(repeats):
        run = own_run(model, row, prompt, *["--draft", draft] * row.with_draft)
        ours.append(run.decode_tok_s or run.prefill_tok_s)
        if run.decode_tok_s:
            trace.unlink(missing_ok=True)
            tracing = ["--trace", trace] * bool(run.decode_missed_bytes)
            answer, run = run.token_ids, own_run(model, row, prompt, "--no-speculation", *tracing)
            if run.token_ids != answer:
                sys.exit(f"Speculation changed the answer of {name}.")
            plain.append(run.decode_tok_s)
            shares.append(run.decode_tok_s / measure_bound(run, store, thread_count(), GIB).bound_tok_s)
        elif run.disk_read_bytes > store.outline.block_bytes:
            sys.exit(f"{name} read {run.disk_read_bytes} bytes, and the model has {store.outline.block_bytes}.")
        if len(theirs) < repeats:
            theirs.append(peer_rate(peer, model, row, prompt, flags))
    cells = [name, f"{median(ours):.4g}", f"{median(theirs):.3g}", f"{median(ours) / median(theirs):.2f}x"]
    cells += [f"{median(plain):.3g}", f"{median(shares):.0%}"] if plain else ["", ""]
    if run.decode_missed_bytes:
        best = best_hit_rate(model, row, trace, run.decode_used_bytes / (row.tokens - 1))
        cells += [f"{1 - run.decode_missed_bytes / run.decode_used_bytes:.0%}", f"{best:.0%}"]
    return [*cells, *[""] * (len(HEADER) - len(cells) - 1), f"`{' '.join(flags)}`"]


def best_hit_rate(model: Path, row: Row, trace: Path, used_bytes: float) -> float:
    """Belady's, on the same tokens, given all the memory that the limit leaves for weights while decoding."""
    plan = harness.colibri("plan", model, "--context", row.context, limit_bytes=row.limit_bytes)
    recording = recording_of(read_trace_file(trace))
    # For each token. The rest of what it uses is always hot.
    recorded_bytes = sum(recording.sizes[v.blocks].sum() for v in recording.visits if v.is_counted) / (row.tokens - 1)
    capacity = plan["budget_bytes"] - plan["runtime_bytes"] - plan["trunk_bytes"] - (used_bytes - recorded_bytes)
    (rate,) = hit_rates(recording, Belady(recording), [capacity])
    return 1 - (1 - rate) * recorded_bytes / used_bytes


def first_token_s(model: Path) -> float:
    """From the start of the process to its first byte of output."""
    harness.evict(model)
    command, started = [*harness.COLIBRI, "run", model, "--prompt", PROSE, "--max-tokens", "8"], time.perf_counter()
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
    parser.add_argument("--draft", help="A small model with the dense one's tokenizer.")
    parser.add_argument("--huge", type=Path, help="An MoE model that is larger than this machine's memory.")
    parser.add_argument("--shaped", type=Path, help="Qwen3-30B-A3B's shape, from experiments.shapes.")
    parser.add_argument("--peer", type=Path, required=True, help="The folder that holds llama-completion.")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    names = [name for name in given.rows if given.draft or not ROWS[name].with_draft]
    models = {name: model for name in names if (model := getattr(given, ROWS[name].model))}
    with tempfile.TemporaryDirectory() as folder:
        how = given.peer, given.draft, given.repeats, Path(folder, "trace.jsonl")
        harness.print_table(HEADER, (measure(*each, *how) for each in models.items()))
    if given.moe:
        print(f"\nStart to first token: {median(first_token_s(given.moe) for _ in range(given.repeats)):.1f} s")


if __name__ == "__main__":
    main()
