"""What a trace says about tiering."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from colibri_jax.lab.traces import trace_figures
from colibri_jax.lab.traces.evidence import verdict_on
from colibri_jax.lab.traces.replay import Replay, replay
from colibri_jax.lab.traces.trace_figures import Figures
from colibri_jax.lab.traces.trace_file import ROLES, STAGES, TraceFile, read_trace_file
from colibri_jax.lab.verdict import Outcome, Verdict
from colibri_jax.notation import tables
from colibri_jax.notation.tables import Section, Table, spell
from colibri_jax.settings.fields import expand, folder
from colibri_jax.settings.schema import Plugin

DISK_BOUND_SHARE = 1 / 3  # Of the time, spent waiting. From here on a faster disk is worth naming.
WORST_LAYERS = 3
# A layer got worse if its hit rate fell by this much, or if its wait for each use grew by both of these.
WORSE_HIT_RATE, WORSE_WAIT_FACTOR, WORSE_WAIT_MS = 0.05, 1.5, 0.1

_MEASURE = "Measure it: `colibri ablate` runs these settings against an untiered baseline."
_TIME_IT = "Measure it: time the same texts with --no-tiering."
_SHOWN = "uses hit_rate read_bytes reads_per_cold_block reread_share wait_ms prefill_disk_share decode_disk_share"
_ORIGINS = {
    "engine_cache_bytes": "used from the engine's own memory",
    "real_disk_bytes": "read from the disk",
    "page_cache_bytes": "read from the page cache: traced, and not counted by the kernel",
    "unused_guess_bytes": "of those two were unused prefetches",
    "untraced_bytes": "counted by the kernel, and no block: libraries, compiled functions",
}


def read_trace(path: str | os.PathLike[str]) -> "Trace":
    """Open what `trace=` or `--trace` wrote, or any JSON Lines with the five basic keys."""
    return Trace(read_trace_file(expand(folder(path))))


class Trace:
    """Prints as tables, in a terminal and in a notebook."""

    def __init__(self, file: TraceFile) -> None:
        self._file = file

    @cached_property
    def layers(self) -> Table:
        return Table("Layers", trace_figures.by_layer(self._file))

    @cached_property
    def requests(self) -> Table:
        return Table("Requests", trace_figures.by_request(self._file))

    @cached_property
    def total(self) -> Figures:
        return trace_figures.in_all(self._file)

    @property
    def worst_layers(self) -> list[str]:
        """The layers whose reads stalled compute longest."""
        cold = [layer for layer in self.layers if layer["disk_reads"]]
        cold.sort(key=lambda layer: (-layer["wait_ms"], layer["hit_rate"]))
        return [layer["name"] for layer in cold[:WORST_LAYERS]]

    @property
    def verdict(self) -> str:
        """`necessary`, `paying`, `not-paying`, `uncertain` or `resident`."""
        return self._judged.outcome.word

    @property
    def reason(self) -> str:
        return self._judged.reason

    @property
    def next_steps(self) -> list[str]:
        lost = self._judged.evidence.lost_share
        steps = self._judged.remedies(is_disk_bound=lost is not None and lost.least >= DISK_BOUND_SHARE)
        is_encoder = any(request.start.is_encoder for request in self._file.requests)
        return [_TIME_IT if is_encoder else _MEASURE, *steps] if self._judged.outcome is Outcome.UNCERTAIN else steps

    def compare(self, later: "Trace") -> Table:
        """The layers that are worse in `later`, by the wait that they have gained."""
        before, worse = {layer["layer"]: layer for layer in self.layers}, []
        for new in later.layers:
            if old := before.get(new["layer"]):
                was, now = (each["wait_ms"] / each["uses"] for each in (old, new))
                is_slower = now > max(WORSE_WAIT_FACTOR * was, was + WORSE_WAIT_MS)
                if is_slower or old["hit_rate"] - new["hit_rate"] >= WORSE_HIT_RATE:
                    rates = {"earlier_hit_rate": old["hit_rate"], "later_hit_rate": new["hit_rate"]}
                    waits = {"earlier_wait_per_use_ms": was, "later_wait_per_use_ms": now}
                    worse.append((was - now, {"name": new["name"], "layer": new["layer"], **rates, **waits}))
        return Table("Layers that got worse", [row for _, row in sorted(worse, key=lambda pair: pair[0])])

    def replay(self, policies: Iterable[Plugin] = (), sizes: Sequence[int | str] = ()) -> Replay:
        """The hit rate of the built-in policies, of these, and of Belady's, at sizes such as `1G` or `25%`."""
        return replay(self._file, policies, sizes)

    def to_pandas(self) -> Any:
        """A row for each use of a block."""
        uses = self._file.uses
        frame = tables.data_frame(uses).drop(columns=["decode", "disk"])
        for name in "expert", "block", "token", "bytes":
            frame[name] = frame[name].astype("Int64").mask(uses[name] < 0)
        return frame.assign(
            req=np.array([request.name for request in self._file.requests], object)[uses["req"]],
            role=np.array(ROLES, object)[uses["role"]],
            stage=np.array(STAGES, object)[uses["decode"].astype(int)],
            source=np.array(["resident", "disk"], object)[uses["disk"].astype(int)],
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "model": self._file.start.model,
            "prefer_cached": self._file.start.prefer_cached or 0.0,
            **{key: getattr(self, key) for key in ("verdict", "reason", "next_steps", "worst_layers", "total")},
            **self._judged.figures,
            "origins": trace_figures.origins(self._file),
            "events": self._file.events,
            "skipped_lines": self._file.skipped_lines,
            "layers": list(self.layers),
            "requests": list(self.requests),
        }

    def __repr__(self) -> str:
        return tables.as_text(self._headline, self._sections())

    def _repr_html_(self) -> str:
        return tables.as_html(self._headline, self._sections())

    @cached_property
    def _judged(self) -> Verdict:
        return verdict_on(self._file)

    @property
    def _headline(self) -> str:
        start = self._file.start
        trade = f", with prefer_cached = {start.prefer_cached:g}" if start.prefer_cached else ""
        is_of_several = self._file.requests[0].start is not self._file.requests[-1].start
        scope = ", in the last of its runs" if is_of_several else ""
        return f"{start.model or self._file.path.name}{trade}{scope}: {self._judged.outcome.headline}"

    def _sections(self) -> Iterator[Section]:
        yield Section.of_lines("Why", self._judged.sentences)
        if self.next_steps:
            yield Section.of_lines("Next steps", self.next_steps)
        yield Section("Waiting for the disk", "<<", list(self._waits()))
        if origins := trace_figures.origins(self._file):
            yield Section("Bytes", "><", [(spell(key, origins[key]), about) for key, about in _ORIGINS.items()])
        yield from self.layers.sections("name", *_SHOWN.split())
        yield from self.requests.sections("req", *_SHOWN.split())

    def _waits(self) -> Iterator[tuple[str, str]]:
        for stage in STAGES:
            share, wait = self.total[f"{stage}_disk_share"], spell("wait_ms", self.total[f"{stage}_wait_ms"])
            yield (
                stage,
                f"{wait}, {'of a time that the trace does not give' if share is None else f'{share:.0%} of it'}",
            )
        yield "misses", f"{1 - self.total['hit_rate']:.0%} of {self.total['uses']} uses went to disk"
        if self.worst_layers:
            yield "worst", ", ".join(self.worst_layers)
