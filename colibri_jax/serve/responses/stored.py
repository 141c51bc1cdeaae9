"""Finished responses, kept in memory for `previous_response_id`."""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from colibri_jax.api.chats.json_values import parse_json
from colibri_jax.plan.footprint import STORED_RESPONSES_BYTES
from colibri_jax.serve.failures import ApiError

_ENTRY_BYTES = 512  # What Python takes for an entry, besides its texts.
_BODIES_DIVISOR = 4  # A body repeats its request's tools. Bodies get this part of the room, and so crowd out no items.

T = TypeVar("T")


class Stored(NamedTuple):
    previous_id: str | None
    input: bytes  # These two are JSON arrays of items.
    output: bytes


class _Recent(Generic[T]):
    """The most recently used values that fit."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self.nbytes = most_bytes, 0
        self._entries: OrderedDict[str, tuple[T, int]] = OrderedDict()

    def add(self, name: str, value: T, nbytes: int) -> None:
        self._entries[name] = value, nbytes + _ENTRY_BYTES
        self.nbytes += nbytes + _ENTRY_BYTES

    def get(self, name: str) -> T | None:
        if name not in self._entries:
            return None
        self._entries.move_to_end(name)
        return self._entries[name][0]

    def remove(self, name: str) -> None:
        self.nbytes -= self._entries.pop(name, (None, 0))[1]

    def trim(self) -> None:
        while self.nbytes > self._most_bytes:
            self.remove(next(iter(self._entries)))


class StoredResponses:
    """The least recently used go first, and a response never before one that follows it. Any thread may use it."""

    def __init__(self, most_bytes: int = STORED_RESPONSES_BYTES) -> None:
        self._bodies = _Recent[bytes](most_bytes // _BODIES_DIVISOR)
        self._items = _Recent[Stored](most_bytes - most_bytes // _BODIES_DIVISOR)
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        return self._bodies.nbytes + self._items.nbytes

    def put(self, name: str, stored: Stored, body: bytes) -> None:
        with self._lock:
            self._bodies.add(name, body, len(body))
            self._items.add(name, stored, len(stored.input) + len(stored.output))
            self._chain(name)
            self._bodies.trim()
            self._items.trim()

    def response(self, name: str) -> bytes:
        with self._lock:
            if (body := self._bodies.get(name)) is None:
                raise _not_found(name)
        return body

    def delete(self, name: str) -> None:
        with self._lock:
            if not (self._bodies.get(name) or self._items.get(name)):
                raise _not_found(name)
            self._bodies.remove(name)
            self._items.remove(name)

    def conversation(self, name: str, most_bytes: int) -> list[Any]:
        """All items up to the end of this response."""
        with self._lock:
            chain = self._chain(name)
        if not chain or chain[-1].previous_id:
            raise ApiError(
                f"Previous response with id '{name:.80}' not found. The server keeps the latest ones, in memory. "
                "Send the whole conversation as input.",
                "previous_response_id",
                code="previous_response_not_found",
            )
        return _parsed([items for stored in reversed(chain) for items in (stored.input, stored.output)], most_bytes)

    def outputs(self, names: Iterable[str], most_bytes: int) -> list[Any]:
        """The output items of those of these responses that are kept."""
        with self._lock:
            arrays = [stored.output for name in names if (stored := self._items.get(name))]
        return _parsed(arrays, most_bytes)

    def _chain(self, name: str | None) -> list[Stored]:
        """This response and those before it, as far back as they are kept. That counts as a use of each."""
        chain = []
        while name is not None and (stored := self._items.get(name)):
            chain.append(stored)
            name = stored.previous_id
        return chain


def _parsed(arrays: Sequence[bytes], most_bytes: int) -> list[Any]:
    """Together they have the limits of a request that sent them again."""
    if sum(map(len, arrays)) > most_bytes:
        raise ApiError("The stored conversation is larger than a request may be. See --max-body.", status=413)
    items = b",".join(filter(None, (array[1:-1] for array in arrays)))
    return parse_json(b"[" + items + b"]", "The stored conversation")


def _not_found(name: str) -> ApiError:
    return ApiError(f"There is no stored response {name!r:.80}.", status=404)
