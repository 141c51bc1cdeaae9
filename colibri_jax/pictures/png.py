"""Take the comments out of a PNG. Pillow would expand them to 64 MiB as it opens the file, or refuse a long one."""

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_FRAME_BYTES = 12  # A chunk's length, type and checksum.


def without_text(data: bytes) -> bytes:
    """Any other file stays as it is."""
    if not (data.startswith(SIGNATURE) and any(kind in data for kind in _TEXT_CHUNKS)):
        return data
    kept, start, view = bytearray(SIGNATURE), len(SIGNATURE), memoryview(data)
    while start < len(data):
        stop = start + _FRAME_BYTES + int.from_bytes(view[start : start + 4])
        if data[start + 4 : start + 8] not in _TEXT_CHUNKS:
            kept += view[start:stop]
        start = stop
    return bytes(kept)
