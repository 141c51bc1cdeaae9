"""The disk under a path, and the page cache over it."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import psutil

from colibri_jax.errors import MachineError
from colibri_jax.machine.mounts import ROOT, mounts


@dataclass(frozen=True)
class Disk:
    device: str
    filesystem: str
    mount_point: Path
    free_bytes: int  # what a user other than root may still write


def nearest_folder(path: Path | str) -> Path:
    """`path` if it exists, or else the closest folder above it that does."""
    real = Path(os.path.realpath(path))
    return next(place for place in (real, *real.parents) if place.exists())


def describe_disk(path: Path | str, root: Path = ROOT) -> Disk:
    """The disk that holds `path`, or would hold it once created."""
    try:
        existing = nearest_folder(path)
        free_bytes = shutil.disk_usage(existing).free
    except OSError as error:
        raise MachineError(f"Cannot examine the disk under {path}: {error.strerror}. Choose another folder.") from error
    disks = [Disk(mount.device, mount.filesystem, Path(mount.point), free_bytes) for mount in mounts(root)] or [
        Disk(part.device, part.fstype, Path(part.mountpoint), free_bytes) for part in psutil.disk_partitions(all=True)
    ]
    # The deepest mount point wins, and the latest among equals. Inside a chroot there may be none.
    above = [disk for disk in reversed(disks) if existing.is_relative_to(disk.mount_point)]
    unknown = Disk("unknown", "unknown", Path(existing.anchor), free_bytes)
    return max(above, key=lambda disk: len(disk.mount_point.parts), default=unknown)


def drop_cached(fd: int, offset: int = 0, length: int = 0) -> None:
    """Evict a range of a file from the page cache; length 0 means to the end. Dirty pages stay: sync them first."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(fd, offset, length, os.POSIX_FADV_DONTNEED)


def process_read_bytes() -> int | None:
    """What this process has had from disks, by the kernel's count. None where the system does not tell."""
    try:
        return psutil.Process().io_counters().read_bytes
    except (AttributeError, OSError, ValueError, RuntimeError, psutil.Error):
        return None


def disk_traffic_bytes(path: Path, root: Path = ROOT) -> int | None:
    """What all programs have read from and written to the disk under `path`. None if it is no block device."""
    try:
        device = path.stat().st_dev
        counts = (root / f"sys/dev/block/{os.major(device)}:{os.minor(device)}/stat").read_text().split()
    except OSError:
        return None
    return 512 * (int(counts[2]) + int(counts[6]))  # The kernel counts sectors of this size on every device.


def user_cache_dir() -> Path:
    return _user_dir("XDG_CACHE_HOME", ".cache")


def user_state_dir() -> Path:
    return _user_dir("XDG_STATE_HOME", ".local/state")


def _user_dir(variable: str, default: str) -> Path:
    base = Path(os.environ.get(variable, ""))
    # The XDG specification has an empty or relative value ignored.
    return (base if base.is_absolute() else Path.home() / default) / "colibri_jax"
