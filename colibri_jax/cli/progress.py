"""Show long work on standard error: a bar on a terminal, and a line now and then anywhere else."""

import logging
import sys
import time
from typing import TYPE_CHECKING, Self

from colibri_jax.notation.sizes import format_size

if TYPE_CHECKING:
    import rich.progress

log = logging.getLogger(__name__)

BAR_AFTER_S = 0.5
LINE_EVERY_S = 5.0
_UNITS = {"prefill": "tokens", "denoise": "steps", "decode": "rows"}  # The other stages count bytes.


class ProgressDisplay:
    """A `Progress`. Work that ends quickly shows nothing."""

    def __init__(self) -> None:
        self._stage, self._shown_at = "", 0.0
        self._bar: rich.progress.Progress | None = None

    def __call__(self, stage: str, done: int, total: int) -> None:
        now = time.monotonic()
        if stage != self._stage or done >= total:
            self.clear()
            self._stage, self._shown_at = stage if done < total else "", now
            return
        unit = _UNITS.get(stage)
        amounts = f"{done} of {total} {unit}" if unit else f"{format_size(done)} of {format_size(total)}"
        if not sys.stderr.isatty():
            if now - self._shown_at >= LINE_EVERY_S or stage == "denoise":
                self._shown_at = now
                log.info("%s: %s", stage, amounts)
        elif now - self._shown_at >= BAR_AFTER_S and log.isEnabledFor(logging.INFO):
            self._bar = self._bar or _start_bar(stage)
            self._bar.update(self._bar.task_ids[0], completed=done, total=total, amounts=amounts)

    def clear(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar, self._stage = None, ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.clear()


def _start_bar(stage: str) -> "rich.progress.Progress":
    from rich import console, progress  # Only slow work pays for the import.

    columns = "{task.description}", progress.BarColumn(), "{task.fields[amounts]}", progress.TimeRemainingColumn()
    bar = progress.Progress(
        *columns, console=console.Console(stderr=True), transient=True, redirect_stdout=False, refresh_per_second=4
    )
    bar.add_task(stage, amounts="")
    bar.start()
    return bar
