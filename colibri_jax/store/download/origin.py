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
REST_S = 5.0  # For this long after the last attempt has failed, further reads fail at once.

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
        query = f"?{parts.query}" if parts.query else ""
        return spec | {"base_url": f"{parts.scheme}://{parts.netloc}{query}", "path": f"/{path}"}
    if parts.query or "@" in parts.netloc:
        raise ModelError(f"{name} takes no credentials or query in its URL. Put credentials in the environment.")
    return spec | {"bucket": parts.netloc, "path": path}


class _TransientError(Exception):
    """A failure that may pass."""


class Origin:
    """Nothing is asked of the server before the first read. `name` is its URL without credentials.

    The reading threads share it without a lock. Each field that changes is replaced whole, and a stale value costs
    only a request.
    """

    def __init__(self, url: str) -> None:
        self.name, self._spec = public_name(url), kvstore_spec(url)
        parts = urlsplit(url)
        user_info = parts.netloc.rpartition("@")[0]
        self._secrets = [secret for secret in (parts.query, parts.password, user_info) if secret]
        self._kvstore: Any = None
        self._has_ranges = True
        self._given_up: tuple[float, str] = -REST_S, ""  # When the attempts last ran out, and the error's message.

    def small_file(self, key: str, most_bytes: int) -> bytes:
        """A file of unknown length. Asking first for the byte past the limit refuses a larger one unread."""

        def read() -> bytes:
            try:
                self._read(key, slice(most_bytes, most_bytes + 1))
            except _TransientError as fault:
                if not str(fault).startswith("OUT_OF_RANGE") and "ignored by server" not in str(fault):
                    raise
                if len(data := self._read(key)) <= most_bytes:
                    return data
            raise FetchError(f"{self.name}/{key} is larger than {format_size(most_bytes)}, so it is no store's.")

        return self._with_retries(key, read)

    def stream(self, key: str, nbytes: int) -> Iterator[bytes]:
        """The first `nbytes` of a file, a range at a time."""
        done = 0
        while done < nbytes:
            data = self._with_retries(key, partial(self._next_range, key, done, nbytes))
            yield data
            done += len(data)

    def _next_range(self, key: str, start: int, end: int) -> bytes:
        if self._has_ranges:
            try:
                return self._read(key, slice(start, min(start + RANGE_BYTES, end)))
            except _TransientError as fault:
                if "ignored by server" not in str(fault):
                    raise
            self._has_ranges = False
            log.warning("%s ignores byte ranges, so whole blocks pass through memory, outside the budget.", self.name)
        data = self._read(key, timeouts=-(-end // RANGE_BYTES))  # The time that its ranges would have had.
        if len(data) < end:
            raise _TransientError(f"it has {len(data)} bytes of {end}")
        return data[start:end]

    def _with_retries(self, key: str, read: Callable[[], bytes]) -> bytes:
        for attempt in range(1, ATTEMPTS + 1):
            given_up_at, last_message = self._given_up
            if time.monotonic() < given_up_at + REST_S:
                raise FetchError(last_message)
            try:
                return read()
            except _TransientError as fault:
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
            if not self._kvstore:
                future = ts.KvStore.open(self._spec)
                self._kvstore = future.result(timeout=TIMEOUT_S)
            future = self._kvstore.read(key, byte_range=span)
            result = future.result(timeout=timeouts * TIMEOUT_S)
        except TimeoutError:
            future.cancel()
            raise _TransientError(f"no whole reply in {timeouts * TIMEOUT_S:g} s") from None
        except ValueError as error:  # Its text may hold the URL, so it is not chained.
            if (reason := self._reason(error)).startswith(("PERMISSION_DENIED", "UNAUTHENTICATED")):
                raise FetchError(f"{self.name}/{key} is refused: {reason}. Check the credentials.") from None
            raise _TransientError(reason) from None
        if result.state != "value":
            raise FetchError(
                f"There is no {self.name}/{key}. The URL must name the folder of a whole store. If that was replaced, "
                "remove its cache with `colibri models --remove`."
            )
        return bytes(result.value)

    def _reason(self, error: ValueError) -> str:
        """TensorStore's message, shortened and without credentials."""
        text = re.sub(r"^ABORTED: All \d+ retry attempts failed: ", "", str(error))
        text = re.split(r" \[(?:source locations|\w+=)", text)[0]
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return "".join(filter(str.isprintable, text[:200]))
