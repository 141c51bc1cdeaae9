"""Where the event loop's thread meets the engine's."""

import asyncio
import threading
import time
from array import array
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from colibri_jax.api.model import Model, runtime_of
from colibri_jax.api.runtime import Runtime
from colibri_jax.generation.answer import Answer, Completion
from colibri_jax.generation.encoders.scheduler import EncoderJob
from colibri_jax.generation.jobs import Submission
from colibri_jax.models.encoders.family import EncoderConfig
from colibri_jax.notation.sizes import format_size
from colibri_jax.notation.urls import public_name
from colibri_jax.pictures.picture import Picture
from colibri_jax.plan.footprint import (
    LARGE_JOBS_AT_ONCE,
    MADE_PICTURES_BYTES,
    QUEUED_TOKEN_BYTES,
    SMALL_JOB_BYTES,
    TOKEN_BYTES,
    held_pictures_bytes,
    largest_job_bytes,
    plain_responses_bytes,
    response_bytes,
    text_bytes,
    unreserved_bytes,
)
from colibri_jax.serve.allowance import Allowance
from colibri_jax.serve.catalog import Catalog
from colibri_jax.serve.failures import ApiError, as_api_error, shutdown_error
from colibri_jax.serve.orders import Order, OrderBuilder
from colibri_jax.serve.turns import Turns
from colibri_jax.settings.schema import Serving

POINTER_BYTES = 8


class Service:
    """`status` goes from loading to ready to draining.

    The engine's thread calls `open`, `work` and `cut_off`, and sets `status` and `progress`. The event loop's calls
    the rest, and owns `jobs`.
    """

    builders: list[OrderBuilder]  # One for each model.
    builder: OrderBuilder  # The main model's, which is the first.
    runtime: Runtime  # Likewise.
    _turns: Turns
    _large_jobs: Allowance
    _large_jobs_bytes: int
    _plain_responses: Allowance
    _large_responses: Allowance
    _unreserved: Allowance
    _held_pictures: Allowance
    made_pictures: Allowance

    def __init__(self, serving: Serving) -> None:
        self.serving, self.status, self.started_at = serving, "loading", time.time()
        self.progress: dict[str, Any] = {}
        self.jobs: dict[Submission, Runtime] = {}  # Of the requests that are being answered, with their models.
        self.is_cut_off = False
        self._has_new_jobs = threading.Event()

    def open(self, model: Model, typed_name: str, defaults: Mapping[str, Any]) -> None:
        self.runtime = runtime_of(model)
        self.serving = replace(self.serving, max_body=(self.runtime.serving or self.serving).max_body)
        typed_names, self.builders = [typed_name, *map(public_name, self.serving.with_models)], []
        for runtime, typed in zip((self.runtime, *self.runtime.companions), typed_names, strict=True):
            catalog = Catalog(runtime.plan.model, typed, self.serving.alias, is_main=runtime is self.runtime)
            self.builders.append(OrderBuilder(catalog, runtime, defaults, self.serving.max_body))
        self.builder, self._turns = self.builders[0], Turns([runtime.scheduler for runtime in self.runtimes])
        outlines = [runtime.store.outline for runtime in self.runtimes]
        self._large_jobs_bytes = LARGE_JOBS_AT_ONCE * largest_job_bytes(outlines, self.serving)
        self._large_jobs = Allowance(self._large_jobs_bytes)
        self._plain_responses = Allowance(plain_responses_bytes(model.plan.context, model.plan.batch_size))
        self._large_responses = Allowance(response_bytes(model.plan.context))
        self._unreserved = Allowance(unreserved_bytes(model.plan.context))
        self._held_pictures = Allowance(held_pictures_bytes(self.serving))
        self.made_pictures = Allowance(MADE_PICTURES_BYTES)
        self.status = "ready"

    @property
    def runtimes(self) -> list[Runtime]:
        return [builder.runtime for builder in self.builders]

    def cut_off(self) -> None:
        """End every request with a 503, whatever it is waiting for."""
        self.is_cut_off = True
        for builder in self.builders:
            builder.runtime.scheduler.clear(shutdown_error())
            builder.close()

    def api_error(self, error: Exception) -> ApiError:
        """Once the server is cutting requests off, that is the cause, as when it has ended a worker."""
        return shutdown_error() if self.is_cut_off else as_api_error(error)

    @property
    def is_answering(self) -> bool:
        """Whether a language model has work. Someone is then waiting for each token."""
        return self.status != "loading" and "generate" in self.runtime.abilities and self.runtime.scheduler.has_work

    def require_ready(self) -> None:
        if self.status != "ready":
            state = "still loading the model" if self.status == "loading" else "shutting down"
            raise ApiError(f"The server is {state}.", status=503, code=self.status)

    def require_room(self, runtime: Runtime, count: int) -> None:
        """Refuse a request that would overfill its model's queue. An idle model accepts a request of any size."""
        serving, held = self.serving, sum(owner is runtime and not job.has_ended for job, owner in self.jobs.items())
        if held and held + count > runtime.plan.batch_size + serving.max_queue:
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

    def unreserved_memory(self, nbytes: int, what: str = "The response") -> AbstractAsyncContextManager[object]:
        """For a body that exists already. It cannot wait for its turn, since it would hold the memory meanwhile."""
        if nbytes > (most := unreserved_bytes(self.runtime.plan.context)):
            raise ApiError(f"{what} takes {format_size(nbytes)}; the limit is {format_size(most)}. Ask for less.")
        return self._unreserved.holding(nbytes, may_wait=False)

    def pictures_memory(self, pictures: Iterable[Picture]) -> AbstractAsyncContextManager[object]:
        """For the files in a request, which exist already too."""
        nbytes = sum(picture.nbytes for picture in set(pictures))
        return self._held_pictures.holding(nbytes, may_wait=False) if nbytes else nullcontext()

    def job_memory(
        self, runtime: Runtime, jobs: Sequence[Submission], kept_bytes: int
    ) -> AbstractAsyncContextManager[object]:
        """For an encoder's jobs, whose size no context bounds. They exist already, and so cannot wait either."""
        if not isinstance(config := runtime.store.outline.config, EncoderConfig):
            return nullcontext()
        nbytes = kept_bytes + sum(_held_bytes(job, config) for job in jobs if isinstance(job, EncoderJob))
        if nbytes > self._large_jobs_bytes:
            found, most = format_size(nbytes), format_size(self._large_jobs_bytes)
            raise ApiError(f"The request takes {found} of memory; the limit is {most}. Send less at once.")
        return nullcontext() if nbytes <= SMALL_JOB_BYTES else self._large_jobs.holding(nbytes, may_wait=False)

    def enqueue(
        self,
        name: str,
        jobs: Sequence[Submission],
        changed: asyncio.Event,
        each_token: bool,
        runtime: Runtime | None = None,
    ) -> None:
        """Take a place in the queue, for `start`. `changed` is set whenever a job ends, or with `each_token`, grows."""
        runtime = runtime or self.runtime
        self.require_room(runtime, len(jobs))
        loop = asyncio.get_running_loop()
        for job in jobs:

            def notify(job: Submission = job) -> None:
                if (each_token or job.has_ended) and not job.is_cancelled:
                    loop.call_soon_threadsafe(changed.set)
                if job.error:  # It fails the whole response.
                    for sibling in jobs:
                        if not sibling.has_ended:
                            sibling.cancel()

            job.name, job.notify = name, notify
        self.jobs |= dict.fromkeys(jobs, runtime)

    def start(self, runtime: Runtime, jobs: Sequence[Submission]) -> None:
        runtime.scheduler.submit(jobs)
        self._has_new_jobs.set()

    def release(self, jobs: Sequence[Submission]) -> None:
        """Cancel and forget jobs whose response has ended or whose client has left."""
        for job in jobs:
            job.cancel()
            job.notify = lambda: None  # It refers to the job, which would then wait for the garbage collector.
            del self.jobs[job]

    def completion(self, answer: Answer) -> Completion:
        return self.runtime.completion(answer)

    def work(self, wait_s: float) -> None:
        """On the engine's thread: one pass, or a wait for something to do."""
        if not self._turns.step() and self._has_new_jobs.wait(wait_s):
            self._has_new_jobs.clear()


def _held_bytes(job: EncoderJob, config: EncoderConfig) -> int:
    """A decision model's texts are lists, which share the integer objects of their state."""
    total = len(job.texts) * text_bytes(config)
    for text in job.texts:
        total += len(text.tokens) * (text.tokens.itemsize if isinstance(text.tokens, array) else POINTER_BYTES)
        total += 0 if text.marks is None else text.marks.nbytes
    if config.decider:
        total += QUEUED_TOKEN_BYTES * max((len(text.tokens) for text in job.texts), default=0)
    return total
