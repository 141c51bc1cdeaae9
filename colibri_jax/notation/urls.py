"""Tell a store's URL from a path and from an address on the Hugging Face Hub, and show it without its secrets."""

import re
from urllib.parse import urlsplit

HUB_HOSTS = ("hf.co", "huggingface.co", "www.huggingface.co")

_SCHEME = re.compile(r"[A-Za-z][A-Za-z\d+.-]*://")
_HUB_PAGE = re.compile(rf"(https?://(?:[^/?#]*@)?)?(?:{'|'.join(map(re.escape, HUB_HOSTS))})/([^?#]*)", re.IGNORECASE)
_SERVED_BY_HUB = re.compile(r"(?:datasets/|spaces/|buckets/)?[^/]+/[^/]+/(?:resolve|raw)(?:/|$)")
_MODEL_FILE_ENDINGS = (".gguf", ".safetensors", ".json")


def is_url(name: object) -> bool:
    """Whether it is a store's URL. A model's address on the Hub is none."""
    if not isinstance(name, str) or not _SCHEME.match(name):
        return False
    return hub_uri_path(name) is None and hub_page_path(name) is None


def hub_uri_path(name: str) -> str | None:
    """What follows `hf://`."""
    scheme, separator, path = name.partition("://")
    return path if separator and scheme.lower() == "hf" else None


def hub_page_path(name: str) -> str | None:
    """What follows the Hub's host, without a query. The Hub can serve a store's folder too, and that gives None."""
    if not (match := _HUB_PAGE.match(name)):
        return None
    scheme, path = match.groups()
    is_store = scheme and _SERVED_BY_HUB.match(path) and not path.endswith(_MODEL_FILE_ENDINGS)
    return None if is_store else path


def public_name(name: str) -> str:
    """A URL without its user, password and query. Any other name is left as it is."""
    if not _SCHEME.match(name) or hub_uri_path(name) is not None:
        return name
    try:
        parts = urlsplit(name)
        parts.port  # noqa: B018 (It raises where a slash in a password cuts the host short.)
    except ValueError:
        return f"{name.partition(':')[0]}://..."
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"
