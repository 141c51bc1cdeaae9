import asyncio
import threading

import pytest

from colibri_jax.serve import pace
from colibri_jax.serve.pace import Pace


@pytest.mark.parametrize(
    ("is_busy", "work_s", "wait_s"), [(True, 0.01, 0), (True, 0.06, 1), (True, 9, 2), (False, 9, 0)]
)
def test_a_request_waits_for_earlier_work_only_while_answers_run_and_never_long(monkeypatch, is_busy, work_s, wait_s):
    class Clock:
        now = 100.0

        def monotonic(self):
            return self.now

    async def sleep(seconds):
        clock.now += max(seconds, 1e-9)

    monkeypatch.setattr(pace, "time", clock := Clock())
    monkeypatch.setattr(pace.asyncio, "sleep", sleep)
    gate = Pace(lambda: is_busy)
    with gate.counted():
        clock.now += work_s
    before = clock.now
    asyncio.run(gate.turn())
    assert clock.now - before == pytest.approx(wait_s, abs=1e-6)


def test_a_lane_is_bounded_and_drops_the_work_of_clients_that_have_left(monkeypatch):
    async def scenario():
        gate, may_end, left, done = Pace(lambda: False), threading.Event(), asyncio.Event(), []
        running = asyncio.create_task(gate.prepare(lambda: may_end.wait(20), "slow", asyncio.Event().wait))
        queued = asyncio.create_task(gate.prepare(lambda: done.append("queued"), "slow", left.wait))
        await asyncio.sleep(0)
        with pytest.raises(Exception, match="Too many requests") as refusal:
            await gate.prepare(lambda: done.append("refused"), "slow", left.wait)
        assert refusal.value.status == 429
        left.set()
        with pytest.raises(Exception, match="client left"):
            await queued
        may_end.set()
        assert await running
        await gate.prepare(lambda: done.append("next"), "slow", asyncio.Event().wait)
        assert done == ["next"]

    monkeypatch.setattr(pace, "MOST_WAITING", 2)
    asyncio.run(scenario())
