"""Walk a PNG's chunks, which tells of most damage without decoding it."""

import zlib

SIGNATURE = b"\x89PNG\r\n\x1a\n"
MAX_CHUNKS = 100_000  # Some programs write one for each row.
_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_FRAME_BYTES = 12  # A chunk's length, type and checksum.


def without_text(data: bytes) -> bytes:
    """Pillow would expand comments to 64 MiB as it opens the file, or refuse a long one. Damage raises a ValueError."""
    view, kept = memoryview(data), list[memoryview]()
    start, kept_from = len(SIGNATURE), 0
    for _ in range(MAX_CHUNKS):
        kind, stop = data[start + 4 : start + 8], start + _FRAME_BYTES + int.from_bytes(view[start : start + 4])
        if kind == b"IEND" or start == len(data):
            return b"".join([*kept, view[kept_from:]]) if kept else data
        if stop > len(data):
            raise ValueError("the file is cut short")
        if kind == b"IDAT" and zlib.crc32(view[start + 4 : stop - 4]) != int.from_bytes(view[stop - 4 : stop]):
            raise ValueError("its pixels do not match their checksum")
        if kind in _TEXT_CHUNKS:
            kept += [view[kept_from:start]] if kept_from < start else []
            kept_from = stop
        start = stop
    raise ValueError(f"it has more than {MAX_CHUNKS:,} chunks")
