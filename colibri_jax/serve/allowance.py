"""Memory that responses share."""

import asyncio
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from colibri_jax.serve.failures import ApiError

# When only this part of an allowance is left, one growing response is ended. The others use it until that one is gone.
MARGIN_DIVISOR = 16


@dataclass(eq=False)
class Holding:
    reserved_bytes: int
    most_growth_bytes: int
    grown_bytes: int = 0
    is_refused: bool = False


class Allowance:
    """First come, first served, so that a large request is not passed for ever.

    A response reserves its memory, or is charged as it grows. There is always room for all reservations and the whole
    growth of any one response, so only responses that grow side by side can run out.

    It belongs to the event loop, but any thread may call `grow`.
    """

    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes
        self._holdings: list[Holding] = []
        self._lock = threading.Lock()  # For the holdings.
        self._head_of_queue, self._returned = asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def holding(self, nbytes: int, most_growth_bytes: int = 0, may_wait: bool = True) -> AsyncIterator[Holding]:
        """The two sizes together must not be more than the whole allowance."""
        holding = Holding(nbytes, most_growth_bytes)
        async with self._head_of_queue:
            while not self._try_to_add(holding):
                if not may_wait:
                    raise ApiError("Too many large responses are being made or read. Try again.", status=429)
                self._returned.clear()
                await self._returned.wait()
        try:
            yield holding
        finally:
            with self._lock:
                self._holdings.remove(holding)
            self._returned.set()

    def grow(self, holding: Holding, nbytes: int) -> None:
        with self._lock:
            others = [other for other in self._holdings if other is not holding and other.grown_bytes]
            keeps_margin = others and not any(other.is_refused for other in others)
            if self._free_bytes() - nbytes < (self._nbytes // MARGIN_DIVISOR if keeps_margin else 0):
                holding.is_refused = True
                raise ApiError(
                    "This answer and others without max_tokens have used up the memory for responses. "
                    "Try again, or set max_tokens, which reserves the memory.",
                    "max_tokens",
                    429,
                )
            holding.grown_bytes += nbytes

    def _try_to_add(self, holding: Holding) -> bool:
        with self._lock:
            together = [*self._holdings, holding]
            promised = sum(each.reserved_bytes for each in together) + max(each.most_growth_bytes for each in together)
            has_room = promised <= self._nbytes and holding.reserved_bytes <= self._free_bytes()
            if has_room:
                self._holdings.append(holding)
            return has_room

    def _free_bytes(self) -> int:
        return self._nbytes - sum(each.reserved_bytes + each.grown_bytes for each in self._holdings)
