"""An ablation's report: tables for a terminal, CSV, and one page with plots."""

import html
import os
import textwrap
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from colibri_jax.errors import RecordError
from colibri_jax.lab import plots
from colibri_jax.lab.ablations import columns, findings, method
from colibri_jax.lab.ablations.axes import axis_verdicts
from colibri_jax.lab.ablations.columns import Column
from colibri_jax.lab.ablations.results import Result, Spread, results_of
from colibri_jax.lab.ablations.run_folder import read_rows, read_run
from colibri_jax.lab.ablations.tiering import tiering_findings, verdict_on
from colibri_jax.lab.verdict import Verdict
from colibri_jax.notation import tables
from colibri_jax.notation.sizes import MIB
from colibri_jax.notation.tables import Section, Table, spell
from colibri_jax.settings.fields import expand, folder

_COMPARED = ("first_ttft_s", findings.TOKEN, "requests_s")
_PANELS = {
    "mean_token_ms": ("Time for each token, ms", 1),
    "first_ttft_s": ("First token, s", 1),
    "peak_rss_bytes": ("Peak memory, MiB", MIB),
}
_WRAPPING: Any = {"width": 116, "initial_indent": "- ", "subsequent_indent": "  ", "break_on_hyphens": False}
_PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{title}</title>
<style>
body {{ font: 15px/1.45 system-ui, sans-serif; color: #1f1f1f; max-width: 68em; margin: 2em auto; padding: 0 1em }}
table {{ display: block; overflow-x: auto; border-collapse: collapse; font-size: 13px }}
tr + tr {{ border-top: 1px solid #e5e5e5 }}
p {{ font-weight: 600; margin: 1.6em 0 0.3em }}
p:empty {{ margin: 0.4em 0 }}
p:empty + table {{ color: #5f5f5f; font-size: 12px }}
p:empty + table tr {{ border: 0 }}
li {{ margin: 0.3em 0 }}
svg {{ max-width: 100%; height: auto; margin-top: 1.5em }}
</style></head>
<body>{body}</body></html>
"""


def read_report(run: str | os.PathLike[str]) -> "Report":
    """The report of a run folder, finished or not."""
    return Report(expand(folder(run)))


class Report:
    """Prints as tables, and in a notebook shows its plots too."""

    def __init__(self, path: Path) -> None:
        self.path, self._run = path, read_run(path)
        self._results = results_of(self._run, read_rows(path))
        self._by_name = {result.name: result for result in self._results}

    @property
    def output_changed(self) -> bool:
        """Whether variants that must give the same answer did not."""
        return bool(findings.changed_outputs(self._results))

    @cached_property
    def findings(self) -> list[str]:
        results = self._results
        return [
            *findings.changed_outputs(results),
            *tiering_findings(self._verdicts),
            *axis_verdicts(results),
            *(sentence for _, sentence in findings.knees(results)),
            *findings.qualities(results),
            *findings.ladders(results),
            *findings.conversations(results),
            *findings.cautions(self._run, results),
            *findings.same_outputs(results),
        ]

    @cached_property
    def summary(self) -> Table:
        """A row for each variant: each figure's median, with its `least_` and `most_`."""
        knees = [knee for knee, _ in findings.knees(self._results)]
        return Table(
            self._run.name, [self._summary(each, any(each is knee for knee in knees)) for each in self._results]
        )

    @cached_property
    def trials(self) -> Table:
        keys = "variant", "repeat", "status", "peak_phase", "output_hash", "message"
        rows = ((row, result.figures_of(row)) for result in self._results for row in result.trials)
        return Table("Trials", [{key: getattr(row, key) for key in keys} | figures for row, figures in rows])

    def to_pandas(self) -> Any:
        return self.summary.to_pandas()

    def to_json(self) -> dict[str, Any]:
        facts = {"name": self._run.name, "path": str(self.path), "output_changed": self.output_changed}
        return facts | {"findings": self.findings, "summary": list(self.summary), "trials": list(self.trials)}

    def save(self, out: str | os.PathLike[str] | None = None) -> None:
        """Write report.html, report.csv and trials.csv into a folder, by default the run's own."""
        target = self.path if out is None else expand(folder(out))
        page = _PAGE.format(title=html.escape(self._run.name), body=self._repr_html_())
        try:
            target.mkdir(parents=True, exist_ok=True)
            (target / "report.html").write_text(page, encoding="utf-8")
            for name, table in ("report.csv", self.summary), ("trials.csv", self.trials):
                table.to_csv(target / name)
        except OSError as error:
            raise RecordError(
                f"Cannot write the report in {target}: {error.strerror}. Choose another folder."
            ) from error

    def __repr__(self) -> str:
        lines = [line for text in self.findings for line in textwrap.wrap(text, **_WRAPPING)]
        found = [Section.of_lines("Findings", lines)] if lines else []
        headline = f"{self._run.name}: OUTPUT CHANGED" if self.output_changed else self._run.name
        return tables.as_text(headline, [self._workload(), *self._sections(), *found])

    def _repr_html_(self) -> str:
        alarm = ' style="color:#b3261e;font-weight:bold"'
        items = []
        for text in self.findings:
            style = alarm if text.startswith("OUTPUT CHANGED") else ""
            items.append(f"<li{style}>{html.escape(text)}</li>")
        head = f"<h2>{html.escape(self._run.name)}</h2><ul>{''.join(items)}</ul>"
        head += tables.as_html("", [self._workload()])
        return head + "".join(map(plots.as_svg, self._figures())) + tables.as_html("", self._sections())

    def _baseline(self, result: Result) -> Result | None:
        return self._by_name.get(result.variant.baseline or self._results[0].name)

    @cached_property
    def _verdicts(self) -> dict[str, Verdict]:
        judged = ((result.name, verdict_on(result, self._baseline(result))) for result in self._results)
        return {name: verdict for name, verdict in judged if verdict}

    def _summary(self, result: Result, is_knee: bool) -> dict[str, Any]:
        row: dict[str, Any] = {"variant": result.name, "status": result.status, "trials": len(result.good)}
        row |= {
            name: str(value) if isinstance(value, list) else value for name, value in result.variant.changes.items()
        }
        for key in (key for table in columns.TABLES.values() for key in table):
            if spread := result.spread(key):
                row |= {key: spread.median, f"least_{key}": spread.least, f"most_{key}": spread.most}
        row |= {f"predicted_{key}": value for key, value in result.predicted.items()}
        row |= {f"{key}_versus": findings.versus(result, self._baseline(result), key) for key in _COMPARED}
        row |= result.quality.figures if result.quality else {}
        row |= {"self_check": None, "verdict": None, "reason": None}
        if verdict := self._verdicts.get(result.name):
            row |= {"self_check": verdict.outcome.self_check, "verdict": verdict.outcome.word, "reason": verdict.reason}
            row |= verdict.figures
        return row | {"memory_stops_helping": is_knee}

    def _workload(self) -> Section:
        return Section("Workload and settings", "<<", list(method.workload(self.path, self._run, self._results)))

    def _sections(self) -> Iterator[Section]:
        """The tables, each followed by what its columns mean."""
        names = [
            each["variant"] + (" <- enough memory" if each["memory_stops_helping"] else "") for each in self.summary
        ]
        for title, cells_by_column in self._tables():
            if shown := [(column, cells) for column, cells in cells_by_column if any(cells)]:
                header = ["", *(column.heading for column, _ in shown)]
                rows = [header, *zip(names, *(cells for _, cells in shown), strict=True)]
                yield Section(title, "<" + ">" * len(shown), rows, has_header=True)
                yield Section("", "<", [[f"{column.heading}: {column.meaning}"] for column in dict(shown)])
        yield Section("Method", "<<", list(method.method(self._run)))

    def _tables(self) -> Iterator[tuple[str, list[tuple[Column, list[str]]]]]:
        def spelled(key: str, unit_key: str) -> list[str]:
            return [spell(unit_key, row.get(key)) for row in self.summary]

        for title, table in columns.TABLES.items():
            cells = []
            for key, column in table.items():
                cells.append((column, [_spread(key, result.spread(key)) for result in self._results]))
                cells.append((columns.PREDICTED, spelled(f"predicted_{key}", key)))
                cells.append((columns.TO_BASELINE, spelled(f"{key}_versus", key)))
            if "peak_rss_bytes" in table:
                phases = ["/".join(sorted({str(row.peak_phase) for row in each.good})) for each in self._results]
                cells.append((columns.PEAK_PHASE, phases))
            cells.append((columns.STATUS, ["" if each.status == "ok" else each.status for each in self._results]))
            yield title, cells
        yield "Quality", [(column, spelled(key, key)) for key, column in columns.QUALITY.items()]

    def _figures(self) -> Iterator[Any]:
        def bar(result: Result, key: str, unit: int) -> plots.Bar | str:
            if not (spread := result.spread(key)):
                return result.status
            predicted = result.predicted.get(key)
            return plots.Bar(
                spread.median / unit, spread.least / unit, spread.most / unit, predicted and predicted / unit
            )

        if any(result.good for result in self._results):
            panels = {title: [bar(each, key, unit) for each in self._results] for key, (title, unit) in _PANELS.items()}
            yield plots.bars(list(self._by_name), panels)
        times = {result.name: result.rounds_ttft_s for result in self._results}
        rounds = {name: (range(1, len(own) + 1), own) for name, own in times.items() if own}
        if rounds:
            yield plots.lines(rounds, "round of the conversation", "first token, s")


def _spread(key: str, spread: Spread | None) -> str:
    if spread is None:
        return ""
    share = (spread.most - spread.least) / 2 / spread.median if spread.median else 0
    return spell(key, spread.median) + (f" ±{share:.0%}" if share >= 0.005 else "")
