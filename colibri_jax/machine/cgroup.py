"""The limits that Linux control groups put on this process: v1, v2, or both at once."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from colibri_jax.errors import MachineError
from colibri_jax.machine.mounts import ROOT, mounts

_NO_LIMIT = 1 << 62  # v1 spells "no limit" as the largest multiple of a page


@dataclass(frozen=True)
class Group:
    version: int
    folder: Path


@dataclass(frozen=True)
class MemoryLimit:
    group: Group
    limit_bytes: int
    used_bytes: int  # what the kernel could not take back: its caches are left out, shared memory is not

    @property
    def headroom_bytes(self) -> int:
        return max(0, self.limit_bytes - self.used_bytes)


def memory_limits(root: Path = ROOT, groups: Iterable[Group] | None = None) -> list[MemoryLimit]:
    """The limits on this process's cgroup and its ancestors. Naming the `groups` spares the search for them."""
    try:
        groups = _groups("memory", root) if groups is None else groups
        return [limit for group in groups if (limit := _memory_limit(group))]
    except (OSError, ValueError) as error:
        raise MachineError(f"Cannot read the cgroup's memory limit: {error}.") from error


def cpu_quota(root: Path = ROOT) -> float | None:
    """How many processors' worth of time the tightest of this process's cgroups allows."""
    try:
        return min((quota for group in _groups("cpu", root) if (quota := _cpu_quota(group))), default=None)
    except (OSError, ValueError) as error:
        raise MachineError(f"Cannot read the cgroup's CPU quota: {error}.") from error


def own_group(controller: str, root: Path = ROOT) -> Group | None:
    """Where both versions are mounted, a controller that v1 has is not in v2."""
    return min(_groups(controller, root), key=lambda group: group.version, default=None)


def _memory_limit(group: Group) -> MemoryLimit | None:
    stat = dict(line.split() for line in _read(group.folder / "memory.stat").splitlines())
    if group.version == 1:
        # The hierarchical limit also covers ancestors that a container cannot see.
        limits = [_read(group.folder / "memory.limit_in_bytes"), stat.get("hierarchical_memory_limit", "")]
        usage, prefix = "memory.usage_in_bytes", "total_"
    else:
        # Past memory.high nothing is killed, but the process is throttled to a crawl.
        limits = [_read(group.folder / "memory.max"), _read(group.folder / "memory.high")]
        usage, prefix = "memory.current", ""
    limit_bytes = min((int(limit) for limit in limits if limit not in ("", "max")), default=_NO_LIMIT)
    if limit_bytes >= _NO_LIMIT:
        return None
    # Unlike the "cache" and "file" counters, the two lists hold neither shared memory nor locked pages. The slab is
    # cached inodes and directory entries, which only v2 tells from the rest of the kernel's memory.
    cache_bytes = sum(int(stat.get(prefix + name, 0)) for name in ("active_file", "inactive_file", "slab_reclaimable"))
    return MemoryLimit(group, limit_bytes, max(0, int((group.folder / usage).read_text()) - cache_bytes))


def _cpu_quota(group: Group) -> float | None:
    if group.version == 1:
        quota, period = _read(group.folder / "cpu.cfs_quota_us"), _read(group.folder / "cpu.cfs_period_us")
    else:
        quota, _, period = _read(group.folder / "cpu.max").partition(" ")
    return None if quota in ("", "-1", "max") else int(quota) / int(period)


def _groups(controller: str, root: Path) -> Iterator[Group]:
    """This process's cgroup for `controller`, and every ancestor that is mounted."""
    paths: dict[int, PurePosixPath] = {}  # This process's cgroup, by cgroup version.
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths[1 if controllers else 2] = PurePosixPath(path)
    for mount in mounts(root):
        version = {"cgroup": 1, "cgroup2": 2}.get(mount.filesystem, 0)
        if version not in paths or (version == 1 and controller not in mount.options):
            continue
        # A container may mount only its own part of the hierarchy, while /proc gives the path on the host.
        if paths[version].is_relative_to(mount.subtree):
            below = paths[version].relative_to(mount.subtree)
            for step in (below, *below.parents):
                yield Group(version, root / mount.point.relative_to("/") / step)


def _read(path: Path) -> str:
    """A file is absent where its controller is off, which is the same as no limit."""
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except FileNotFoundError:
        return ""
