import os

import pytest

from colibri_jax.errors import MachineError
from colibri_jax.machine.cpu import thread_count

V1 = ("/", "/cg/cpu,cpuacct", "cgroup", "rw,cpu,cpuacct")
V2 = ("/", "/cg", "cgroup2", "rw")
EIGHT_CORES = {
    f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}" for n in range(16)
}


@pytest.fixture(autouse=True)
def affinity(monkeypatch):
    cpus = set(range(16))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: cpus, raising=False)
    return cpus


@pytest.mark.parametrize(("allowed", "threads"), [(range(16), 8), ({0, 8}, 1), ({0, 1, 9, 10}, 3)])
def test_each_allowed_core_gets_one_thread(fake_machine, affinity, allowed, threads):
    affinity.intersection_update(allowed)
    assert thread_count(fake_machine(EIGHT_CORES)) == threads


def test_without_a_topology_every_allowed_processor_counts(fake_machine):
    assert thread_count(fake_machine({})) == 16


@pytest.mark.parametrize(("quota", "threads"), [("max", 8), (250_000, 2), (10_000, 1), (5_000_000, 8)])
def test_a_v2_ancestors_quota_caps_the_threads(fake_machine, quota, threads):
    files = {"cg/a/cpu.max": f"{quota} 100000\n", "cg/a/b/cpu.max": "max 100000\n"}
    assert thread_count(fake_machine(EIGHT_CORES | files, "0::/a/b", [V2])) == threads


def test_the_tightest_v1_quota_caps_the_threads(fake_machine):
    files = {}
    for folder, quota in (("", -1), ("/a", 150_000), ("/a/b", 300_000)):
        files[f"cg/cpu,cpuacct{folder}/cpu.cfs_quota_us"] = quota
        files[f"cg/cpu,cpuacct{folder}/cpu.cfs_period_us"] = 50_000
    assert thread_count(fake_machine(EIGHT_CORES | files, "3:cpu,cpuacct:/a/b\n2:cpuset:/", [V1])) == 3


def test_an_unreadable_quota_is_an_error(fake_machine):
    with pytest.raises(MachineError, match="CPU quota"):
        thread_count(fake_machine({"cg/cpu.max": "lots 100000"}, "0::/", [V2]))
