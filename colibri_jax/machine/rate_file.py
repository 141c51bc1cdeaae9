"""The file in the user's cache folder that keeps measured rates."""

import json
import logging
import math
import os
import platform
from collections.abc import Mapping
from pathlib import Path

from colibri_jax.machine.disk import describe_disk, user_cache_dir

log = logging.getLogger(__name__)

FILE = "rates-v1.json"


def read_rates() -> dict[str, float]:
    try:
        kept = json.loads((user_cache_dir() / FILE).read_bytes()).items()
        return {key: rate for key, rate in kept if type(rate) is float and 0 < rate < math.inf}
    except (OSError, ValueError, AttributeError):  # They will be measured again.
        return {}


def write_rates(rates: Mapping[str, float]) -> None:
    path = user_cache_dir() / FILE
    draft = path.with_suffix(f".{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(rates, indent=1))
        draft.replace(path)
    except OSError as error:
        log.warning("Cannot keep the measured rates in %s: %s. Set XDG_CACHE_HOME.", path, error.strerror)


def disk_name(path: Path) -> str:
    """The key of the disk under `path`."""
    disk = describe_disk(path)
    return f"{platform.node()}, {disk.device} ({disk.filesystem}) at {disk.mount_point}"
