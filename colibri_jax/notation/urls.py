"""Tell a store's URL from a path, and show it without its secrets."""

import re
from urllib.parse import urlsplit


def is_url(name: object) -> bool:
    return isinstance(name, str) and bool(re.match(r"[A-Za-z][A-Za-z\d+.-]*://", name))


def public_name(name: str) -> str:
    """A URL without its user, password and query. Any other name is left as it is."""
    if not is_url(name):
        return name
    try:
        parts = urlsplit(name)
        parts.port  # noqa: B018 (It raises where a slash in a password cuts the host short.)
    except ValueError:
        return f"{name.partition(':')[0]}://..."
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
