"""The server that holds a store, read through TensorStore in bounded time."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from urllib.parse import unquote, urlsplit

from colibri_jax.errors import FetchError, ModelError
from colibri_jax.notation.sizes import MIB, format_size
from colibri_jax.notation.urls import public_name

log = logging.getLogger(__name__)

RANGE_BYTES = 2 * MIB  # What one request holds in memory.
TIMEOUT_S = 20.0  # For each request of up to that size.
ATTEMPTS, RETRY_PAUSE_S = 3, 0.5
REST_S = 5.0  # After a server is given up, the reads that were queued behind fail at once.

_DRIVERS = {"http": "http", "https": "http", "gs": "gcs", "s3": "s3"}


def kvstore_spec(url: str) -> dict[str, Any]:
    name = public_name(url)
    if (driver := _DRIVERS.get(name.partition(":")[0].lower())) is None:
        raise ModelError(f"{name} is of no kind that can be opened. A store's URL has http, https, gs or s3.")
    if name.endswith("://...") or not (parts := urlsplit(url)).hostname:
        raise ModelError(f"{name} has no valid host and port. In a password, write / as %2F, ? as %3F and # as %23.")
    path = f"{unquote(parts.path).strip('/')}/".lstrip("/")
    # `Origin` tries again itself. TensorStore alone would go on for a quarter of an hour.
    spec = {"driver": driver, "context": {f"{driver}_request_retries": {"max_retries": 1, "initial_delay": "50ms"}}}
    if driver == "http":
        query = f"?{parts.query}" * bool(parts.query)
        return spec | {"base_url": f"{parts.scheme}://{parts.netloc}{query}", "path": f"/{path}"}
    if parts.query or "@" in parts.netloc:
        raise ModelError(f"{name} takes no credentials or query in its URL. Put credentials in the environment.")
    return spec | {"bucket": parts.netloc, "path": path}


class _Fault(Exception):
    """A failure that may pass."""


class Origin:
    """Nothing is asked of the server before the first read. `name` is its URL without credentials."""

    def __init__(self, url: str) -> None:
        self.name, self._spec = public_name(url), kvstore_spec(url)
        parts = urlsplit(url)
        self._secrets = [each for each in (parts.query, parts.password, parts.netloc.rpartition("@")[0]) if each]
        self._kvstore: Any = None
        self._has_ranges = True
        self._given_up: tuple[float, str] = -REST_S, ""

    def small_file(self, key: str, most_bytes: int) -> bytes:
        """A file whose length nothing tells."""

        def read() -> bytes:
            try:
                self._read(key, slice(most_bytes, most_bytes + 1))
            except _Fault as fault:
                if not str(fault).startswith("OUT_OF_RANGE") and "ignored by server" not in str(fault):
                    raise
                if len(data := self._read(key)) <= most_bytes:
                    return data
            raise FetchError(f"{self.name}/{key} is larger than {format_size(most_bytes)}, so it is no store's.")

        return self._persist(key, read)

    def stream(self, key: str, nbytes: int) -> Iterator[bytes]:
        """The first `nbytes` of a file, a range at a time."""
        done = 0
        while done < nbytes:
            yield (data := self._persist(key, partial(self._part, key, done, nbytes)))
            done += len(data)

    def _part(self, key: str, start: int, end: int) -> bytes:
        if self._has_ranges:
            try:
                return self._read(key, slice(start, min(start + RANGE_BYTES, end)))
            except _Fault as fault:
                if "ignored by server" not in str(fault):
                    raise
            self._has_ranges = False
            log.warning("%s ignores byte ranges, so whole blocks pass through memory, outside the budget.", self.name)
        if len(data := self._read(key, timeouts=-(-end // RANGE_BYTES))) < end:
            raise _Fault(f"it has {len(data)} bytes of {end}")
        return data[start:end]

    def _persist(self, key: str, read: Callable[[], bytes]) -> bytes:
        for attempt in range(1, ATTEMPTS + 1):
            if time.monotonic() < self._given_up[0] + REST_S:
                raise FetchError(self._given_up[1])
            try:
                return read()
            except _Fault as fault:
                problem = f"Cannot fetch {self.name}/{key}: {fault}"
            if attempt < ATTEMPTS:
                log.warning("%s. Trying again.", problem)
                time.sleep(RETRY_PAUSE_S * attempt)
        message = f"{problem} ({ATTEMPTS} attempts). Check the server and the network; what was fetched is kept."
        self._given_up = time.monotonic(), message
        raise FetchError(message)

    def _read(self, key: str, span: slice | None = None, timeouts: int = 1) -> bytes:
        import tensorstore as ts

        try:
            self._kvstore = self._kvstore or (future := ts.KvStore.open(self._spec)).result(timeout=TIMEOUT_S)
            result = (future := self._kvstore.read(key, byte_range=span)).result(timeout=timeouts * TIMEOUT_S)
        except TimeoutError:
            future.cancel()
            raise _Fault(f"no whole reply in {timeouts * TIMEOUT_S:g} s") from None
        except ValueError as error:  # Its text may hold the URL, so it is not chained.
            if (reason := self._reason(error)).startswith(("PERMISSION_DENIED", "UNAUTHENTICATED")):
                raise FetchError(f"{self.name}/{key} is refused: {reason}. Check the credentials.") from None
            raise _Fault(reason) from None
        if result.state != "value":
            raise FetchError(
                f"There is no {self.name}/{key}. The URL must name the folder of a whole store. If that was replaced, "
                "remove its cache with `colibri models --remove`."
            )
        return bytes(result.value)

    def _reason(self, error: ValueError) -> str:
        text = re.sub(r"^ABORTED: All \d+ retry attempts failed: ", "", str(error))
        text = re.split(r" \[(?:source locations|\w+=)", text)[0]
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return "".join(filter(str.isprintable, text[:200]))
