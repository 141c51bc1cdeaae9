"""How many threads are worth running."""

import os
import platform
import re
from pathlib import Path

import psutil

from colibri_jax.machine.cgroup import cpu_quota
from colibri_jax.machine.mounts import ROOT


def thread_count(root: Path = ROOT) -> int:
    """One thread per physical core that this process may use, within its cgroup's quota."""
    if hasattr(os, "sched_getaffinity"):
        cores = len({_core_of(cpu, root) for cpu in os.sched_getaffinity(0)})
    else:
        cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    quota = cpu_quota(root)
    # Round down: threads that overdraw the quota are all stopped together until the next period.
    return max(1, cores if quota is None else min(cores, int(quota)))


def cpu_name(root: Path = ROOT) -> str:
    """Enough to tell one kind of processor from another."""
    return _cpu_info("model name|cpu family|model|CPU part", root) or f"{platform.node()} {platform.machine()}"


def cpu_features(root: Path = ROOT) -> str:
    """Virtual machines offer different instructions under one name."""
    return _cpu_info("flags|Features", root)


def _cpu_info(keys: str, root: Path) -> str:
    try:
        first = (root / "proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        return ""
    return " ".join(re.findall(rf"^(?:{keys})\s*: (.*)", first, re.MULTILINE))


def _core_of(cpu: int, root: Path) -> str:
    """A name that the hardware threads of one core share. Where the topology is hidden, each is its own core."""
    try:
        return (root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text().strip()
    except OSError:
        return str(cpu)
