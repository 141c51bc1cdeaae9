"""How much memory is free, and how much this process holds."""

import ctypes
import functools
import gc
import mmap
import re
import resource
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from colibri_jax.errors import MachineError
from colibri_jax.machine.cgroup import Group, memory_limits
from colibri_jax.machine.mounts import ROOT
from colibri_jax.notation.sizes import KIB, format_size, round_up


@dataclass(frozen=True)
class Available:
    nbytes: int
    origin: str  # for the log: "MemAvailable", "cgroup v1 limit of 3.00 GiB"


def available_memory(root: Path = ROOT) -> Available:
    """What this process could allocate on top of what it holds, without swapping or being killed. Never zero."""
    if (available := headroom(root)).nbytes <= 0:
        raise MachineError(f"No memory is free, going by {available.origin}. Free some.")
    return available


def headroom(root: Path = ROOT, groups: Iterable[Group] | None = None) -> Available:
    """`available_memory` for a running model: here zero is a valid answer, and no error."""
    if sys.platform == "linux":
        arc_bytes = _shrinkable_arc_bytes(root)
        origin = "MemAvailable and ZFS's ARC" if arc_bytes else "MemAvailable"
        available = Available(proc_bytes(root / "proc/meminfo", "MemAvailable") + arc_bytes, origin)
    else:
        available = Available(psutil.virtual_memory().available, "available system memory")
    limit = min(memory_limits(root, groups), key=lambda limit: limit.headroom_bytes, default=None)
    if limit and limit.headroom_bytes < available.nbytes:
        origin = f"cgroup v{limit.group.version} limit of {format_size(limit.limit_bytes)}"
        available = Available(limit.headroom_bytes, origin)
    return available


def _shrinkable_arc_bytes(root: Path) -> int:
    """ZFS keeps its cache outside the page cache, so MemAvailable lacks it. It gives way down to `c_min`."""
    try:
        text = (root / "proc/spl/kstat/zfs/arcstats").read_text()
    except OSError:
        return 0
    counters = dict(re.findall(r"^(size|c_min)\s+\d+\s+(\d+)$", text, re.MULTILINE))  # Name, type and value.
    return max(int(counters["size"]) - int(counters["c_min"]), 0) if len(counters) == 2 else 0


def rss_bytes(root: Path = ROOT) -> int:
    if sys.platform == "linux":
        return proc_bytes(root / "proc/self/status", "VmRSS")
    if not (nbytes := psutil.Process().memory_info().rss):
        raise MachineError("The system says that this process holds no memory, so a budget cannot be kept here.")
    return nbytes


def anonymous_rss_bytes(root: Path = ROOT) -> int:
    """The part of RSS that no file backs, and so `available_memory` has already left out. Off Linux, all of RSS."""
    if sys.platform == "linux":
        return proc_bytes(root / "proc/self/status", "RssAnon")
    return rss_bytes()


def peak_rss_bytes(root: Path = ROOT) -> int:
    if sys.platform == "linux":
        # Not ru_maxrss: it survives exec, so the child of a large process would report its parent's peak.
        return proc_bytes(root / "proc/self/status", "VmHWM")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else KIB)


def swapped_bytes(root: Path = ROOT) -> int | None:
    """How much of this process is in swap. None where the system does not tell."""
    try:
        return proc_bytes(root / "proc/self/status", "VmSwap")
    except MachineError:
        return None


@contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes very many objects and no cycles. Python's collector would walk them again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def trim_heap() -> None:
    """Hand freed heap pages back to the system. Only glibc keeps them, and only it has the call."""
    if trim := _malloc_trim():
        trim(ctypes.c_size_t(0))


@functools.cache
def _malloc_trim() -> Callable[[ctypes.c_size_t], int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None)


def discard_memory(address: int, nbytes: int) -> bool:
    """Hand the whole pages within a span of private memory back to the system. They then read as zeros.

    False if the system keeps them: it does if they are locked, and only Linux promises not to.
    """
    if sys.platform != "linux":
        return False
    start, stop = round_up(address, mmap.PAGESIZE), (address + nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    return start >= stop or not _madvise()(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)


@functools.cache
def _madvise() -> Callable[[ctypes.c_void_p, ctypes.c_size_t, int], int]:
    return ctypes.CDLL(None).madvise


def proc_bytes(path: Path, key: str) -> int:
    try:
        match = re.search(rf"^{key}:\s*(\d+) kB$", path.read_text(errors="replace"), re.MULTILINE)
    except OSError as error:
        raise MachineError(f"Cannot read {key} from {path}: {error.strerror}. Is /proc mounted?") from error
    if not match:
        raise MachineError(f"{path} does not give {key}. Measuring memory needs Linux 4.5 or later.")
    return int(match[1]) * KIB
