import contextlib
import platform
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from colibri_jax.errors import MachineError
from colibri_jax.machine.address_space import mapping_limits
from colibri_jax.machine.memory import Available, available_memory, rss_bytes, swapped_bytes
from colibri_jax.notation.sizes import GIB, MIB

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

V1 = ("/", "/cg/memory", "cgroup", "rw,memory")
V2 = ("/", "/cg", "cgroup2", "rw")
V1_UNLIMITED = 9223372036854771712


def v1(folder, limit, used, stat=""):
    files = {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stat}
    return {f"{folder}/{name}": content for name, content in files.items()}


def v2(folder, limit, used, stat="", high="max"):
    files = {"memory.max": limit, "memory.high": high, "memory.current": used, "memory.stat": stat}
    return {f"{folder}/{name}": content for name, content in files.items()}


@pytest.mark.parametrize(
    ("files", "cgroup", "mounts"),
    [
        ({}, "", []),
        (v1("cg/memory/a", V1_UNLIMITED, GIB), "4:memory:/a", [V1]),
        (v2("cg/a", "max", GIB), "0::/a", [V2]),
        (v2("cg/a", 32 * GIB, GIB), "0::/a", [V2]),
        (v2("cg/other", GIB, 0), "0::/a", [V2]),
    ],
    ids=["no cgroups", "v1 unlimited", "v2 unlimited", "a looser limit", "a sibling's limit"],
)
def test_mem_available_counts_when_no_cgroup_is_tighter(fake_machine, files, cgroup, mounts):
    assert available_memory(fake_machine(files, cgroup, mounts)) == Available(16 * GIB, "MemAvailable")


@pytest.mark.parametrize(
    ("version", "group", "top", "cgroup", "mount"),
    [(1, v1, "cg/memory", "4:memory:/a/b/c", V1), (2, v2, "cg", "0::/a/b/c", V2)],
)
def test_the_ancestor_with_least_headroom_counts(fake_machine, version, group, top, cgroup, mount):
    files = group(f"{top}/a", 8 * GIB, GIB * 15 // 2) | group(f"{top}/a/b", 2 * GIB, 0) | group(f"{top}/a/b/c", GIB, 0)
    expected = Available(GIB // 2, f"cgroup v{version} limit of 8.00 GiB")
    assert available_memory(fake_machine(files, cgroup, [mount])) == expected


@pytest.mark.parametrize(
    ("group", "top", "cgroup", "mount", "prefix", "cache"),
    [(v1, "cg/memory", "4:memory:/", V1, "total_", "cache"), (v2, "cg", "0::/", V2, "", "file")],
)
def test_page_cache_is_free_but_shared_memory_is_not(fake_machine, group, top, cgroup, mount, prefix, cache):
    counters = {cache: 700, "shmem": 200, "active_file": 100, "inactive_file": 400}
    stat = "".join(f"{prefix}{name} {mib * MIB}\n" for name, mib in counters.items())
    root = fake_machine(group(top, 1000 * MIB, 1000 * MIB, stat), cgroup, [mount])
    assert available_memory(root).nbytes == 500 * MIB


def test_memory_high_is_a_limit(fake_machine):
    root = fake_machine(v2("cg/a", 8 * GIB, GIB, high=3 * GIB), "0::/a", [V2])
    assert available_memory(root) == Available(2 * GIB, "cgroup v2 limit of 3.00 GiB")


def test_a_hybrid_machine_takes_the_limit_from_v1(fake_machine):
    mounts = [("/", "/cg/unified", "cgroup2", "rw"), ("/", "/cg/cpu", "cgroup", "rw,cpu"), V1]
    root = fake_machine(v1("cg/memory/m", 3 * GIB, GIB), "4:memory:/m\n1:cpu:/c\n0::/u\n", mounts)
    assert available_memory(root) == Available(2 * GIB, "cgroup v1 limit of 3.00 GiB")


def test_a_container_that_mounts_only_its_own_cgroup_finds_its_limit(fake_machine):
    files = v1("c g", 3 * GIB, 0) | v1("c g/job", 2 * GIB, 0)
    root = fake_machine(files, "4:memory:/docker/ab:c/job", [("/docker/ab:c", r"/c\040g", "cgroup", "rw,memory")])
    assert available_memory(root).nbytes == 2 * GIB


def test_a_v1_limit_on_an_ancestor_that_is_not_mounted_counts(fake_machine):
    files = v1("cg", V1_UNLIMITED, GIB, f"hierarchical_memory_limit {3 * GIB}\n")
    root = fake_machine(files, "4:memory:/pod/box", [("/pod/box", "/cg", "cgroup", "rw,memory")])
    assert available_memory(root).nbytes == 2 * GIB


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"proc/meminfo": "MemAvailable: 0 kB\n"}, "No memory is free"),
        ({"proc/meminfo": "MemTotal: 5 kB\n"}, "does not give MemAvailable"),
        (v2("cg", GIB, 2 * GIB), "No memory is free.*cgroup v2"),
        (v2("cg", "plenty", 0), "plenty"),
        ({"cg/memory.max": GIB}, "memory.current"),
    ],
)
def test_a_failed_or_empty_probe_is_an_error(fake_machine, files, message):
    with pytest.raises(MachineError, match=message):
        available_memory(fake_machine(files, "0::/", [V2]))


def test_this_machine_agrees_with_psutil():
    assert 0 < available_memory().nbytes < psutil.virtual_memory().total
    assert rss_bytes() == pytest.approx(psutil.Process().memory_info().rss, abs=8 * MIB)


def mib_printed_by(code):
    prelude = "from colibri_jax.machine.memory import *\n"
    output = subprocess.run([sys.executable, "-c", prelude + code], capture_output=True, check=True).stdout
    return [int(number) / MIB for number in output.split()]


def test_the_peak_remembers_freed_memory_but_not_the_parent():
    ballast = b"x" * (128 * MIB)
    before, after, now = mib_printed_by(
        "print(peak_rss_bytes()); n = 64 << 20; b'x' * n; print(peak_rss_bytes(), rss_bytes())"
    )
    assert before < len(ballast) / MIB
    assert after - now == pytest.approx(64, abs=8)


def test_a_mapped_file_is_resident_but_not_anonymous(tmp_path):
    (tmp_path / "file").write_bytes(bytes(32 * MIB))
    rss, anonymous, rss_after, anonymous_after = mib_printed_by(
        f"import mmap; file = open({str(tmp_path / 'file')!r}); print(rss_bytes(), anonymous_rss_bytes())\n"
        "view = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ); view.find(b'x'); own = b'x' * (16 << 20)\n"
        "print(rss_bytes(), anonymous_rss_bytes())"
    )
    assert (rss_after - rss, anonymous_after - anonymous) == pytest.approx((48, 16), abs=4)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has malloc_trim")
def test_trimming_returns_the_holes_in_the_heap():
    before, after = mib_printed_by(
        "chunks = [b'x' * 65536 for _ in range(1024)]; kept = chunks[::32]; del chunks\n"
        "print(rss_bytes()); trim_heap(); print(rss_bytes())"
    )
    assert before - after > 48


@pytest.mark.parametrize("free", [3 * GIB, 0])
def test_macos_gives_psutils_figure_or_an_error(monkeypatch, tmp_path, free):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=free))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: SimpleNamespace(rss=free))
    assert swapped_bytes(tmp_path) is None
    for probe in (lambda: available_memory(tmp_path).nbytes, lambda: rss_bytes(tmp_path)):
        with pytest.raises(MachineError) if not free else contextlib.nullcontext():
            assert probe() == free


def test_wsl2_gives_its_virtual_machines_memory(fake_machine):
    """Its processes sit in the root of a v2 hierarchy, which has no limit files."""
    assert available_memory(fake_machine({"cg/memory.stat": "anon 1"}, "0::/", [V2])).nbytes == 16 * GIB


@pytest.mark.parametrize(("size_gib", "expected_gib"), [(30, 16 + 28), (1, 16)])
def test_zfss_cache_is_free_down_to_its_least_size(fake_machine, size_gib, expected_gib):
    counters = {"c": 31 * GIB, "c_min": 2 * GIB, "size": size_gib * GIB, "l2_size": 99 * GIB}
    lines = ["9 1 0x01 123 33456 5 6", "name type data", *(f"{name:<32}4    {n}" for name, n in counters.items())]
    assert (
        available_memory(fake_machine({"proc/spl/kstat/zfs/arcstats": "\n".join(lines)})).nbytes == expected_gib * GIB
    )


def test_a_cgroups_reclaimable_slab_is_free_and_the_rest_of_its_slab_is_not(fake_machine):
    stat = f"slab_reclaimable {600 * MIB}\nslab_unreclaimable {100 * MIB}\nslab {700 * MIB}\n"
    assert available_memory(fake_machine(v2("cg", 1000 * MIB, 900 * MIB, stat), "0::/", [V2])).nbytes == 700 * MIB


@pytest.mark.parametrize(("mode", "free"), [(0, []), (1, []), (2, [3 * GIB])])
def test_only_strict_overcommit_limits_what_may_be_mapped(fake_machine, mode, free):
    meminfo = f"CommitLimit: {8 << 20} kB\nCommitted_AS: {5 << 20} kB\n"
    limits = mapping_limits(fake_machine({"proc/sys/vm/overcommit_memory": f"{mode}\n", "proc/meminfo": meminfo}))
    assert [limit.free_bytes for limit in limits] == free
    for limit in limits:
        assert limit.shortage(3 * GIB, "this") is None
        assert "vm.overcommit_memory = 2) allows 8.00 GiB" in limit.shortage(4 * GIB, "this")
