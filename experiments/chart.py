"""Draw the benchmark's tables, as they stand in a Markdown file.

python -m experiments.chart docs/performance.md docs/speed.svg
"""

import argparse
import re
from itertools import cycle
from pathlib import Path

import matplotlib.pyplot as plt

from experiments.rows import ROWS

COLOURS, PEER = ("#0b7a75", "#d98324", "#4a5fc1"), "#9aa0a6"


def read_tables(text: str) -> dict[str, list[list[str]]]:
    """Each machine's rows, which follow the words "These rows are the MACHINE's"."""
    results = text.partition("\n## Method")[0]  # Later tables use the same names.
    parts = re.split(r"These rows are the (.+?)'s", results)
    tables = {}
    for machine, part in zip(parts[1::2], parts[2::2], strict=True):
        lines = ([cell.strip() for cell in line.split("|")[1:5]] for line in part.splitlines())
        tables[machine] = [cells for cells in lines if len(cells) == 4 and cells[0] in ROWS]
    return tables


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("picture", type=Path)
    given = parser.parse_args()
    tables = read_tables(given.table.read_text("utf-8"))

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "colibri", "font.size": 10})
    figure, axes = plt.subplots(figsize=(8, 0.3 * sum(map(len, tables.values())) + 1), layout="constrained")
    names: list[str] = []
    for (machine, rows), colour in zip(tables.items(), cycle(COLOURS)):
        ratios = [float(row[3].rstrip("x")) for row in rows]
        bars = axes.barh(range(len(names), len(names) + len(rows)), ratios, color=colour, label=f"on the {machine}")
        labels = [f"{ratio}  ({ours} against {theirs} tok/s)" for _, ours, theirs, ratio in rows]
        axes.bar_label(bars, labels, padding=4, fontsize=9)
        names += [row[0] for row in rows]
    axes.axvline(1, color=PEER, linewidth=2, label="llama.cpp")
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="times llama.cpp's speed", xlim=(0, 1.7 * axes.dataLim.xmax), ylim=(len(names) - 0.3, -0.7))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(given.picture, metadata={"Date": None} if given.picture.suffix == ".svg" else None)


if __name__ == "__main__":
    main()
