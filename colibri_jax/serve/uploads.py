"""The memory of the bodies that are arriving, which slow clients must not be able to keep from the others."""

import asyncio
import re
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from fastapi import Request
from starlette.requests import ClientDisconnect

from colibri_jax.notation.sizes import KIB, format_size
from colibri_jax.serve.failures import ApiError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

LARGE_BODIES_AT_ONCE = 3  # Of `max_body` each. The room of one more is for small bodies only.
SMALL_BODY_DIVISOR = 16  # A body is small up to this part of `max_body`.
BODY_TIMEOUT_S = 60
GRACE_S = 2.0  # An upload that has taken longer is dropped when another needs its memory.
ZSTD_WINDOW_LOG = 23  # HTTP allows a window of 8 MiB (RFC 9659).
MOST_ZSTD_FRAMES = 64  # Clients send one. Each takes time on the event loop, even an empty one.
EXPANDED_PIECE_BYTES = 64 * KIB

_PLAIN_JSON = re.compile(rb"(?:\xef\xbb\xbf)?\s*+\{")


@dataclass(eq=False)
class _Upload:
    began_at: float
    timeout: asyncio.Timeout
    data: bytearray = field(default_factory=bytearray)


class Uploads:
    """It belongs to the event loop's thread."""

    def __init__(self, limit: Callable[[], int]) -> None:
        """`limit` gives the bytes of the largest body, which may rise once the model is known."""
        self._limit, self._held_bytes = limit, 0
        self._arriving: list[_Upload] = []  # The oldest first.

    @property
    def _max_body_bytes(self) -> int:
        return self._limit()

    def check_size(self, nbytes: int) -> None:
        if nbytes > self._max_body_bytes:
            limit = format_size(self._max_body_bytes)
            raise ApiError(f"The body is larger than {limit}, the limit. See --max-body.", status=413)

    @asynccontextmanager
    async def body(self, request: Request) -> AsyncIterator[bytearray]:
        """Receive the body, and expand it if it is compressed. It counts as held until the `with` block ends."""
        upload = _Upload(asyncio.get_running_loop().time(), asyncio.timeout(BODY_TIMEOUT_S))
        try:
            await self._receive(request, upload)
            self._decode(upload, request.headers.get("content-encoding", "").lower())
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
                    self._append(upload, chunk)
        except (ClientDisconnect, TimeoutError):
            limit = f"{BODY_TIMEOUT_S} s" if upload in self._arriving else f"{GRACE_S:.0f} s, while others were waiting"
            raise ApiError(f"The body did not arrive whole within {limit}.", status=408) from None
        finally:
            if upload in self._arriving:
                self._arriving.remove(upload)

    def _decode(self, upload: _Upload, encoding: str) -> None:
        """Plain JSON is taken under any name: some clients give their character set, and proxies expand a body."""
        if encoding in ("", "identity") or _PLAIN_JSON.match(upload.data):
            return
        if encoding != "zstd":
            raise ApiError(f"The body is encoded as {encoding!r:.80}. Send it as it is, or with zstd.", status=415)
        self._expand(upload)

    def _expand(self, upload: _Upload) -> None:
        """In pieces, so that the limits hold for what it expands to."""
        packed = bytes(upload.data)
        self._free(upload)
        try:
            for piece in _expanded(packed):
                self._append(upload, piece)
        except zstd.ZstdError as error:
            raise ApiError(f"The body cannot be expanded with zstd: {error}.") from None

    def _append(self, upload: _Upload, piece: bytes) -> None:
        self._make_room(upload, len(piece))
        upload.data += piece
        self._held_bytes += len(piece)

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


def _expanded(packed: bytes) -> Iterator[bytes]:
    for _ in range(MOST_ZSTD_FRAMES):
        frame = zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: ZSTD_WINDOW_LOG})
        yield frame.decompress(packed, EXPANDED_PIECE_BYTES)
        while not frame.eof:
            if frame.needs_input:
                raise zstd.ZstdError("it ends within a frame")
            yield frame.decompress(b"", EXPANDED_PIECE_BYTES)
        if not (packed := frame.unused_data):
            return
    raise zstd.ZstdError(f"it has more than {MOST_ZSTD_FRAMES} frames, the limit")
