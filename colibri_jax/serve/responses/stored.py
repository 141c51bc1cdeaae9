"""Finished responses, kept in memory for `previous_response_id`."""

import threading
from collections import OrderedDict
from typing import Any, NamedTuple

from colibri_jax.plan.footprint import STORED_RESPONSES_BYTES
from colibri_jax.serve.bodies import parse_json
from colibri_jax.serve.failures import ApiError

_ENTRY_BYTES = 512  # What Python takes for an entry, besides its texts.


class Stored(NamedTuple):
    previous_id: str | None
    items: bytes  # A JSON array: the request's own input, and then the output.
    response: bytes

    @property
    def nbytes(self) -> int:
        return _ENTRY_BYTES + len(self.items) + len(self.response)


class StoredResponses:
    """The least recently used go first, and a response never before one that follows it. Any thread may use it."""

    def __init__(self, most_bytes: int = STORED_RESPONSES_BYTES) -> None:
        self._most_bytes, self.nbytes = most_bytes, 0
        self._entries: OrderedDict[str, Stored] = OrderedDict()
        self._lock = threading.Lock()

    def put(self, name: str, stored: Stored) -> None:
        with self._lock:
            self._entries[name] = stored
            self.nbytes += stored.nbytes
            self._touch_chain(name)
            while self.nbytes > self._most_bytes:
                self.nbytes -= self._entries.popitem(last=False)[1].nbytes

    def response(self, name: str) -> bytes:
        with self._lock:
            return self._entry(name).response

    def delete(self, name: str) -> None:
        with self._lock:
            self.nbytes -= self._entry(name).nbytes
            del self._entries[name]

    def conversation(self, name: str, most_bytes: int) -> list[Any]:
        """All items up to the end of this response, which may take as much as a request that sent them again."""
        with self._lock:
            chain = self._touch_chain(name)
        if not chain or chain[-1].previous_id:
            raise ApiError(
                f"Previous response with id '{name:.80}' not found. The server keeps the latest ones, in memory. "
                "Send the whole conversation as input.",
                "previous_response_id",
                code="previous_response_not_found",
            )
        if sum(len(stored.items) for stored in chain) > most_bytes:
            raise ApiError(
                "That conversation is larger than a request may be. See --max-body.", "previous_response_id", 413
            )
        items = b",".join(filter(None, (stored.items[1:-1] for stored in reversed(chain))))
        return parse_json(b"[" + items + b"]", "The stored conversation")

    def items(self, name: str) -> list[Any]:
        with self._lock:
            stored = self._entry(name)
        return parse_json(stored.items, "The stored response")

    def _entry(self, name: str) -> Stored:
        if name not in self._entries:
            raise ApiError(f"There is no stored response {name!r:.80}.", status=404)
        return self._entries[name]

    def _touch_chain(self, name: str | None) -> list[Stored]:
        """This response and those before it, as far back as they are kept."""
        chain = []
        while name is not None and name in self._entries:
            self._entries.move_to_end(name)
            chain.append(self._entries[name])
            name = chain[-1].previous_id
        return chain
