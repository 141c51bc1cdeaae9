"""Draw the benchmark's table, as it stands in a Markdown file.

python -m experiments.chart docs/performance.md docs/speed.svg
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt

from experiments.rows import ROWS

OURS, PEER = "#0b7a75", "#9aa0a6"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("picture", type=Path)
    given = parser.parse_args()
    text = given.table.read_text("utf-8").partition("\n## Method")[0]  # Later tables use the same names.
    lines = ([cell.strip() for cell in line.split("|")[1:5]] for line in text.splitlines())
    rows = [cells for cells in lines if len(cells) == 4 and cells[0] in ROWS and cells[3].endswith("x")]
    names, ratios = [row[0] for row in rows], [float(row[3].rstrip("x")) for row in rows]

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "colibri", "font.size": 10})
    figure, axes = plt.subplots(figsize=(8, 0.34 * len(rows) + 1), layout="constrained")
    labels = [f"{ratio}  ({ours} against {theirs} tok/s)" for _, ours, theirs, ratio in rows]
    axes.bar_label(axes.barh(names, ratios, color=OURS, label="colibri_jax"), labels, padding=4, fontsize=9)
    axes.axvline(1, color=PEER, linewidth=2, label="llama.cpp")
    axes.set(xlabel="times llama.cpp's speed", xlim=(0, 1.7 * max(ratios)))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(given.picture, metadata={"Date": None} if given.picture.suffix == ".svg" else None)


if __name__ == "__main__":
    main()
