"""The web page's files. Only those that are listed at import are served, so no request names a path on disk."""

from pathlib import Path

from fastapi import Request, Response

_FOLDER = Path(__file__).parent / "page"
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".mjs": "text/javascript"}
_HEADERS = {
    "content-security-policy": (
        "default-src 'self'; img-src data:; object-src 'none'; base-uri 'none'; frame-ancestors 'none'; "
        "form-action 'none'"
    ),
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",  # A browser would look up the host of each link in an answer.
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}

PAGE_FILES = {"/": _FOLDER / "index.html"} | {
    f"/{path.relative_to(_FOLDER).as_posix()}": path for path in _FOLDER.rglob("*") if path.suffix in _MEDIA_TYPES
}


async def page_file(request: Request) -> Response:
    path = PAGE_FILES[request.scope["path"]]
    return Response(path.read_bytes(), 200, _HEADERS, _MEDIA_TYPES[path.suffix])
