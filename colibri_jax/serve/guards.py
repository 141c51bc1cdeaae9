"""Who may call the server, and with how much."""

import asyncio
import hmac
import ipaddress
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

from fastapi import Request
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect

from colibri_jax.notation.sizes import format_size
from colibri_jax.serve.failures import ApiError
from colibri_jax.settings.schema import Serving

BODIES_AT_ONCE = 3  # The bodies held in memory may total this many times `max_body`.
BODY_TIMEOUT_S = 60


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.partition("%")[0]).is_loopback


class Guards:
    def __init__(self, serving: Serving, address: str) -> None:
        self._serving, self._is_local = serving, is_loopback(address)
        own = [] if self._is_local else [socket.gethostname(), f"{socket.gethostname()}.local"]
        self._names = {_host_name(name) for name in ("localhost", serving.host, *own, *serving.allow_hosts)}
        self.origins = [origin.lower().rstrip("/") for origin in serving.allow_origins]
        self._received_bytes = 0

    def check_host(self, headers: Headers) -> None:
        """Refuse an unknown Host (DNS rebinding) and a foreign Origin (cross-site requests)."""
        host, origin = headers.get("host", ""), headers.get("origin")
        has_key_instead = self._serving.api_key and not self._is_local
        if not (has_key_instead or "*" in self._names or self._is_own(_host_name(host))):
            raise ApiError(f"This server does not answer to the host {host!r:.80}. See --allow-hosts.", status=403)
        if origin is not None and origin.partition("://")[2] != host and not {"*", origin.lower()} & {*self.origins}:
            raise ApiError(f"Pages from {origin!r:.80} may not call this server. See --allow-origins.", status=403)

    def check_key(self, headers: Headers) -> None:
        if not (key := self._serving.api_key):
            return
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        bearer_key = bearer.strip() if scheme.lower() == "bearer" else ""
        offered = headers.get("x-api-key", ""), bearer_key
        if not any(hmac.compare_digest(each.encode(), key.encode()) for each in offered):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or as `x-api-key`."
            raise ApiError(message, status=401, code="invalid_api_key")

    @asynccontextmanager
    async def body(self, request: Request) -> AsyncIterator[bytearray]:
        """Receive the body. Its bytes count toward `BODIES_AT_ONCE` until the `with` block ends."""
        data, most = bytearray(), self._serving.max_body
        try:
            async with asyncio.timeout(BODY_TIMEOUT_S):
                async for chunk in request.stream():
                    self.check_size(len(data) + len(chunk))
                    if self._received_bytes + len(chunk) > BODIES_AT_ONCE * most:
                        raise ApiError("Too many large requests are arriving at once. Try again.", status=429)
                    data += chunk
                    self._received_bytes += len(chunk)
            yield data
        except (ClientDisconnect, TimeoutError):
            raise ApiError(f"The body did not arrive whole within {BODY_TIMEOUT_S} s.", status=408) from None
        finally:
            self._received_bytes -= len(data)
            data.clear()

    def check_size(self, nbytes: int) -> None:
        if nbytes > (most := self._serving.max_body):
            raise ApiError(f"The body is larger than {format_size(most)}, the limit. See --max-body.", status=413)

    def _is_own(self, name: str) -> bool:
        """Whether a Host header names this server. DNS rebinding needs a name, so addresses are checked loosely."""
        try:
            address = ipaddress.ip_address(name)
        except ValueError:
            return bool(name) and name in self._names
        return address.is_loopback or address.is_unspecified or not self._is_local or name in self._names


def _host_name(host: str) -> str:
    try:
        return "" if "@" in host else (urlsplit(f"//{host}").hostname or "").removesuffix(".")
    except ValueError:
        return ""
