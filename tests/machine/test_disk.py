import os
from pathlib import Path

import psutil
import pytest

from colibri_jax.errors import MachineError
from colibri_jax.machine.disk import describe_disk, drop_cached, user_cache_dir
from colibri_jax.notation.sizes import GIB, MIB


def test_a_path_yet_to_be_made_is_on_its_parents_disk(tmp_path):
    disk = describe_disk(tmp_path / "not" / "yet")
    assert disk.mount_point.stat().st_dev == tmp_path.stat().st_dev
    assert (disk.device, disk.filesystem) in {(part.device, part.fstype) for part in psutil.disk_partitions(all=True)}
    assert disk.free_bytes == pytest.approx(psutil.disk_usage(str(tmp_path)).free, abs=GIB)


def test_the_deepest_and_latest_mount_behind_a_link_holds_the_path(fake_machine, tmp_path):
    cold = tmp_path.resolve() / "cold"
    cold.mkdir()
    (tmp_path / "link").symlink_to(cold)
    points = {"btrfs": cold, "xfs": cold, "ext4": "/", "nfs": str(cold)[:-1]}
    root = fake_machine({}, mounts=[("/", point, filesystem, "rw") for filesystem, point in points.items()])
    disk = describe_disk(tmp_path / "link" / "store", root)
    assert (disk.device, disk.filesystem, disk.mount_point) == ("/dev/disk1", "xfs", cold)


def test_an_impossible_path_is_an_error(tmp_path):
    with pytest.raises(MachineError, match="too long"):
        describe_disk(tmp_path / ("x" * 5000))


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="the system cannot drop pages")
def test_only_the_dropped_range_is_read_from_disk_again(tmp_path):
    if describe_disk(tmp_path).filesystem not in ("ext4", "xfs"):
        pytest.skip("needs a file system whose reads the kernel counts byte for byte")
    with (tmp_path / "file").open("w+b", buffering=0) as file:
        file.write(os.urandom(16 * MIB))
        os.fsync(file.fileno())
        drop_cached(file.fileno(), 8 * MIB, 4 * MIB)
        before = psutil.Process().io_counters().read_bytes
        os.pread(file.fileno(), 16 * MIB, 0)
        assert psutil.Process().io_counters().read_bytes - before == pytest.approx(4 * MIB, abs=MIB)


@pytest.mark.parametrize(("xdg", "base"), [("/fast", "/fast"), ("", "/home/a/.cache"), ("here", "/home/a/.cache")])
def test_the_cache_folder_follows_xdg(monkeypatch, xdg, base):
    monkeypatch.setenv("HOME", "/home/a")
    monkeypatch.setenv("XDG_CACHE_HOME", xdg)
    assert user_cache_dir() == Path(base, "colibri_jax")
