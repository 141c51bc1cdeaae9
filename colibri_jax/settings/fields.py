"""Parsers for the values of settings, as people write them, and the dataclass fields that carry a parser."""

import dataclasses
import difflib
import math
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from fractions import Fraction
from numbers import Integral
from pathlib import Path
from typing import Any

from colibri_jax.errors import SettingsError
from colibri_jax.notation.sizes import parse_size

Parser = Callable[[Any], Any]
ColdDir = Path | tuple[Path, ...]

LEAST_BARE_BYTES = 20_000  # A smaller number without a unit was meant to have one.
SIDE_STEP, MAX_SIDE = 32, 4096  # Of a picture that is made, in pixels.
VULKAN = "vulkan"
ALL_LAYERS = 9999  # More than any model may have.


def size(value: object) -> int:
    """Bytes from a number of them, or from text such as `1.5G`."""
    nbytes = parse_size(value) if isinstance(value, str) else whole(0, 1 << 62)(value)
    if 0 < nbytes < LEAST_BARE_BYTES and str(value).strip()[-1].isdigit():
        raise SettingsError(f"{value!r} would be {nbytes} bytes. Write it with its unit, like {value}M or {value}G.")
    return nbytes


def size_or_share(value: object) -> int | Fraction:
    if not (isinstance(value, str) and value.strip().endswith("%")):
        return size(value)
    if not (match := re.fullmatch(r"\s*(\d{1,3}(?:\.\d{0,9})?)\s*%\s*", value)) or Fraction(match[1]) > 100:
        raise SettingsError(f"{value!r} is not a percentage from 0% to 100%.")
    return Fraction(match[1]) / 100


def layers(value: object) -> int | tuple[int, ...]:
    """A count, `all`, or indices: a list, or text such as `0, 4, 8-11` or `[3]`."""
    text = f"[{','.join(map(str, value))}]" if isinstance(value, list | tuple | range) else str(value).strip().lower()
    if text == "all" or re.fullmatch(r"\d{1,20}", text):
        return ALL_LAYERS if text == "all" else min(int(text), ALL_LAYERS)
    indices: set[int] = set()
    for item in filter(str.strip, text.removeprefix("[").removesuffix("]").split(",")):
        span = re.fullmatch(r"\s*(\d{1,4})(?:\s*-\s*(\d{1,4}))?\s*", item)
        if not span or int(span[1]) > int(span[2] or span[1]):
            raise SettingsError(f"{value!r:.80} is neither a count, nor all, nor indices such as 0,4,8-11.")
        indices.update(range(int(span[1]), int(span[2] or span[1]) + 1))
    return tuple(sorted(indices))


def picture_size(value: object) -> tuple[int, int]:
    """A width and a height, from a pair of numbers or from text such as `768x512`."""
    is_pair = isinstance(value, list | tuple)
    sides = list(value) if is_pair else re.split(r"[x\u00d7*,]", str(value)[:80].lower())  # type: ignore[call-overload]
    try:
        width, height = map(whole(SIDE_STEP, MAX_SIDE), sides)
    except (SettingsError, ValueError):
        raise SettingsError(
            f"{value!r:.80} is not a width and a height from {SIDE_STEP} to {MAX_SIDE}, like 768x512."
        ) from None
    if width % SIDE_STEP or height % SIDE_STEP:
        nearest = "x".join(str(round(side / SIDE_STEP) * SIDE_STEP) for side in (width, height))
        raise SettingsError(
            f"{width}x{height} has a side that is no multiple of {SIDE_STEP}. The nearest is {nearest}."
        )
    return width, height


def whole(least: int, most: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        if isinstance(value, str) and value.strip().isdecimal() and len(value) < 30:
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
            raise SettingsError(f"{value!r} is not a whole number from {least} to {most}.")
        return int(value)

    return parse


def number(least: float, most: float) -> Callable[[Any], float]:
    def parse(value: Any) -> float:
        try:
            parsed = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            parsed = math.nan
        if not least <= parsed <= most:
            raise SettingsError(f"{value!r} is not a number from {least:g} to {most:g}.")
        return parsed

    return parse


def choice(*names: str) -> Parser:
    def parse(value: object) -> str:
        if (name := str(value).strip().lower()) not in names:
            raise SettingsError(f"{value!r} is not one of {', '.join(names)}.{suggestion(name, names)}")
        return name

    return parse


def device_name(value: object) -> str:
    """A Vulkan device may have its index, as in vulkan:1."""
    if found := re.fullmatch(rf"\s*{VULKAN}\s*:?\s*([0-9]{{1,2}})\s*", str(value), re.IGNORECASE):
        return f"{VULKAN}:{int(found[1])}"
    return choice("auto", "cpu", "gpu", VULKAN)(value)


def plugin(*names: str) -> Parser:
    """A built-in name, an import path, or a class."""

    def parse(value: Any) -> Any:
        is_path = isinstance(value, str) and re.fullmatch(r"\w+(\.\w+)*[:.]\w+(\.\w+)*", value.strip()[:1000])
        try:
            return value if callable(value) else value.strip() if is_path else choice(*names)(value)
        except SettingsError as error:
            raise SettingsError(f"{error} A class of your own is written as module:Class.") from None

    return parse


def placer(value: object) -> object:
    if isinstance(value, str) or not (callable(value) or isinstance(value, Collection)):
        raise SettingsError("Only Python can give this: a function of a block, or a tier for each block's index.")
    return value if callable(value) or isinstance(value, Mapping) else tuple(value)


def switch(value: object) -> bool:
    return choice("true", "yes", "on", "1", "false", "no", "off", "0")(value) in ("true", "yes", "on", "1")


def folder(value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise SettingsError(f"{value!r} is not a path.")
    if "\0" in os.fspath(value):
        raise SettingsError(f"{value!r} has a null character, which no path may.")
    try:
        os.fsencode(value)
    except UnicodeEncodeError:
        raise SettingsError(
            f"{os.fspath(value)!r} cannot be a path in this locale, whose encoding is {sys.getfilesystemencoding()}. "
            "Choose another name, or set LC_ALL=C.UTF-8."
        ) from None
    return Path(value)


def folders(value: object) -> ColdDir:
    """A path or a list. In text, a comma or colon parts two paths only if the second starts with /, ~/ or ./."""
    found: list[Path] = []
    for item in value if isinstance(value, list | tuple) and value else [value]:
        if not isinstance(item, str) or os.path.lexists(expand(folder(item))):
            found.append(folder(item))
        elif item.startswith("[") and item.endswith("]"):
            found += [folder(part.strip().strip("'\"")) for part in item[1:-1].split(",")]
        else:
            found += map(folder, re.split(r"[,:] *(?=(?:~|\.\.?)?/)", item))
    return found[0] if len(found) == 1 else tuple(found)


def heat_file(value: object) -> Path:
    """A damaged profile is overwritten, so the suffix is required to keep other files safe."""
    if (path := folder(value)).suffix != ".routing":
        raise SettingsError(f"{value!r} does not end in .routing.")
    return path


def chat_template(value: object) -> str | Path:
    """The name of one of the templates in `text/prompting/`, or a file."""
    if isinstance(value, str) and "{%" in value:
        raise SettingsError("This takes the name of a file, not a template's text. Save that in a file.")
    return str(value) if value in ("chatml", "deepseek-v3.2") else folder(value)


def model_name(value: Any) -> str:
    folder(value)
    return os.fspath(value)


def model_names(value: object) -> tuple[str, ...]:
    """A list, or text with commas. A path that exists is kept whole."""
    found: list[str] = []
    for item in map(model_name, value if isinstance(value, list | tuple) else [value]):
        found += [item] if os.path.lexists(expand(item)) else [model_name(part.strip()) for part in item.split(",")]
    return tuple(found)


def word(value: object) -> str:
    """The message leaves the value out, since it may be an API key."""
    if not isinstance(value, str) or not re.fullmatch(r"[!-~]{1,1024}", value.strip()):
        raise SettingsError("This takes one word of visible ASCII characters.")
    return value.strip()


def address(value: object) -> str:
    found = re.fullmatch(r"([\w.-]{1,253}|\[[\da-fA-F:.]{2,45}\]):(\d{1,5})", str(value).strip(), re.ASCII)
    if not (found and 0 < int(found[2]) < 1 << 16):
        raise SettingsError(f"{value!r:.80} is not an address and a port, like 10.0.0.1:7001 or [fd00::1]:7001.")
    return found[0]


def words(value: object) -> tuple[str, ...]:
    """A list, or text with commas."""
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(word(part) for item in items for part in str(item).split(",") if part.strip())


def expand(path: str | os.PathLike[str]) -> Path:
    """With `~` as the home folder. pathlib's own raises on a user that does not exist."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence to append to a message, or nothing."""
    close = difflib.get_close_matches(word[:200], list(known), n=1, cutoff=cutoff)
    return f" Did you mean {close[0]}?" if close else ""


def setting(default: Any, parse: Parser, about: str) -> Any:
    return dataclasses.field(default=default, metadata={"parse": parse, "about": about})


def parse_fields(schema: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Check `values` against a dataclass whose fields each have a parser."""
    parsers = {field.name: field.metadata["parse"] for field in dataclasses.fields(schema)}
    parsed = {}
    for name, value in values.items():
        if name not in parsers:
            cure = suggestion(name, parsers) or f" These exist: {', '.join(parsers)}."
            raise SettingsError(f"There is no setting called {name}.{cure}")
        try:
            if value is not None:
                parsed[name] = parsers[name](value)
        except SettingsError as error:
            raise SettingsError(f"{name}: {error}") from None
    return parsed
