"""Who may call the server."""

import hmac
import ipaddress
import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from colibri_jax.serve.failures import ApiError
from colibri_jax.settings.schema import Serving


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.partition("%")[0]).is_loopback


class Guards:
    def __init__(self, serving: Serving, address: str) -> None:
        self._serving, self._is_local = serving, is_loopback(address)
        own = [] if self._is_local else [socket.gethostname(), f"{socket.gethostname()}.local"]
        self._names = {_host_name(name) for name in ("localhost", serving.host, *own, *serving.allow_hosts)}
        self.origins = [origin.lower().rstrip("/") for origin in serving.allow_origins]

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
