"""Draw the benchmark's results, and write them as the performance page's table.

python -m experiments.chart
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from experiments.results import OWN, PEER, Result, Results, read_results
from experiments.table import number, with_table

DOCS = Path(__file__).parent.parent / "docs"
BAR, BASELINE, TARGET = "#0b7a75", "#9aa0a6", "#d98324"


def draw(results: Results, picture: Path) -> None:
    """Rows against llama.cpp and rows against colibri_jax itself have a scale each."""
    compared = {name: result for name, result in results.rows.items() if result.baseline}
    panels = {
        "times llama.cpp's speed": {name: result for name, result in compared.items() if result.baseline == PEER},
        "times colibri_jax's own speed": {name: result for name, result in compared.items() if result.baseline != PEER},
    }
    if not (panels := {label: rows for label, rows in panels.items() if rows}):
        raise SystemExit("No row has a ratio to draw. Measure more rows.")
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "colibri", "font.size": 10})
    heights = [len(rows) + 0.4 for rows in panels.values()]
    size = 8, 0.3 * sum(heights) + 0.6 * len(panels) + 0.4
    figure, grid = plt.subplots(len(panels), figsize=size, height_ratios=heights, layout="constrained", squeeze=False)
    for axes, (label, rows) in zip(grid[:, 0], panels.items(), strict=True):
        _draw_panel(axes, label, rows)
    handles = [
        Patch(color=BAR, label=f"{results.machine.processor}, {results.machine.threads} threads"),
        Line2D([], [], color=BASELINE, linewidth=2, label="equal speed"),
        Line2D([], [], color=TARGET, linestyle="", marker="D", label="target"),
    ]
    figure.legend(handles=handles, loc="outside upper center", ncols=len(handles), frameon=False, fontsize=9)
    figure.savefig(picture, metadata={"Date": None} if picture.suffix == ".svg" else None)
    plt.close(figure)


def _draw_panel(axes: Axes, label: str, rows: dict[str, Result]) -> None:
    axes.axvline(1, color=BASELINE, linewidth=2)
    widest = 1.0
    for place, result in enumerate(rows.values()):
        assert result.ratio and result.baseline
        axes.barh(place, result.ratio, color=BAR)
        if target := result.target.ratio if result.target else None:
            axes.plot(target, place, marker="D", color=TARGET)
        against = number(result.value(result.baseline)) + ("" if result.baseline == PEER else f", {result.baseline}")
        text = f"{result.ratio:.2f}x  ({number(result.value(OWN))} {result.unit} against {against})"
        end = max(result.ratio, target or 0, 1)
        axes.annotate(text, (end, place), (8, 0), textcoords="offset points", va="center", fontsize=9)
        widest = max(widest, end)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set(xlabel=label, xlim=(0, 1.9 * widest), ylim=(len(rows) - 0.3, -0.7))
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", type=Path, default=DOCS / "results.json")
    parser.add_argument("--page", type=Path, default=DOCS / "performance.md")
    parser.add_argument("--picture", type=Path, default=DOCS / "speed.svg")
    given = parser.parse_args()
    results = read_results(given.results)
    page = with_table(given.page.read_text("utf-8"), results)
    draw(results, given.picture)
    given.page.write_text(page, "utf-8")


if __name__ == "__main__":
    main()
