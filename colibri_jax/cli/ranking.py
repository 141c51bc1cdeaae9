"""`colibri models --rank`: the recipes by what suits a machine, as a table or as JSON."""

import argparse
import gc
import json
import logging
import shlex
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import colibri_jax.cli.run  # noqa: F401 (The plans count this process's size, which must be that of a run.)
from colibri_jax.cli.flags import configuration_of, given
from colibri_jax.notation.sizes import format_size, whole_mib
from colibri_jax.notation.tables import printable
from colibri_jax.plan.ranking import FAST_TOK_S, USABLE_TOK_S, Candidate, Ranking, rank
from colibri_jax.plan.survey import WhatIf
from colibri_jax.settings.fields import parse_fields
from colibri_jax.settings.schema import Settings

log = logging.getLogger(__name__)

WIDTH = 80
TITLES = {
    "fast": f"Fast: {FAST_TOK_S:g} tok/s or more, the largest first",
    "usable": f"Usable: {USABLE_TOK_S:g} to {FAST_TOK_S:g} tok/s, the largest first",
    "slow": f"Slow: under {USABLE_TOK_S:g} tok/s, the fastest first",
    "too-small": "Too large for this memory, the nearest first",
}
ESTIMATED, NO_ROOM = "~", "!"


def print_ranking(arguments: argparse.Namespace) -> None:
    gc.disable()  # The outlines are very many objects and no garbage, and this process ends soon.
    settings, what_ifs = configuration_of(arguments).settings, given(arguments, WhatIf)
    if settings.draft:
        log.warning("The ranking leaves out the draft, which suits only some of the models.")
    ranking = rank(replace(settings, draft=None), WhatIf(**parse_fields(WhatIf, what_ifs)), whole_process=True)
    if arguments.json:
        print(json.dumps(ranking.to_json()))
        return
    what_ifs.pop("remeasure", None)
    run_flags = _as_flags({"config": arguments.config} | given(arguments, Settings))
    next_step = _next(ranking, run_flags, _as_flags(what_ifs))
    print(_heading(ranking), *_groups(ranking), *_notes(ranking), next_step, sep="\n\n")


def _heading(ranking: Ranking) -> str:
    plan = ranking.candidates[0].plan
    gpu = f", {format_size(plan.gpu_budget_bytes)} on a GPU" if plan.gpu_budget_bytes else ""
    return _wrapped(
        f"Predicted for {format_size(plan.budget_bytes)} of memory{gpu}, {plan.threads} threads of this CPU, and a "
        f"disk that reads {format_size(ranking.disk_bytes_s)}/s and has {format_size(ranking.free_disk_bytes)} free."
    )


def _groups(ranking: Ranking) -> Iterator[str]:
    """Their columns line up with one another's."""
    tables, gpu = {}, "of GPU" if ranking.candidates[0].plan.gpu_bytes else ""
    for group, members in groupby(ranking.candidates, lambda each: each.group):
        middle = ("needs", gpu) if group == "too-small" else ("tok/s", "in memory")
        tables[group] = [("", "params", *middle, "download", "disk "), *map(_row, members)]
    widths = [max(map(len, column)) for column in zip(*(row for rows in tables.values() for row in rows), strict=True)]
    for group, rows in tables.items():
        lines = ("  ".join(["", name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) for name, *cells in rows)
        yield "\n".join([TITLES[group], *map(str.rstrip, lines)])


def _row(each: Candidate) -> tuple[str, ...]:
    if each.tok_s is None:
        middle = whole_mib(each.least_memory_bytes), whole_mib(each.plan.gpu_bytes) if each.plan.gpu_bytes else ""
    else:  # Both are cut, so that no figure claims the next group's speed, or all of the weights.
        middle = _speed(each.tok_s), f"{int(100 * each.in_memory_share)}%"
    billions = each.parameters / 1e9
    return (
        f"{each.recipe.name} {ESTIMATED if each.is_estimated else ''}",
        f"{billions:.{1 if billions < 10 else 0}f}B",
        *middle,
        format_size(each.download_bytes) if each.download_bytes else "done",
        (format_size(each.disk_bytes) if each.disk_bytes else "stored") + (" " if each.has_disk_room else NO_ROOM),
    )


def _speed(tok_s: float) -> str:
    digits = 1 if tok_s >= 1 else 2
    cut = int(tok_s * 10**digits) / 10**digits
    return f"{cut:.{digits}f}" if cut else "<0.01"


def _notes(ranking: Ranking) -> Iterator[str]:
    if ranking.refused:
        reasons = (_wrapped(f"{name}: {reason}", "  ", "    ") for name, reason in ranking.refused.items())
        yield "\n".join(["Not with these settings", *reasons])
    notes = ["disk: the free space that a first run needs, for the store and the download."]
    if not all(each.has_disk_room for each in ranking.candidates):
        notes.append(f"{NO_ROOM} The disk has too little free space. --cold-dir names another.")
    if any(each.is_estimated for each in ranking.candidates):
        notes.append(f"{ESTIMATED} Sizes estimated from a config, not read from the model's real headers.")
    if was_run := [each.recipe.name for each in ranking.candidates if each.recipe.was_run]:
        notes.append(f"Of these, only {', '.join(was_run)} have been tested with their real weights.")
    yield "\n".join(_wrapped(note, later_indent="  ") for note in (*notes, *ranking.warnings))


def _next(ranking: Ranking, run_flags: Sequence[str], what_if_flags: Sequence[str]) -> str:
    def command(*words: str) -> str:
        return printable(f"  colibri {shlex.join(words)}")

    name = (ranking.choice or ranking.candidates[0]).recipe.name
    plan = command("plan", name, *run_flags, *what_if_flags)
    if ranking.choice:
        chat = command("chat", name, *run_flags)
        return f"Next, see the plan of the first that fits the memory and the disk, or run it:\n{plan}\n{chat}"
    lacking = "disk" if ranking.candidates[0].fits else "memory"
    return f"None fits the {lacking}. Next, see what would help:\n{plan}"


def _as_flags(values: Mapping[str, Any]) -> list[str]:
    """Flags' values as they were typed."""
    words = []
    for name, value in values.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            words += [word for item in (value if isinstance(value, list) else [value]) for word in (f"--{flag}", item)]
    return words


def _wrapped(text: str, indent: str = "", later_indent: str = "") -> str:
    return textwrap.fill(
        printable(text), WIDTH, initial_indent=indent, subsequent_indent=later_indent, break_on_hyphens=False
    )
