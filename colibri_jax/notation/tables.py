"""Tables for a terminal, a notebook, a spreadsheet and pandas. Whatever a cell holds stays text."""

import csv
import html
import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from colibri_jax.errors import MachineError
from colibri_jax.notation.sizes import format_size

SHOWN_ROWS = 128  # More than the layers of any model.

Record = Mapping[str, Any]


class Section(NamedTuple):
    title: str
    align: str  # "<" or ">" for each column.
    rows: Sequence[Sequence[str]]
    has_header: bool = False

    @classmethod
    def of_lines(cls, title: str, lines: Iterable[str]) -> "Section":
        return cls(title, "<", [[line] for line in lines])


def as_text(headline: str, sections: Iterable[Section]) -> str:
    lines = [printable(headline)]
    for title, align, rows, _ in sections:
        shown = [list(map(printable, row)) for row in rows]
        widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
        cells = (zip(row, align, widths, strict=True) for row in shown)
        lines += ["", printable(title)] if title else []
        lines += ("  " + "  ".join(f"{cell:{side}{width}}" for cell, side, width in row) for row in cells)
    return "\n".join(line.rstrip() for line in lines)


def as_html(headline: str, sections: Iterable[Section]) -> str:
    def row(cells: Sequence[str], align: str, tag: str) -> str:
        styles = (f"text-align:{'left' if side == '<' else 'right'};padding:1px 8px" for side in align)
        parts = (f'<{tag} style="{s}">{html.escape(cell)}</{tag}>' for cell, s in zip(cells, styles, strict=True))
        return f"<tr>{''.join(parts)}</tr>"

    parts = [f"<p><b>{html.escape(headline)}</b></p>"] if headline else []
    for title, align, rows, has_header in sections:
        body = "".join(row(cells, align, "th" if has_header and not at else "td") for at, cells in enumerate(rows))
        parts.append(f'<p>{html.escape(title)}</p><table style="font-family:monospace">{body}</table>')
    return "".join(parts)


def printable(text: str) -> str:
    """Escape control characters, which a terminal would act on."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def number(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 100 or not value else f"{value:#.3g}"


def spell(key: str, value: Any) -> str:
    """Format a value for display, in the unit that its key ends with."""
    if value is None or isinstance(value, bool | str):
        return {None: "", True: "yes", False: "no"}.get(value, str(value))  # type: ignore[arg-type]
    if key.endswith("bytes"):
        return format_size(value)
    if key.endswith(("_rate", "_share")):
        return f"{value:.1%}"
    units = {"_tok_s": " tok/s", "_ms": " ms", "_s": " s"}
    unit = next((name for suffix, name in units.items() if key.endswith(suffix)), "")
    return f"{number(value) if isinstance(value, float) else value}{unit}"


def heading(key: str) -> str:
    return re.sub(r"_m?s$", "_time", re.sub(r"_(bytes|tok_s)$", "", key)).replace("_", " ")


@dataclass(frozen=True, repr=False)
class Table(Sequence[Record]):
    """A list of dictionaries that prints as a table."""

    title: str
    records: Sequence[Record]

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: Any) -> Any:
        return self.records[index]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(key for record in self.records for key in record))

    def to_pandas(self) -> Any:
        return data_frame(list(self.records))

    def to_csv(self, path: str | os.PathLike[str] | None = None) -> str:
        """The text, which is also written to `path`."""
        out, columns = io.StringIO(), self.columns
        rows: list[list[Any]] = [columns, *([record.get(key) for key in columns] for record in self.records)]
        csv.writer(out).writerows(map(_escape_formula, row) for row in rows)
        if path is not None:
            Path(path).write_text(out.getvalue(), encoding="utf-8", newline="")
        return out.getvalue()

    def sections(self, *only: str) -> Iterator[Section]:
        """A column that is empty throughout is left out."""
        shown = self.records[:SHOWN_ROWS]
        keys = [key for key in only or self.columns if any(record.get(key) is not None for record in shown)]
        align = "".join("<" if any(isinstance(record.get(key), str) for record in shown) else ">" for key in keys)
        rows = [list(map(heading, keys)), *([spell(key, record.get(key)) for key in keys] for record in shown)]
        rest = f" (the first {len(shown)} of {len(self)})" if len(shown) < len(self) else ""
        if keys:
            yield Section(self.title + rest, align, rows, has_header=True)

    def __repr__(self) -> str:
        return as_text("", self.sections()).lstrip("\n")

    def _repr_html_(self) -> str:
        return as_html("", self.sections())


def data_frame(data: Any) -> Any:
    try:
        import pandas
    except ImportError as error:
        raise MachineError("to_pandas needs pandas. Install it with `pip install pandas`.") from error
    return pandas.DataFrame(data)


def _escape_formula(cell: Any) -> Any:
    """Quote text that starts like a formula, which a spreadsheet would otherwise run."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(tuple("=+-@\t\r\n")) else cell
