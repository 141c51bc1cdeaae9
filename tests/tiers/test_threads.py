"""The rules on threads that colibri_jax/tiers/__init__.py states, while all of those threads run at once."""

import itertools
import random
import threading
import time
from typing import NamedTuple

import numpy as np
import pytest

from colibri_jax.errors import MachineError
from colibri_jax.machine.memory import Available
from colibri_jax.notation.sizes import GIB
from colibri_jax.store.progress import silent
from colibri_jax.tiers import pressure
from colibri_jax.tiers.device.lease import DeviceLease
from colibri_jax.tiers.device.pool import DevicePool
from colibri_jax.tiers.device.uploads import Uploads
from colibri_jax.tiers.filler import Filler
from colibri_jax.tiers.ledger import Ledger
from colibri_jax.tiers.placement import DevicePlacement, Placement
from colibri_jax.tiers.policies import Heat, Lru
from colibri_jax.tiers.pool import Pool
from colibri_jax.tiers.pressure import Pressure, Watcher
from colibri_jax.tiers.residence import Residence
from tests.tiers.rig import BLOCKS, open_tiers, use

DRIVER, WATCHER, FILLER, READER = "MainThread", "colibri-watch", "colibri-fill", "colibri-read"
MUTATORS = {
    Ledger: ["draw", "repay", "settle", "set_budget", "limit_blocks"],
    DevicePool: ["adopt", "keep_only", "claim", "land", "pin", "unpin", "used", "drop", "close"],
    Uploads: ["start", "land", "forget"],
    DeviceLease: ["begin", "advance", "upload_early", "land", "make_room", "release", "end"],
}
POOL_METHODS = ["begin_lease", "take", "rest", "keep_only", "fill"]


class Call(NamedTuple):
    owner: object
    method: str
    thread: str
    has_lock: bool


def wait_for(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def placement_for(sizes, has_device):
    device = None
    if has_device:
        device = DevicePlacement((1,), dict.fromkeys(sizes, 2), dict.fromkeys(sizes, 1), 2 * max(sizes))
    needed_bytes = sizes[0] + 2 * max(sizes)
    return Placement((0,), needed_bytes + 4 * max(sizes), device, needed_bytes, least_bytes=needed_bytes)


def run_steps(tiers, store, note, between_steps):
    choices = random.Random(0)
    for _ in range(40):
        blocks, ahead = choices.sample(range(BLOCKS), 4), choices.sample(range(BLOCKS), 3)
        tiers.record(range(BLOCKS), 0.5, np.isin(np.arange(BLOCKS), blocks).astype(float), 1)
        tiers.draw("scratch", max(tiers.sizes))
        assert sorted(use(tiers, store, blocks, ahead)) == sorted(blocks)
        tiers.fold(blocks[:1], lambda *_: note("compute", "step"), None)
        tiers.repay("scratch", max(tiers.sizes))
        between_steps()


@pytest.fixture(scope="module", params=["one pool", "a device tier"])
def calls(request, store):
    """Every kind of call that was made while leases, the filler and a pressure that comes and goes ran together."""
    has_device, calls, tiers = request.param == "a device tier", set(), None
    earlier_threads = set(threading.enumerate()) - {threading.current_thread()}

    def note(owner, method):
        # Another test may have left a model open, whose watcher sees the same patches.
        if tiers and threading.current_thread() not in earlier_threads:
            calls.add(Call(owner, method, threading.current_thread().name, tiers.lock._is_owned()))

    def noting(owner, method):
        original = getattr(owner, method)

        def call(*args, **kwargs):
            note(owner, method)
            return original(*args, **kwargs)

        return call

    def has_happened(owner, method, thread):
        return any(call[:3] == (owner, method, thread) for call in calls.copy())

    def restart_filler():
        nonlocal filler
        if not filler.thread.is_alive():
            filler = Filler(tiers, range(BLOCKS))

    free_bytes = itertools.cycle([0, *[64 * GIB] * 5])
    with pytest.MonkeyPatch.context() as patch:
        for owner, methods in {**MUTATORS, Pool: POOL_METHODS, Lru: ["record"], Heat: ["record"]}.items():
            for method in methods:
                patch.setattr(owner, method, noting(owner, method))
        patch.setattr(pressure, "headroom", lambda groups: Available(next(free_bytes), "a test"))
        patch.setattr(pressure, "LOOK_EVERY_S", (0.001, 0.001))
        patch.setattr(pressure, "CALM_S", 0)
        with open_tiers(store, 8, 2 * has_device, before_read=lambda _: note("disk", "read")) as tiers:
            placement = placement_for(tiers.sizes, has_device)
            residence = Residence(tiers, Placement((), tiers.ledger.budget_bytes))
            residence.adopt(placement, placement.host_limit_bytes)
            residence.load(silent)
            filler = Filler(tiers, range(BLOCKS))
            filler.thread.join()  # The cache is now full, so the watcher has something to take back.
            watcher = Watcher(Pressure(residence, 0), lambda: None)
            try:
                wait_for(lambda: has_happened(Ledger, "limit_blocks", WATCHER))
                run_steps(tiers, store, note, restart_filler)
                filler.stop()
                residence.recover()
                residence.preload(range(BLOCKS), silent)
                residence.let_go()
            finally:
                filler.stop()
                watcher.stop()
    return calls


def test_the_device_tier_and_the_ledger_change_only_under_the_lock(calls):
    changes = [call for call in calls if call.owner in MUTATORS]
    assert [call for call in changes if not call.has_lock] == []
    assert {call.thread for call in changes if call.owner is Ledger} == {DRIVER, WATCHER}


def test_only_the_driving_thread_calls_a_policy(calls):
    assert {call.thread for call in calls if call.owner in (Lru, Heat)} == {DRIVER}


def test_only_the_driving_thread_leases_prefetches_and_changes_the_device(calls):
    assert {call.thread for call in calls if call.owner in (DeviceLease, DevicePool, Uploads)} <= {DRIVER}
    expected = {(method, FILLER if method == "fill" else DRIVER) for method in POOL_METHODS}
    assert {(call.method, call.thread) for call in calls if call.owner is Pool} == expected


def test_compute_and_reads_run_without_the_lock(calls):
    assert {call for call in calls if call.owner in ("compute", "disk")} == {
        Call("compute", "step", DRIVER, has_lock=False),
        Call("disk", "read", READER, has_lock=False),
    }


def test_the_devices_bytes_can_be_read_while_it_gains_a_block(store):
    class SizesThatInterrupt(list):
        """Stands in for a switch to the driving thread in the middle of the sum."""

        def __getitem__(self, block):
            tiers.device._sizes = tiers.sizes
            use(tiers, store, [4])
            return super().__getitem__(block)

    with open_tiers(store, 4, device_slots=3) as tiers:
        use(tiers, store, [2, 3])
        tiers.device._sizes = SizesThatInterrupt(tiers.sizes)
        assert tiers.device.committed_bytes == tiers.sizes[2] + tiers.sizes[3]
        assert 4 in tiers.device.slots


def test_the_totals_stand_still_while_the_device_is_loaded(store):
    with open_tiers(store, 8, device_slots=2) as tiers:
        use(tiers, store, [2])
        placement, residence = placement_for(tiers.sizes, True), Residence(tiers, Placement((), 0))
        residence.adopt(placement, placement.host_limit_bytes)
        seen = set()
        residence.load(lambda *_: seen.add(tiers.traffic.used_bytes))
        assert seen == {tiers.sizes[2]}


@pytest.mark.parametrize(
    ("error", "told"),
    [
        (MachineError("Cannot read the memory."), "Cannot read the memory."),
        (KeyError("slot"), "The memory watcher failed with KeyError: 'slot'."),
    ],
)
def test_the_watcher_says_what_ended_it(store, error, told, caplog):
    def after_look():
        raise error

    with open_tiers(store, 1) as tiers:
        watcher = Watcher(Pressure(Residence(tiers, Placement((), 0)), 0), after_look)
        try:
            wait_for(lambda: "no longer watched" in caplog.text)
        finally:
            watcher.stop()
    assert f"{told} Memory is no longer watched, so none will be given back to other programs." in caplog.messages
