"""What ran, and on what: enough to tell whether two runs are comparable."""

import json
import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from colibri_jax._version import VERSION
from colibri_jax.machine.cpu import cpu_name, thread_count
from colibri_jax.machine.disk import describe_disk
from colibri_jax.store.files import checksum
from colibri_jax.store.store import Store


def versions() -> dict[str, str | None]:
    libraries = {name: metadata.version(name) for name in ("jax", "jaxlib", "numpy", "tensorstore")}
    return {"colibri_jax": VERSION, "commit": _commit(), "python": platform.python_version(), **libraries}


def machine() -> dict[str, Any]:
    memory = psutil.virtual_memory().total
    return {"cpu": cpu_name(), "threads": thread_count(), "memory_bytes": memory, "system": platform.platform()}


def store_identity(store: Store) -> dict[str, Any]:
    """`content` is the same wherever the same weights were imported."""
    manifest, disk = store.manifest, describe_disk(store.path)
    sums = [manifest.block_checksums, sorted(manifest.trunk_checksums.items())]
    return {
        "model": store.outline.name,
        "content": checksum(json.dumps(sums).encode()),
        "path": str(store.path),
        "disk": f"{disk.device} ({disk.filesystem})",
    }


def _commit() -> str | None:
    """Of the checkout that the package is in, or that pip installed it from."""
    root = Path(__file__).parents[3]
    with suppress(OSError, subprocess.SubprocessError):
        if (root / ".git").exists():
            command = "git", "-C", root, "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    with suppress(metadata.PackageNotFoundError):
        origin = json.loads(metadata.distribution("colibri_jax").read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id")
    return None
