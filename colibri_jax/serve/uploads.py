"""The memory of the bodies that are arriving, which slow clients must not be able to keep from the others."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from fastapi import Request
from starlette.requests import ClientDisconnect

from colibri_jax.notation.sizes import format_size
from colibri_jax.serve.failures import ApiError

LARGE_BODIES_AT_ONCE = 3  # Of `max_body` each. The room of one more is for small bodies only.
SMALL_BODY_DIVISOR = 16  # A body is small up to this part of `max_body`.
BODY_TIMEOUT_S = 60
GRACE_S = 2.0  # An upload that has taken longer is dropped when another needs its memory.


@dataclass(eq=False)
class _Upload:
    began_at: float
    timeout: asyncio.Timeout
    data: bytearray = field(default_factory=bytearray)


class Uploads:
    """It belongs to the event loop's thread."""

    def __init__(self, max_body_bytes: int) -> None:
        self._max_body_bytes, self._held_bytes = max_body_bytes, 0
        self._arriving: list[_Upload] = []  # The oldest first.

    def check_size(self, nbytes: int) -> None:
        if nbytes > self._max_body_bytes:
            limit = format_size(self._max_body_bytes)
            raise ApiError(f"The body is larger than {limit}, the limit. See --max-body.", status=413)

    @asynccontextmanager
    async def body(self, request: Request) -> AsyncIterator[bytearray]:
        """Receive the body. Its bytes count as held until the `with` block ends."""
        upload = _Upload(asyncio.get_running_loop().time(), asyncio.timeout(BODY_TIMEOUT_S))
        try:
            await self._receive(request, upload)
            yield upload.data
        finally:
            self._free(upload)

    async def _receive(self, request: Request, upload: _Upload) -> None:
        self._arriving.append(upload)
        try:
            async with upload.timeout:
                async for chunk in request.stream():
                    if upload not in self._arriving:  # It was dropped just as this came.
                        raise TimeoutError
                    self._make_room(upload, len(chunk))
                    upload.data += chunk
                    self._held_bytes += len(chunk)
        except (ClientDisconnect, TimeoutError):
            limit = f"{BODY_TIMEOUT_S} s" if upload in self._arriving else f"{GRACE_S:.0f} s, while others were waiting"
            raise ApiError(f"The body did not arrive whole within {limit}.", status=408) from None
        finally:
            if upload in self._arriving:
                self._arriving.remove(upload)

    def _make_room(self, upload: _Upload, nbytes: int) -> None:
        self.check_size(size := len(upload.data) + nbytes)
        is_small = size * SMALL_BODY_DIVISOR <= self._max_body_bytes
        most_bytes = (LARGE_BODIES_AT_ONCE + 1 if is_small else LARGE_BODIES_AT_ONCE) * self._max_body_bytes
        now = asyncio.get_running_loop().time()
        while nbytes and self._held_bytes + nbytes > most_bytes:
            slowest = next((other for other in self._arriving if other.data and other is not upload), None)
            if slowest is None or now - slowest.began_at < GRACE_S:
                raise ApiError("Too many large requests are arriving at once. Try again.", status=429)
            self._arriving.remove(slowest)
            self._free(slowest)
            if not slowest.timeout.expired():
                slowest.timeout.reschedule(now)

    def _free(self, upload: _Upload) -> None:
        self._held_bytes -= len(upload.data)
        upload.data.clear()
