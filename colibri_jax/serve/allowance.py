"""Memory that requests wait their turn for."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Allowance:
    """First come, first served, so that a large request is not passed for ever. It belongs to the event loop."""

    def __init__(self, nbytes: int) -> None:
        self._free_bytes = nbytes
        self._head_of_queue, self._returned = asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def holding(self, nbytes: int) -> AsyncIterator[None]:
        """`nbytes` must not be more than the whole allowance."""
        async with self._head_of_queue:
            while nbytes > self._free_bytes:
                self._returned.clear()
                await self._returned.wait()
            self._free_bytes -= nbytes
        try:
            yield
        finally:
            self._free_bytes += nbytes
            self._returned.set()
