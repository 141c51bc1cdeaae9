import pytest


@pytest.fixture
def fake_machine(tmp_path):
    """Builds /proc and /sys under a folder. A mount is (subtree, mount point, file system, options)."""

    def build(files, cgroup="", mounts=()):
        mountinfo = "".join(
            f"{30 + n} 1 0:{n} {subtree} {point} rw shared:{n} - {filesystem} /dev/disk{n} {options}\n"
            for n, (subtree, point, filesystem, options) in enumerate(mounts)
        )
        base = {
            "proc/meminfo": "MemTotal:       67108864 kB\nMemFree:  1024 kB\nMemAvailable:   16777216 kB\n",
            "proc/self/cgroup": cgroup,
            "proc/self/mountinfo": mountinfo,
        }
        for name, content in (base | files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(content))
        return tmp_path

    return build
