"""colibri_jax beside llama.cpp, with the same file, prompt, context, threads and memory limit; and beside itself.

python -m experiments.benchmark --moe granite.gguf --wide granite-x8.gguf --dense smol.gguf \\
    --peer llama.cpp/build/bin --out docs/results.json

Each run is a fresh process with the model out of the page cache and no heat profile. The two sides take turns, and the
median counts. llama.cpp gets the best of several sets of flags; colibri_jax gets its defaults. Further runs without
speculation give the share of the bound and the hit rate. experiments.chart makes a chart and a table of the results.
"""

import argparse
import platform
import re
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import psutil

from colibri_jax.machine.cpu import cpu_name, thread_count
from colibri_jax.notation.sizes import GIB
from colibri_jax.store.locate import locate
from experiments import harness, table
from experiments.measuring import MEASURES, Sitting
from experiments.random_moe import write_model
from experiments.results import VERSION, Machine, Result, Results, read_results, write_results
from experiments.rows import DEEP_EXPERTS, DEEP_LAYERS, ROWS, Row


def this_machine() -> Machine:
    """A virtual machine's processor may have a vague name, so its family and model follow."""
    name = re.sub(r"^(\d+) (\d+) (.*)", r"\3 (family \1, model \2)", cpu_name())
    memory_gib = round(psutil.virtual_memory().total / GIB)
    return Machine(name, thread_count(), memory_gib, platform.python_version(), version("jax"))


def this_commit() -> str:
    """Marked if code differs from it. The manual may, since the results go there."""
    git = "git", "-C", Path(__file__).parent.parent
    try:
        commit = harness.run([*git, "rev-parse", "--short", "HEAD"]).stdout.strip()
        changes = harness.run([*git, "status", "--porcelain", "colibri_jax", "experiments", "setup.py"]).stdout
    except FileNotFoundError:
        return "unknown"
    return f"{commit or 'unknown'}{'-dirty' if changes else ''}"


def peer_version(peer: Path) -> str:
    done = harness.run([peer / "llama-completion", "--version"])
    found = re.search(r"version:.*?\b([0-9a-f]{7,40})\b\)", done.stdout + done.stderr)
    return found[1] if found else "of an unknown version"


def measure(row: Row, given: argparse.Namespace) -> Result:
    commit, date, started = this_commit(), datetime.now(UTC).isoformat(timespec="seconds"), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        if row.model == "deep":  # As a store, which goes with the folder.
            source = write_model(Path(folder, "deep.gguf"), DEEP_LAYERS, DEEP_EXPERTS)
            model = locate(source, Path(folder)).open().path
        else:
            source = model = getattr(given, row.model)
        MEASURES[row.kind](sitting := Sitting(row, model, given.peer, given.draft, given.repeats))
        return Result(
            commit=commit,
            date=date,
            took_s=round(time.perf_counter() - started, 1),
            model=source.name,
            model_bytes=source.stat().st_size,
            limit_bytes=row.limit_bytes,
            tokens=row.tokens,
            unit="s" if row.kind == "start" else "tok/s",
            peer_version=peer_version(given.peer) if row.kind == "peer" else None,
            target=row.target,
            runs=sitting.runs,
        )


def lacking_flags(row: Row, given: argparse.Namespace) -> list[str]:
    needed = {row.model: row.model != "deep", "peer": row.kind == "peer", "draft": row.with_draft}
    return [
        f"--{name.replace('_', '-')}" for name, is_needed in needed.items() if is_needed and not getattr(given, name)
    ]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--moe", type=Path, help="A small MoE model, as GGUF.")
    parser.add_argument("--wide", type=Path, help="An MoE model of about 6 GB.")
    parser.add_argument("--dense", type=Path, help="A dense model of about 2 GB.")
    parser.add_argument("--draft", help="A small model with the dense one's tokenizer.")
    parser.add_argument("--huge", type=Path, help="An MoE model that is larger than this machine's memory.")
    parser.add_argument("--shaped", type=Path, help="Qwen3-30B-A3B's shape, from experiments.shapes.")
    parser.add_argument("--qwen4", type=Path, help="Four layers of Qwen3.8-Flash-Next's shape, from the same.")
    parser.add_argument("--deepseek-v4", type=Path, help="Four layers of DeepSeek-V4-Flash's shape, from the same.")
    parser.add_argument("--peer", type=Path, help="The folder that holds llama-completion.")
    parser.add_argument("--out", type=Path, help="The JSON file of results, which is saved after each row.")
    parser.add_argument(
        "--rows",
        nargs="+",
        choices=ROWS,
        metavar="ROW",
        help=f"Measure these, and keep the others in --out. Default: those with a target. Of {', '.join(ROWS)}.",
    )
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    if given.repeats < 1:
        parser.error("--repeats must be at least 1.")
    paths = [
        given.moe,
        given.wide,
        given.dense,
        given.huge,
        given.shaped,
        given.qwen4,
        given.deepseek_v4,
        given.out and given.out.parent,
    ]
    for path in filter(None, [*paths, given.peer and given.peer / "llama-completion"]):
        if not path.exists():
            parser.error(f"{path} does not exist.")
    for name in given.rows or ():
        if lacking := lacking_flags(ROWS[name], given):
            parser.error(f"{name} needs {' and '.join(lacking)}.")
    return given


def main() -> None:
    given, machine = parse_arguments(), this_machine()
    rows: dict[str, Result] = {}
    if given.rows and given.out and given.out.exists():
        if (earlier := read_results(given.out)).machine != machine:
            sys.exit(f"{given.out} is of {earlier.machine}, and this is {machine}. Leave out --rows, or change --out.")
        rows = earlier.rows
    names = given.rows or [name for name, row in ROWS.items() if row.target]
    for name in names:
        if lacking := lacking_flags(ROWS[name], given):
            print(f"{name} is left out, for want of {' and '.join(lacking)}.", file=sys.stderr)
    failed: list[str] = []

    def lines() -> Iterator[list[str]]:
        for name in (name for name in names if not lacking_flags(ROWS[name], given)):
            try:
                rows[name] = measure(ROWS[name], given)
            except (Exception, SystemExit):  # The other rows are still worth having.
                traceback.print_exc()
                failed.append(name)
                continue
            if given.out:
                write_results(given.out, Results(VERSION, machine, {each: rows[each] for each in ROWS if each in rows}))
            yield table.cells(name, rows[name])

    harness.print_table(table.HEADER, lines())
    if failed:
        sys.exit(f"Some rows failed. Measure them with --rows {' '.join(failed)}")


if __name__ == "__main__":
    main()
