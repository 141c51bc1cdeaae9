"""Give memory back when another process needs it, and take it again when that one is done."""

import logging
import threading
import time
from collections.abc import Callable

from colibri_jax.errors import MachineError
from colibri_jax.machine.cgroup import memory_limits
from colibri_jax.machine.memory import Available, anonymous_rss_bytes, headroom, swapped_bytes
from colibri_jax.notation.sizes import GIB, MIB, format_size
from colibri_jax.tiers.residence import Residence

log = logging.getLogger(__name__)

LEAST_HEADROOM_BYTES = 64 * MIB
EXTRA_BYTES = 128 * MIB  # This is given back beyond the shortfall, because the other process is rarely done.
CALM_S = 3.0  # Memory must have been plentiful for this long before the cache grows again.
FASTEST_BYTES_S = 4 * GIB  # The next look comes before a process this quick could use up the headroom.
LOOK_EVERY_S = 0.01, 1.0  # The shortest and the longest time between looks.
SWAP_NOTICE_BYTES = 16 * MIB


class Pressure:
    """Keeps half of the plan's reserve free, by limiting the host tier.

    The watcher's thread owns it. The driving thread may set `reserve_bytes`, which counts from the next look.
    """

    def __init__(self, residence: Residence, reserve_bytes: int) -> None:
        self._residence, self.reserve_bytes = residence, reserve_bytes
        self._within_reach_bytes = 0  # What was free at the last look, plus what this process held.
        self._short_at: float | None = None
        self._told_of_floor = self._told_of_swap = False

    def look(self, available: Available, own_bytes: int, now: float) -> float:
        """Act on what is free, and return the seconds until the next look."""
        taken_by_others = max(self._within_reach_bytes - available.nbytes - own_bytes, 0)
        self._within_reach_bytes = available.nbytes + own_bytes
        spare = available.nbytes - max(self.reserve_bytes // 2, LEAST_HEADROOM_BYTES)
        # Other processes are expected to take twice as much again as they took since the last look.
        expected = spare - 2 * min(taken_by_others, EXTRA_BYTES)
        if expected < 0:
            self._shrink(EXTRA_BYTES - expected, available)
            self._short_at = now
        elif self._short_at is not None and now - self._short_at >= CALM_S:
            self._grow(spare)
        shortest, longest = LOOK_EVERY_S
        return min(max(expected / FASTEST_BYTES_S, shortest), longest)

    def notice_swap(self, nbytes: int | None) -> None:
        """Warn of swapping once, and again only after all of the process has been back in memory."""
        if not nbytes:
            self._told_of_swap = False
        elif nbytes >= SWAP_NOTICE_BYTES and not self._told_of_swap:
            self._told_of_swap = True
            log.warning(
                "%s of this process has been swapped out, which is slower than streaming. "
                "Lower --memory, raise --reserve, or pass --pin.",
                format_size(nbytes),
            )

    def _shrink(self, nbytes: int, available: Available) -> None:
        residence, pool = self._residence, self._residence.tiers.host
        with residence.tiers.lock:
            before = pool.committed_bytes
            was_at_floor = residence.allowed_bytes <= residence.placement.least_bytes
            residence.allow(min(before - nbytes, residence.allowed_bytes))
        state = f"Memory is short: {format_size(available.nbytes)} is free, going by {available.origin}."
        if self._short_at is None:
            log.warning("%s Giving cached weights back to the system; answers may be slower.", state)
        elif was_at_floor and pool.committed_bytes == before and not self._told_of_floor:
            self._told_of_floor = True
            log.warning("%s There is nothing more to give back. Stop another program, or shorten --context.", state)

    def _grow(self, spare_bytes: int) -> None:
        residence, tiers = self._residence, self._residence.tiers
        with tiers.lock:
            committed, planned = tiers.host.committed_bytes, residence.placement.host_limit_bytes
            # The last few MiB are left free, or the next look would shrink the tier again.
            allowed = committed + spare_bytes - LEAST_HEADROOM_BYTES // 4
            if allowed < min(planned, committed + tiers.ledger.free_bytes):
                residence.allow(max(allowed, residence.allowed_bytes))
                return
            residence.allow(planned)
        self._short_at, self._told_of_floor = None, False
        log.info("Memory is free again; the weights may take all that the plan gave them.")


class Watcher:
    """A thread that shows `pressure` the machine, whether or not a request is running.

    `after_look` runs on that thread too, with no lock held. Whoever calls `stop` must not hold `Tiers.lock`.
    """

    def __init__(self, pressure: Pressure, after_look: Callable[[], None]) -> None:
        self._stopped = threading.Event()
        self._thread = threading.Thread(
            target=self._watch, args=(pressure, after_look), name="colibri-watch", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _watch(self, pressure: Pressure, after_look: Callable[[], None]) -> None:
        wait_s, survey_at, groups = 0.0, 0.0, []
        try:
            while not self._stopped.wait(wait_s):
                now = time.monotonic()
                if now >= survey_at:  # Looks hold the GIL and may be frequent, so only a few of them read these files.
                    survey_at, groups = now + LOOK_EVERY_S[1], [limit.group for limit in memory_limits()]
                    pressure.notice_swap(swapped_bytes())
                wait_s = pressure.look(headroom(groups=groups), anonymous_rss_bytes(), now)
                after_look()
        except MachineError as error:
            log.warning("%s Memory is no longer watched, so none will be given back to other programs.", error)
        except Exception as error:
            log.exception(
                "The memory watcher failed with %s: %s. "
                "Memory is no longer watched, so none will be given back to other programs.",
                type(error).__name__,
                error,
            )
