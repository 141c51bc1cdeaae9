"""These tests run on Mesa's lavapipe, and each fails if the validation layer has anything to say."""

from dataclasses import replace

import pytest

from colibri_jax.gpu import vulkan
from colibri_jax.notation.sizes import GIB
from tests.vulkan import watcher

# While the tests are collected, since a process opens the loader once, and a test of `doctor` may be the first to.
WATCHED = watcher.install() if watcher.has_needs() else None


@pytest.fixture(autouse=True)
def watched():
    if WATCHED is None:
        pytest.skip(f"It takes {watcher.NEEDS}.")
    WATCHED.peak_bytes = WATCHED.peak_allocations = WATCHED.largest_bytes = 0
    yield WATCHED
    complaint, WATCHED.complaint = WATCHED.complaint, b""
    for name in watcher.FAULTS:
        setattr(WATCHED, name, -1)
    assert not complaint, complaint.decode()
    assert WATCHED.allocations == 0


@pytest.fixture
def lavapipe(watched):
    return next(each for each in vulkan.list_devices() if each.kind == vulkan.Kind.SOFTWARE)


@pytest.fixture
def pose(lavapipe, monkeypatch):
    """Makes lavapipe the only device, with a memory as `VulkanPlan` names it, and any other facts."""

    def pose_as(memory, **facts):
        kind = vulkan.Kind.DISCRETE if memory == "own" else vulkan.Kind.INTEGRATED
        usual = {"kind": kind, "can_import": memory == "imported", "free_bytes": 2 * GIB}
        monkeypatch.setattr(vulkan, "list_devices", lambda: [replace(lavapipe, **usual | facts)])

    return pose_as
