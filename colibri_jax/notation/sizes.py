"""Byte counts as people write and read them."""

import re
from fractions import Fraction

from colibri_jax.errors import SettingsError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([kmgt])(ib?|b)?|b)?", re.ASCII | re.IGNORECASE)


def parse_size(text: str) -> int:
    """Bytes in `text`. `8G` and `8GiB` are 2^30-based, as in Docker and systemd; `8GB` is decimal."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise SettingsError(f"{text!r} is not a size. Write it like 1.5G, 512MiB or 8GB.")
    number, prefix, suffix = match.groups()
    base = 1000 if suffix in ("b", "B") else 1024
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Fraction(number) * base**power)


def format_size(nbytes: float) -> str:
    """About three digits and a binary unit: `1.50 GiB`, `212 MiB`."""
    for unit, name in ((GIB << 10, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        value = abs(nbytes) / unit
        if value >= 1:
            return f"{nbytes / unit:.{2 if value < 10 else 1 if value < 100 else 0}f} {name}"
    return f"{nbytes:.0f} B"


def exact_size(nbytes: int) -> str:
    """Text that `parse_size` turns into the same number: `2G`, `1536M`."""
    units = ((GIB, "G"), (MIB, "M"), (KIB, "K"), (1, ""))
    return next(f"{nbytes // unit}{name}" for unit, name in units if nbytes % unit == 0)


def whole_mib(nbytes: int) -> str:
    """The least whole number of MiB that holds this much, as a flag takes it."""
    return f"{-(-nbytes // MIB)}M"


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
