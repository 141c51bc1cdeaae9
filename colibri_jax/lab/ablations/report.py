"""An ablation's report: tables for a terminal, CSV, and one page with plots."""

import html
import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from colibri_jax.errors import RecordError
from colibri_jax.lab import plots
from colibri_jax.lab.ablations import findings
from colibri_jax.lab.ablations.results import Result, Spread, results_of
from colibri_jax.lab.ablations.run_folder import read_rows, read_run
from colibri_jax.notation import tables
from colibri_jax.notation.sizes import MIB, format_size
from colibri_jax.notation.tables import Section, Table, spell
from colibri_jax.settings.fields import expand, folder

# The keys of each table, and what their columns are called.
_TABLES = {
    "Start": {
        "ready_s": "ready",
        "load_s": "of it, loading",
        "first_ttft_s": "first token",
        "second_ttft_s": "second request",
    },
    "Time for each token": {
        "mean_token_ms": "mean",
        "median_token_ms": "median",
        "p95_token_ms": "p95",
        "total_tok_s": "all streams",
    },
    "Memory": {
        "idle_rss_bytes": "idle",
        "peak_rss_bytes": "peak",
        "cgroup_peak_bytes": "cgroup",
        "gpu_peak_bytes": "GPU",
    },
    "Memory, by use": {f"{key}_bytes": key for key in ("weights", "kv", "scratch", "runtime", "swap")},
    "Disk": {
        "hit_rate": "hit rate",
        "read_bytes": "read",
        "kernel_read_bytes": "by the kernel",
        "reads": "reads",
        "median_read_ms": "median",
        "p95_read_ms": "p95",
        "major_faults": "faults",
        "other_traffic_bytes": "others",
    },
}
_COMPARED = ("first_ttft_s", findings.TOKEN)
_PANELS = {
    "mean_token_ms": ("Time for each token, ms", 1),
    "first_ttft_s": ("First token, s", 1),
    "peak_rss_bytes": ("Peak memory, MiB", MIB),
}
_PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>{title}</title>
<style>
body {{ font: 15px/1.45 system-ui, sans-serif; color: #1f1f1f; max-width: 68em; margin: 2em auto; padding: 0 1em }}
table {{ display: block; overflow-x: auto; border-collapse: collapse; font-size: 13px }}
tr + tr {{ border-top: 1px solid #e5e5e5 }}
p {{ font-weight: 600; margin: 1.6em 0 0.3em }}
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
        results, checks = self._results, [(each.name, self._self_check(each)) for each in self._results]
        found = findings.changed_outputs(results)
        for outcome, sentence in {
            "pays": "Tiering pays, with the first token within 2x of the untiered baseline's and no slower after it",
            "only trades speed for room": "Tiering only trades speed for room",
        }.items():
            if names := [name for name, check in checks if check == outcome]:
                found.append(f"{sentence}: {'; '.join(names)}.")
        found += [sentence for _, sentence in findings.knees(results)]
        return [
            *found,
            *findings.ladders(results),
            *findings.conversations(results),
            *findings.cautions(self._run, results),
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
        rows = (row for result in self._results for row in result.trials)
        return Table("Trials", [{key: getattr(row, key) for key in keys} | row.figures for row in rows])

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
        found = [Section.of_lines("Findings", self.findings)] if self.findings else []
        headline = f"{self._run.name}: OUTPUT CHANGED" if self.output_changed else self._run.name
        return tables.as_text(headline, [*self._sections(), *found])

    def _repr_html_(self) -> str:
        alarm = ' style="color:#b3261e;font-weight:bold"'
        items = []
        for text in self.findings:
            style = alarm if text.startswith("OUTPUT CHANGED") else ""
            items.append(f"<li{style}>{html.escape(text)}</li>")
        head = f"<h2>{html.escape(self._run.name)}</h2><ul>{''.join(items)}</ul>"
        return head + "".join(map(plots.as_svg, self._figures())) + tables.as_html("", self._sections())

    def _baseline(self, result: Result) -> Result | None:
        return self._by_name.get(result.variant.baseline or self._results[0].name)

    def _self_check(self, result: Result) -> str | None:
        return findings.self_check(result, self._baseline(result))

    def _summary(self, result: Result, is_knee: bool) -> dict[str, Any]:
        row: dict[str, Any] = {"variant": result.name, "status": result.status, "trials": len(result.good)}
        row |= {
            name: str(value) if isinstance(value, list) else value for name, value in result.variant.changes.items()
        }
        for key in (key for columns in _TABLES.values() for key in columns):
            if spread := result.spread(key):
                row |= {key: spread.median, f"least_{key}": spread.least, f"most_{key}": spread.most}
        row |= {f"predicted_{key}": value for key, value in result.predicted.items()}
        row |= {f"{key}_versus": findings.versus(result, self._baseline(result), key) for key in _COMPARED}
        row |= result.quality.figures if result.quality else {}
        return row | {"self_check": self._self_check(result), "memory_stops_helping": is_knee}

    def _sections(self) -> Iterator[Section]:
        names = [
            each["variant"] + (" <- enough memory" if each["memory_stops_helping"] else "") for each in self.summary
        ]
        for title, keys in _TABLES.items():
            columns: dict[str, list[str]] = {}
            for key, heading in keys.items():
                columns[heading] = [_spread(key, result.spread(key)) for result in self._results]
                for extra, column in (f"predicted_{key}", "predicted"), (f"{key}_versus", "to baseline"):
                    if any(cells := [spell(key, row.get(extra)) for row in self.summary]):
                        columns[column] = cells
            if "peak_rss_bytes" in keys:
                columns["peak in"] = [
                    "/".join(sorted({str(r.peak_phase) for r in each.good})) for each in self._results
                ]
            status = ["" if result.status == "ok" else result.status for result in self._results]
            shown = {heading: cells for heading, cells in {**columns, "status": status}.items() if any(cells)}
            rows = [["", *shown], *zip(names, *shown.values(), strict=True)]
            yield Section(title, "<" + ">" * len(shown), rows, has_header=True)
        if any(result.quality for result in self._results):
            yield from Table("Quality", self.summary).sections("variant", "perplexity", "kl", "same_top_share")
        yield Section("Method", "<<", list(self._method()))

    def _method(self) -> Iterator[tuple[str, str]]:
        run, variants = self._run, self._run.variants

        def each(values: Iterator[Any]) -> str:
            return "; ".join(dict.fromkeys(map(str, values)))

        yield "trials", f"{run.repeats} of each, as fresh processes in turn; the median, ± half the range"
        yield "baseline", each(variant.baseline or variants[0].name for variant in variants)
        yield "predicted", "by the planner; its peak is that of a run that compiles and fills the context"
        yield "cache state", each(variant.conditions.get("cache") for variant in variants)
        compiled = (variant.settings.get("compile_cache", True) for variant in variants)
        yield "compiling", each("before the trials" if is_kept else "in each trial" for is_kept in compiled)
        yield "model", each(f"{s.get('model')} ({s.get('content')}) on {s.get('disk')}" for s in run.stores.values())
        free = format_size(run.available_bytes)
        yield "machine", f"{run.machine.get('cpu')}, {run.machine.get('threads')} threads, {free} free"
        yield "software", ", ".join(f"{name} {version}" for name, version in run.versions.items() if version)
        yield "began", run.started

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
