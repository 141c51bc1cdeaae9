"""Run a command in a cgroup of its own, which counts its memory and may limit it, page cache included."""

import os
import secrets
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from colibri_jax.errors import MachineError
from colibri_jax.machine.cgroup import own_group

WORKERS_END_S = 5.0

_LIMIT_FILES = {1: "memory.limit_in_bytes", 2: "memory.max"}
_PEAK_FILES = {1: "memory.max_usage_in_bytes", 2: "memory.peak"}


@contextmanager
def confined(limit_bytes: int | None) -> Iterator[list[str]]:
    """The words to put before a command. Raises a MachineError where no cgroup can be made."""
    with ExitStack() as closing:
        try:
            prefix = _child_group(limit_bytes, closing)
        except OSError as error:
            prefix = _scope(limit_bytes, error)
        yield prefix


def group_peak_bytes() -> int | None:
    """The most that this process's cgroup has held."""
    with suppress(OSError, ValueError):
        if group := own_group("memory"):
            return int((group.folder / _PEAK_FILES[group.version]).read_text())
    return None


def _child_group(limit_bytes: int | None, closing: ExitStack) -> list[str]:
    if not (parent := own_group("memory")):
        raise FileNotFoundError(0, "there is no memory controller")
    folder = parent.folder / f"colibri-{os.getpid()}-{secrets.token_hex(2)}"
    folder.mkdir()
    closing.callback(_remove_group, folder)
    limit_file = folder / _LIMIT_FILES[parent.version]
    if not limit_file.exists():
        raise FileNotFoundError(0, "the memory controller is not delegated")
    if limit_bytes is not None:
        limit_file.write_text(str(limit_bytes))
        for name, value in ("memory.memsw.limit_in_bytes", limit_bytes), ("memory.swap.max", 0):
            with suppress(OSError):  # These exist only where swap is counted.
                (folder / name).write_text(str(value))
    return ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(folder / "cgroup.procs")]


def _remove_group(folder: Path) -> None:
    """The workers of a command that was killed end a little after it."""
    deadline = time.monotonic() + WORKERS_END_S
    while (folder / "cgroup.procs").read_text() and time.monotonic() < deadline:
        time.sleep(0.01)
    folder.rmdir()


def _scope(limit_bytes: int | None, cause: OSError) -> list[str]:
    """Without root, systemd makes one. It accepts a limit that it cannot enforce, so a trial scope is looked at."""
    limit = "infinity" if limit_bytes is None else limit_bytes
    prefix = ["systemd-run", "--quiet", "--user", "--scope", f"-pMemoryMax={limit}", "-pMemorySwapMax=0"]
    look = ["sh", "-c", 'test -e "/sys/fs/cgroup$(sed -n s/^0:://p /proc/self/cgroup)/memory.max"']
    with suppress(OSError, subprocess.SubprocessError):
        subprocess.run([*prefix, *look], check=True, capture_output=True, timeout=10)
        return prefix
    raise MachineError(f"No cgroup can be made here ({cause.strerror}). That takes root, or systemd on cgroup v2.")
