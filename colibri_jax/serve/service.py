"""Where the event loop's thread meets the engine's."""

import asyncio
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

from colibri_jax.api.model import Model, runtime_of
from colibri_jax.api.runtime import Runtime
from colibri_jax.generation.answer import Answer, Completion
from colibri_jax.generation.jobs import Job
from colibri_jax.generation.scheduler import Scheduler
from colibri_jax.plan.footprint import TOKEN_BYTES, plain_responses_bytes, response_bytes
from colibri_jax.serve.allowance import Allowance
from colibri_jax.serve.failures import ApiError
from colibri_jax.serve.orders import OrderBuilder
from colibri_jax.settings.schema import Serving


class Service:
    """`status` goes from loading to ready to draining.

    The engine's thread calls `open` and `work`, and sets `status` and `progress`. The event loop's calls the rest, and
    owns `jobs`.
    """

    builder: OrderBuilder
    runtime: Runtime
    scheduler: Scheduler
    _plain_responses: Allowance
    _large_responses: Allowance

    def __init__(self, serving: Serving) -> None:
        self.serving, self.status, self.started_at = serving, "loading", time.time()
        self.progress: dict[str, Any] = {}
        self.jobs: set[Job] = set()  # Of the requests that are being answered.
        self._has_new_jobs = threading.Event()

    def open(self, model: Model, typed_name: str, defaults: Mapping[str, Any]) -> None:
        self.runtime = runtime_of(model)
        self.scheduler = self.runtime.scheduler
        self.builder = OrderBuilder(model.plan.model, [typed_name], self.runtime.prompts, defaults)
        self._plain_responses = Allowance(plain_responses_bytes(model.plan.context, model.plan.batch_size))
        self._large_responses = Allowance(response_bytes(model.plan.context))
        self.status = "ready"

    @property
    def is_busy(self) -> bool:
        return self.status != "loading" and self.scheduler.has_work

    def require_ready(self) -> None:
        if self.status != "ready":
            state = "still loading the model" if self.status == "loading" else "shutting down"
            raise ApiError(f"The server is {state}.", status=503, code=self.status)

    def require_room(self, count: int = 1) -> None:
        """Refuse a request that would overfill the queue. An idle server accepts a request of any size."""
        serving, held = self.serving, sum(not job.has_ended for job in self.jobs)
        if held and held + count > self.runtime.plan.batch_size + serving.max_queue:
            message = f"The queue is full: max_queue is {serving.max_queue}. Try again when an answer has ended."
            raise ApiError(message, status=429, code="queue_full")

    def response_memory(self, nbytes: int) -> AbstractAsyncContextManager[None]:
        """A response no larger than one plain answer never waits behind those with many choices or scores."""
        is_plain = nbytes <= TOKEN_BYTES * self.runtime.plan.context
        return (self._plain_responses if is_plain else self._large_responses).holding(nbytes)

    def enqueue(self, name: str, jobs: Sequence[Job], changed: asyncio.Event, each_token: bool) -> None:
        """Take a place in the queue, for `start`. `changed` is set whenever a job ends, or with `each_token`, grows."""
        self.require_room(len(jobs))
        loop = asyncio.get_running_loop()
        for job in jobs:

            def notify(job: Job = job) -> None:
                if (each_token or job.has_ended) and not job.is_cancelled:
                    loop.call_soon_threadsafe(changed.set)

            job.name, job.notify = name, notify
        self.jobs.update(jobs)

    def start(self, jobs: Sequence[Job]) -> None:
        self.scheduler.submit(jobs)
        self._has_new_jobs.set()

    def release(self, jobs: Sequence[Job]) -> None:
        """Cancel and forget jobs whose response has ended or whose client has left."""
        for job in jobs:
            job.cancel()
        self.jobs.difference_update(jobs)

    def completion(self, answer: Answer) -> Completion:
        return self.runtime.completion(answer)

    def work(self, wait_s: float) -> None:
        """On the engine's thread: one pass, or a wait for something to do."""
        if self.scheduler.has_work:
            self.scheduler.step()
        elif self._has_new_jobs.wait(wait_s):
            self._has_new_jobs.clear()
