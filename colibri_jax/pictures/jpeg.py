"""Walk a JPEG's segments, which tells whether it is whole without decoding it."""

import re

SIGNATURE = b"\xff\xd8\xff"
MAX_SEGMENTS = 10_000
MAX_SCANS = 100  # Each takes a pass over all pixels, and may be a few bytes. A progressive photo has about ten.
_SCAN, _END = b"\xff\xda", b"\xff\xd9"
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")  # The end, or the start of a segment. A scan's data has neither.


def require_whole(data: bytes) -> None:
    """Damage raises a ValueError. Anything may follow the end, as a phone's video does."""
    start = scans = 0
    for _ in range(MAX_SEGMENTS):
        if not (marker := _MARKER.search(data, start)):
            raise ValueError("the file is cut short")
        if marker[0] == _END:
            return
        if marker[0] == _SCAN and (scans := scans + 1) > MAX_SCANS:
            raise ValueError(f"it has more than {MAX_SCANS} scans")
        start = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2])
    raise ValueError(f"it has more than {MAX_SEGMENTS:,} segments")
