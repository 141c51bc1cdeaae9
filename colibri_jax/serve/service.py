"""Where the event loop's thread meets the engine's."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any

from colibri_jax.api.model import Model, runtime_of
from colibri_jax.api.runtime import Runtime
from colibri_jax.generation.answer import Answer, Completion
from colibri_jax.generation.jobs import Job
from colibri_jax.generation.scheduler import Scheduler
from colibri_jax.notation.sizes import format_size
from colibri_jax.plan.footprint import TOKEN_BYTES, plain_responses_bytes, response_bytes, unreserved_bytes
from colibri_jax.serve.allowance import Allowance
from colibri_jax.serve.catalog import Catalog
from colibri_jax.serve.failures import ApiError, as_api_error, shutdown_error
from colibri_jax.serve.orders import Order, OrderBuilder
from colibri_jax.settings.schema import Serving


class Service:
    """`status` goes from loading to ready to draining.

    The engine's thread calls `open`, `work` and `cut_off`, and sets `status` and `progress`. The event loop's calls
    the rest, and owns `jobs`.
    """

    builder: OrderBuilder
    runtime: Runtime
    scheduler: Scheduler
    _plain_responses: Allowance
    _large_responses: Allowance
    _unreserved: Allowance

    def __init__(self, serving: Serving) -> None:
        self.serving, self.status, self.started_at = serving, "loading", time.time()
        self.progress: dict[str, Any] = {}
        self.jobs: set[Job] = set()  # Of the requests that are being answered.
        self.is_cut_off = False
        self._has_new_jobs = threading.Event()

    def open(self, model: Model, typed_name: str, defaults: Mapping[str, Any]) -> None:
        self.runtime = runtime_of(model)
        self.scheduler = self.runtime.scheduler
        catalog = Catalog(model.plan.model, typed_name, self.serving.alias)
        self.builder = OrderBuilder(catalog, self.runtime, defaults, self.serving.max_body)
        self._plain_responses = Allowance(plain_responses_bytes(model.plan.context, model.plan.batch_size))
        self._large_responses = Allowance(response_bytes(model.plan.context))
        self._unreserved = Allowance(unreserved_bytes(model.plan.context))
        self.status = "ready"

    def cut_off(self) -> None:
        """End every request with a 503, whatever it is waiting for."""
        self.is_cut_off = True
        self.scheduler.clear(shutdown_error())
        self.builder.close()

    def api_error(self, error: Exception) -> ApiError:
        """Once the server is cutting requests off, that is the cause, as when it has ended a worker."""
        return shutdown_error() if self.is_cut_off else as_api_error(error)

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

    @asynccontextmanager
    async def response_memory(self, order: Order) -> AsyncIterator[None]:
        """A response no larger than one plain answer never waits behind those with many choices or scores."""
        is_plain = order.response_bytes <= TOKEN_BYTES * self.runtime.plan.context
        allowance = self._plain_responses if is_plain else self._large_responses
        # An answer without a length seldom fills the context, so reserving for that would keep others out in vain.
        growth_bytes = order.answer_bytes if order.is_open_ended and not is_plain else 0
        async with allowance.holding(order.response_bytes - growth_bytes, growth_bytes) as holding:
            if growth_bytes:
                for answer in order.answers:
                    answer.before_token = partial(allowance.grow, holding, order.token_bytes)
            yield

    def unreserved_memory(self, nbytes: int) -> AbstractAsyncContextManager[object]:
        """For a body that exists already. It cannot wait for its turn, since it would hold the memory meanwhile."""
        if nbytes > (most := unreserved_bytes(self.runtime.plan.context)):
            raise ApiError(f"The response takes {format_size(nbytes)}; the limit is {format_size(most)}. Ask for less.")
        return self._unreserved.holding(nbytes, may_wait=False)

    def enqueue(self, name: str, jobs: Sequence[Job], changed: asyncio.Event, each_token: bool) -> None:
        """Take a place in the queue, for `start`. `changed` is set whenever a job ends, or with `each_token`, grows."""
        self.require_room(len(jobs))
        loop = asyncio.get_running_loop()
        for job in jobs:

            def notify(job: Job = job) -> None:
                if (each_token or job.has_ended) and not job.is_cancelled:
                    loop.call_soon_threadsafe(changed.set)
                if job.error:  # It fails the whole response.
                    for sibling in jobs:
                        if not sibling.has_ended:
                            sibling.cancel()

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
