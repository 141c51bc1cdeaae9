"""Start a trial in a fresh process and a stated cache state. However it ends, that is a result."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from colibri_jax.errors import MachineError
from colibri_jax.lab.ablations.run_folder import Row
from colibri_jax.lab.ablations.trial import Job
from colibri_jax.machine.confine import confined
from colibri_jax.machine.disk import disk_traffic_bytes
from colibri_jax.notation.sizes import MIB, format_size
from colibri_jax.store.files import forget_tree


def cgroup_fault() -> str | None:
    try:
        with confined(None):
            return None
    except MachineError as error:
        return str(error)


def launch(job: Job, code: Sequence[Path], timeout_s: float) -> Row:
    """The user's own classes are looked for in the first folder of `code`, then as usual, then in the others."""
    store = Path(job.store)
    if job.is_timed:
        for folder in map(Path, filter(None, (job.store, job.settings.get("draft")))):
            if job.conditions.cache == "cold":
                forget_tree(folder)
            else:
                _read_tree(folder)
    before = disk_traffic_bytes(store)
    row = _run(job, code, timeout_s)
    if "own_traffic_bytes" in row.figures:
        own, after = row.figures.pop("own_traffic_bytes") or 0, disk_traffic_bytes(store)
        row.figures["other_traffic_bytes"] = None if before is None or after is None else max(after - before - own, 0)
    return row


def _run(job: Job, code: Sequence[Path], timeout_s: float) -> Row:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("COLIBRI_")}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, [*code[:1], *(entry or "." for entry in sys.path), *code[1:]]))
    limit = job.conditions.memory_limit if job.is_confined else None
    with tempfile.TemporaryDirectory() as folder, ExitStack() as closing:
        prefix = closing.enter_context(confined(limit)) if job.is_confined else []
        files = Path(folder, "job.json"), Path(folder, "row.json")
        files[0].write_bytes(msgspec.json.encode(replace(job, launched_at=time.time())))
        command = [*prefix, sys.executable, "-P", "-m", "colibri_jax.cli.trial", *map(str, files)]
        pipes: Any = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        done = closing.enter_context(subprocess.Popen(command, env=environment, **pipes))
        closing.callback(done.wait)  # Its cgroup can go only after it. `subprocess.run` does not wait after Ctrl-C.
        closing.callback(done.kill)
        try:
            errors = done.communicate(timeout=timeout_s)[1].decode(errors="replace").strip()[-2000:]
        except subprocess.TimeoutExpired:
            return Row(status="timeout", message=f"It was stopped after {timeout_s:g} s, which timeout_s sets.")
        if done.returncode == -signal.SIGINT:
            raise KeyboardInterrupt
        if done.returncode < 0:
            under = f", under a limit of {format_size(limit)}" if limit else ""
            return Row(
                status="killed", message=f"Signal {-done.returncode} ({signal.strsignal(-done.returncode)}){under}."
            )
        if done.returncode or not files[1].is_file():
            return Row(status="failed", message=errors)
        row = msgspec.json.decode(files[1].read_bytes(), type=Row)
        return replace(row, message=row.message or errors)


def _read_tree(folder: Path) -> None:
    buffer = bytearray(8 * MIB)
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
