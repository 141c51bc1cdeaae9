"""A picture whose header has been read."""

import base64
import hashlib
import io
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from colibri_jax.errors import PromptError
from colibri_jax.notation.sizes import MIB, format_size
from colibri_jax.pictures import jpeg, png

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 80_000_000  # Below the size at which Pillow warns.
MAX_SIDE = 65_535
MAX_FILE_BYTES = 128 * MIB
MAX_PICTURES = 1024  # In one conversation.
MAX_HEADER_READS = 50_000

# Pillow reads many more, and runs other programs for some.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
# For each pixel: the decoder's own buffers, the image, and its copy in another mode or turned upright.
PIXEL_BYTES, CANVAS_PIXEL_BYTES = 14, 22
_WITH_CANVASES = ("WEBP", "AVIF", "TIFF")
DECODER_BYTES = 16 * MIB

_ORIENTATION_TAG, _SIDEWAYS = 0x0112, (5, 6, 7, 8)
_DATA_URL = re.compile(r"\s*data:[^,]{0,200},", re.IGNORECASE)
_URL = re.compile(r"\s*[a-z][a-z0-9+.-]{1,20}://", re.IGNORECASE)
_WHITESPACE = b" \t\r\n"
_ESCAPES = {b"%2B": b"+", b"%2F": b"/", b"%3D": b"=", b"%0A": b"", b"%0D": b""}  # As in a URL that has been quoted.
_HEIF_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif1")


class PictureError(PromptError):
    """A picture is damaged, too large, or cannot be had."""


@dataclass(frozen=True, eq=False)
class Picture:
    name: str  # For messages.
    digest: str  # Of its content.
    size: tuple[int, int]  # Width and height, when upright.
    orientation: int  # As EXIF numbers it.
    decoding_bytes: int
    content: "bytes | Image" = field(repr=False)  # A file, or a copy of a program's image.

    @property
    def nbytes(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else 0


class _RationedFile(io.BytesIO):
    """Pillow takes padding in a header byte by byte, and keeps each segment, so a few MiB could take it a minute."""

    reads_left: float = MAX_HEADER_READS

    def read(self, size: int | None = -1) -> bytes:
        self.reads_left -= 1
        if self.reads_left < 0:
            raise ValueError(f"its header has more than {MAX_HEADER_READS:,} pieces")
        return super().read(size)


def pictures_of(values: object) -> list[Picture]:
    """From a list of what `picture_of` takes, or from one alone."""
    if not isinstance(values, list | tuple):
        return [] if values is None else [picture_of(values)]
    require_count(len(values))
    return [picture_of(value, f"Picture {number}") for number, value in enumerate(values, 1)]


def require_count(count: int) -> None:
    if count > MAX_PICTURES:
        raise PictureError(f"There are more than {MAX_PICTURES} pictures, the limit. Send fewer.")


def picture_of(value: object, name: str = "The picture") -> Picture:
    """From a Pillow image, a file or its path or bytes, or a data URL."""
    if isinstance(value, Picture):
        return value
    from PIL import Image

    if isinstance(value, Image.Image):
        return _from_image(value, name)
    if isinstance(value, bytes | bytearray | memoryview):
        return from_bytes(bytes(value), name)
    if isinstance(value, io.BufferedIOBase):
        with explaining(name):
            return from_bytes(value.read(MAX_FILE_BYTES + 1), name)
    if isinstance(value, str) and (_DATA_URL.match(value) or _URL.match(value)):
        return from_inline(value, name)
    if isinstance(value, str | os.PathLike):
        return from_file(Path(os.path.expanduser(value)))  # noqa: PTH111 (pathlib's raises on an unknown user.)
    raise PictureError(
        f"{name} is a {type(value).__name__}. Give a Pillow image, a binary file, its path or bytes, or a data URL."
    )


def from_file(path: Path) -> Picture:
    """It may be a pipe, as from a screenshot tool."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise PictureError(f"Cannot read the picture {path!s:.200}: {cause}. Check the path.") from None
    return from_bytes(data, str(path))


def from_inline(text: str, name: str) -> Picture:
    """From a data URL, or from base64 alone. Nothing is fetched, and no file is read."""
    if _URL.match(text):
        raise PictureError(f"{name} is a URL, and nothing is fetched. Send the picture itself, as a base64 data URL.")
    header = _DATA_URL.match(text)
    try:
        digits = text[header.end() if header else 0 :].encode().translate(None, _WHITESPACE)
        for escape, digit in _ESCAPES.items():
            digits = digits.replace(escape, digit)
        digits = digits.rstrip(b"=")
        data = base64.b64decode(digits + b"=" * (-len(digits) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise PictureError(f"{name} is not base64. Send it as data:image/png;base64,…") from None
    return from_bytes(data, name)


def from_bytes(data: bytes, name: str) -> Picture:
    if len(data) > MAX_FILE_BYTES:
        raise PictureError(f"{name} is larger than {format_size(MAX_FILE_BYTES)}, the limit. Scale it down.")
    with explaining(name, data):
        if data.startswith(png.SIGNATURE):
            data = png.without_text(data)
        elif data.startswith(jpeg.SIGNATURE):
            jpeg.require_whole(data)
        with open_image(data) as image:
            return _described(image, name, _digest(data), data)


def open_image(data: bytes) -> "Image":
    from PIL import Image

    Image.init()
    image = Image.open(file := _RationedFile(data), formats=[name for name in FORMATS if name in Image.OPEN])
    file.reads_left = math.inf
    return image


@contextmanager
def explaining(name: str, data: bytes = b"") -> Iterator[None]:
    """Pillow's plugins raise errors of many kinds on a damaged file."""
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except PictureError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise PictureError(f"{name} has more than {MAX_PIXELS:,} pixels, the limit. Scale it down.") from None
    except UnidentifiedImageError:
        if data[4:].startswith(_HEIF_BRANDS):
            raise PictureError(f"{name} is a HEIC photo, which cannot be read. Save it as JPEG.") from None
        found = "is damaged, or is none of these" if data else "is empty, and so none of these"
        raise PictureError(f"{name} {found}: {', '.join(FORMATS)}. Save it again as one of them.") from None
    except Exception as error:
        raise PictureError(f"{name} is damaged: {error!s:.200}. Save or send it again.") from None


def _from_image(image: "Image", name: str) -> Picture:
    with explaining(name):
        _require_size(image.size, name)
        own = image.copy()
        drawing = own.mode, own.size, own.getpalette(None), *map(own.info.get, ("transparency", "icc_profile"))
        return _described(own, name, _digest(own.tobytes(), repr((drawing, _orientation(own))).encode()), own)


def _described(image: "Image", name: str, digest: str, content: "bytes | Image") -> Picture:
    _require_size(image.size, name)
    orientation, (width, height) = _orientation(image), image.size
    size = (height, width) if orientation in _SIDEWAYS else (width, height)
    return Picture(name, digest, size, orientation, decoding_bytes(size, image.format), content)


def decoding_bytes(size: tuple[int, int], file_format: str | None) -> int:
    return DECODER_BYTES + (CANVAS_PIXEL_BYTES if file_format in _WITH_CANVASES else PIXEL_BYTES) * size[0] * size[1]


def _orientation(image: "Image") -> int:
    """Pillow turns a TIFF by itself. A PNG's own `getexif` would decode it, to look for EXIF after the pixels."""
    from PIL import Image

    try:
        found = 1 if image.format == "TIFF" else Image.Image.getexif(image).get(_ORIENTATION_TAG)
    except Exception:  # A viewer shows a photo whose EXIF is damaged.
        return 1
    return found if type(found) is int and 1 <= found <= 8 else 1


def _require_size(size: tuple[int, int], name: str) -> None:
    width, height = size
    if not 0 < width * height <= MAX_PIXELS or max(size) > MAX_SIDE:
        raise PictureError(
            f"{name} is {width}x{height}; the limits are 1 to {MAX_PIXELS:,} pixels, and {MAX_SIDE:,} on a side. "
            "Scale it down."
        )


def _digest(*parts: bytes) -> str:
    state = hashlib.blake2b(digest_size=16)
    for part in parts:
        state.update(part)
    return state.hexdigest()
