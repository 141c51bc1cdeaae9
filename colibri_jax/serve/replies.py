"""Send a response while its jobs run, and cancel them when the client leaves."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from typing import Any

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from colibri_jax.api.runtime import Runtime
from colibri_jax.generation.jobs import Job, Submission
from colibri_jax.notation.sizes import KIB
from colibri_jax.serve.metrics import Metrics
from colibri_jax.serve.pace import Pace
from colibri_jax.serve.service import Service
from colibri_jax.serve.wire import Delta, Writer
from colibri_jax.text.parsing import Part

STREAM_HEADERS = {"cache-control": "no-store", "x-accel-buffering": "no"}
# A body goes out in pieces, so that one which its client is slow to read stays within the responses' allowance.
PIECE_BYTES = 64 * KIB


async def departure(receive: Receive) -> None:
    """Return when the client has left. The request's body must have been read."""
    while (await receive())["type"] != "http.disconnect":
        pass


async def send_pieces(send: Send, data: bytes | memoryview, is_last: bool) -> None:
    """Each piece waits until the kernel has taken the one before, or the `Connection` has cut the client off."""
    for start in range(0, max(len(data), 1), PIECE_BYTES):
        piece, has_more = bytes(data[start : start + PIECE_BYTES]), start + PIECE_BYTES < len(data) or not is_last
        await send({"type": "http.response.body", "body": piece, "more_body": has_more})


class JsonReply(Response):
    """Any JSON that may be large. What it has beyond `reserved_bytes` is charged for as long as it is being sent."""

    media_type = "application/json"

    def __init__(
        self, service: Service, value: Any, headers: dict[str, str] | None = None, reserved_bytes: int = 0
    ) -> None:
        super().__init__(msgspec.json.encode(value), 200, headers)
        self._service, self._unreserved_bytes = service, len(self.body) - reserved_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.send(send)

    async def send(self, send: Send) -> None:
        is_small = self._unreserved_bytes <= PIECE_BYTES  # No more than any connection's buffer may hold.
        async with nullcontext() if is_small else self._service.unreserved_memory(self._unreserved_bytes):
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await send_pieces(send, self.body, is_last=True)


class Reply(Response):
    """One JSON object, made by `make` when all jobs have ended. `runtime` defaults to the main model's."""

    is_streamed = False
    _content_type = "application/json"
    _kept_bytes = 0  # What a response of an encoder holds of its request.

    def __init__(
        self,
        service: Service,
        pace: Pace,
        metrics: Metrics,
        name: str,
        jobs: Sequence[Submission],
        make: Callable[[], Any],
        runtime: Runtime | None = None,
    ) -> None:
        super().__init__()
        self._service, self._pace, self._metrics = service, pace, metrics
        self._name, self._jobs, self._make = name, jobs, make
        self._runtime = runtime or service.runtime
        self._pictures = [placed.picture for job in jobs if isinstance(job, Job) for placed in job.pictures]
        self._changed, self._has_begun = asyncio.Event(), False
        self._is_disconnected, self._id_headers = False, {"x-request-id": name, "request-id": name}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        for job in self._jobs:
            job.asked_at = scope["asked_at"]
        service = self._service
        async with (
            service.job_memory(self._runtime, self._jobs, self._kept_bytes),
            service.pictures_memory(self._pictures),
        ):
            await self._answer(receive, send)

    async def _answer(self, receive: Receive, send: Send) -> None:
        self._service.enqueue(self._name, self._jobs, self._changed, self.is_streamed, self._runtime)
        helpers = [asyncio.create_task(self._watch(receive)), asyncio.create_task(self._run_jobs())]
        try:
            await self._send(send)
        finally:
            for helper in helpers:
                helper.cancel()
            self._metrics.count(self._name, self._jobs, self._summary())
            self._service.release(self._jobs)

    async def _run_jobs(self) -> None:
        """Start them when they may start, and hold their response's memory until this task is cancelled."""
        try:
            await self._check()
        except Exception as error:
            for job in self._jobs:
                job.error = error
                job.end(job.began)
            return
        async with self._memory():
            self._service.start(self._runtime, self._jobs)
            await asyncio.Future()

    def _summary(self) -> str:
        """For the log, if counts of tokens would say nothing."""
        return ""

    async def _check(self) -> None:
        """Raise if the jobs must not start."""

    def _memory(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    def _reserved_bytes(self) -> int:
        """What `_memory` holds, once the jobs have ended."""
        return 0

    async def _send(self, send: Send) -> None:
        while not all(job.has_ended for job in self._jobs) and not self._is_disconnected:
            await self._wait(None)
        self._raise_if_failed()
        if not self._is_disconnected:
            await self._send_whole(send)

    async def _send_whole(self, send: Send) -> None:
        reply = await self._pace.run(
            lambda: JsonReply(self._service, self._make(), self._id_headers, self._reserved_bytes())
        )
        await reply.send(send)

    async def _begin(self, send: Send, named: dict[str, str]) -> None:
        headers = [(key.encode(), value.encode()) for key, value in (named | self._id_headers).items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _write(self, send: Send, data: bytes, is_last: bool = False) -> None:
        """A part of a body whose length is not known. The headers go with the first."""
        if not self._has_begun:
            self._has_begun = True
            await self._begin(send, {"content-type": self._content_type} | STREAM_HEADERS)
        await send_pieces(send, data, is_last)

    async def _watch(self, receive: Receive) -> None:
        await departure(receive)
        self._is_disconnected = True
        for job in self._jobs:
            job.cancel()
        self._changed.set()

    async def _wait(self, timeout_s: float | None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._changed.wait()
        self._changed.clear()
        self._raise_if_failed()

    def _raise_if_failed(self) -> None:
        for job in self._jobs:
            if job.has_ended and job.error:
                raise job.error


class GenerationReply(Reply):
    """An order's answers. A stream sends nothing, headers included, before its first token or keep-alive."""

    def __init__(self, service: Service, pace: Pace, metrics: Metrics, writer: Writer) -> None:
        order = writer.order
        super().__init__(service, pace, metrics, order.id, order.answers, self._whole)
        self._writer, self.is_streamed = writer, writer.is_streamed
        # How many tokens have been sent, for each answer whose end has not.
        self._sent_counts: dict[int, int] = dict.fromkeys(range(len(order.answers)), 0)
        self._content_type = writer.stream_type

    def _whole(self) -> Any:
        return self._writer.whole(self._all_deltas())

    def _all_deltas(self) -> Iterator[Delta]:
        while self._sent_counts:
            yield from self._deltas(1 if self._writer.reads_each_token else None)

    async def _check(self) -> None:
        if (matcher := self._writer.order.matcher) and (trial := matcher.check()):
            await asyncio.wrap_future(trial)

    def _memory(self) -> AbstractAsyncContextManager[None]:
        return self._service.response_memory(self._writer.order)

    def _reserved_bytes(self) -> int:
        order = self._writer.order
        return order.prompt_bytes + order.token_bytes * sum(len(answer.picked) for answer in order.answers)

    async def _send(self, send: Send) -> None:
        if not self.is_streamed:
            await super()._send(send)
            return
        try:
            await self._stream(send)
            ending = b""
            if not self._is_disconnected:
                completions = [self._service.completion(answer) for answer in self._writer.order.answers]
                ending = b"".join(self._writer.closing(completions))
        except Exception as error:
            if not self._has_begun:
                raise
            ending = self._writer.failure(self._service.api_error(error))
        await self._write(send, ending, is_last=True)

    async def _stream(self, send: Send) -> None:
        loop, every_s = asyncio.get_running_loop(), self._service.serving.keep_alive_s
        sent_at = loop.time()
        while self._sent_counts and not self._is_disconnected:
            deltas = list(self._deltas(1))
            self._raise_if_failed()  # Before the end of a choice that was cancelled for another's failure is sent.
            data = b"".join(each for delta in deltas for each in self._writer.events(delta))
            if data or (every_s and loop.time() - sent_at >= every_s):
                await self._write(send, data or self._writer.keep_alive())
                sent_at = loop.time()
            if deltas:
                await asyncio.sleep(0)  # A stream that has fallen behind must not hold up the others.
            else:
                await self._wait(sent_at + every_s - loop.time() if every_s else None)

    def _deltas(self, most: int | None) -> Iterator[Delta]:
        """The unsent tokens of each answer: up to `most` of them, or all if that is None."""
        order = self._writer.order
        for index, given in list(self._sent_counts.items()):
            answer, parser = order.answers[index], order.parsers[index]
            has_ended = answer.has_ended  # Before its tokens are read, since they grow until then.
            end = None if most is None else given + most
            tokens = answer.picked[given:end]
            is_last = has_ended and given + len(tokens) == len(answer.picked)
            if is_last and answer.error:
                raise answer.error
            if not (tokens or is_last):
                continue
            text = "".join(token.text for token in tokens)
            if is_last:
                text += answer.rest
            if parser:
                parts = parser.push(text, is_last, is_cut=is_last and answer.finish_reason == "length")
            elif text:
                parts = [Part("text", text)]
            else:
                parts = []
            self._sent_counts[index] += len(tokens)
            if is_last:
                del self._sent_counts[index]
            yield Delta(index, answer, tokens, parts, not given, self._service.completion(answer) if is_last else None)
