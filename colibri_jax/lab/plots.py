"""Plots, made without pyplot so that they touch no state of a notebook's."""

import io
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from colibri_jax.errors import RecordError
from colibri_jax.notation.tables import printable
from colibri_jax.settings.fields import expand

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LABEL_CHARACTERS = 48
_STYLE = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e5e5e5",
}


class Bar(NamedTuple):
    median: float
    least: float
    most: float
    predicted: float | None = None


def lines(series: Mapping[str, tuple[Sequence[float], Sequence[float]]], x_label: str, y_label: str) -> "Figure":
    with _drawing(6.4, 3.4) as figure:
        axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
        drawn = [axes.plot(x, y, marker="o", markersize=3.5)[0] for x, y in series.values()]
        axes.set_ylim(bottom=0)
        axes.grid()
        axes.legend(drawn, list(map(_label, series)), frameon=False)
    return figure


def bars(names: Sequence[str], panels: Mapping[str, Sequence[Bar | str]]) -> "Figure":
    """A row for each name, and a panel for each figure. Text stands where there is no figure."""
    with _drawing(2 + 2.6 * len(panels), 1.1 + 0.32 * len(names)) as figure:
        every, keys = figure.subplots(1, len(panels), sharey=True, squeeze=False, gridspec_kw={"wspace": 0.08})[0], {}
        for axes, (title, row) in zip(every, panels.items(), strict=True):
            for at, bar in enumerate(row):
                if isinstance(bar, str):
                    axes.text(0.02, at, bar, va="center", color="#b3261e", transform=axes.get_yaxis_transform())
                    continue
                spread = [[bar.median - bar.least], [bar.most - bar.median]]
                drawn = axes.barh(at, bar.median, 0.6, xerr=spread, color="#6fa8dc", capsize=2, error_kw={"lw": 1})
                keys["median, least and most"] = drawn
                if bar.predicted is not None:
                    (keys["predicted"],) = axes.plot(bar.predicted, at, "D", color="#e69138", markersize=5)
            axes.set(title=title, xlim=(0, None))
            axes.grid(axis="x")
        every[0].set(yticks=range(len(names)), yticklabels=list(map(_label, names)), ylim=(len(names) - 0.5, -0.5))
        figure.legend(list(keys.values()), list(keys), loc="outside lower center", ncols=2, frameon=False)
    return figure


def as_svg(figure: "Figure") -> str:
    """An element to put into a page."""
    out = io.StringIO()
    with _styled():
        figure.savefig(out, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return out.getvalue()[out.getvalue().index("<svg") :]


def save(figure: "Figure", path: str | os.PathLike[str]) -> None:
    if (file := expand(path)).suffix.lower() not in (".svg", ".png", ".pdf"):
        raise RecordError(f"Cannot save a plot as {file}. End its name in .svg, .png or .pdf.")
    try:
        with _styled():
            figure.savefig(file, dpi=150)
    except OSError as error:
        raise RecordError(f"Cannot write {file}: {error.strerror}.") from error


@contextmanager
def _drawing(width: float, height: float) -> Iterator["Figure"]:
    from matplotlib.figure import Figure

    with _styled():
        yield Figure((width, height), layout="constrained")


@contextmanager
def _styled() -> Iterator[None]:
    import matplotlib

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # In SVG, the viewer's fonts draw the text.
        yield


def _label(name: str) -> str:
    name = printable(name)
    return name if len(name) <= LABEL_CHARACTERS else f"{name[:20]}…{name[21 - LABEL_CHARACTERS :]}"
