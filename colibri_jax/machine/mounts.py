"""What is mounted where, from /proc/self/mountinfo."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

ROOT = Path("/")  # every probe takes another root, so that a test can stand a fake machine there


@dataclass(frozen=True)
class Mount:
    device: str
    filesystem: str
    subtree: PurePosixPath  # the part of the file system that shows at `point`
    point: PurePosixPath
    options: tuple[str, ...]


def mounts(root: Path = ROOT) -> list[Mount]:
    """In the order of mounting, so a later one hides an earlier one. Empty where there is no /proc."""
    try:
        return [_parse(line) for line in (root / "proc/self/mountinfo").read_bytes().splitlines()]
    except FileNotFoundError:
        return []


def _parse(line: bytes) -> Mount:
    """`id parent major:minor subtree point flags [tags...] - filesystem device options`, with octal escapes."""
    fields = [_unescape(field) for field in line.split(b" ")]
    filesystem, device, options = fields[fields.index("-") + 1 :][:3]
    return Mount(device, filesystem, PurePosixPath(fields[3]), PurePosixPath(fields[4]), tuple(options.split(",")))


def _unescape(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-3][0-7]{2})", lambda match: bytes([int(match[1], 8)]), field))
