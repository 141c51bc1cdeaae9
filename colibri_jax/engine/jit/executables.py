"""Compiled functions, kept between processes.

JAX's own cache is keyed by the lowered program, so even a hit pays for tracing and lowering, which is most of the
time here. These are keyed by what a trace could depend on: the source files that the back end and the
family name, the model's config, and the shapes.
"""

import functools
import logging
import os
import pickle
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import jaxlib
import xxhash
from jax.experimental import serialize_executable

from colibri_jax._version import VERSION
from colibri_jax.machine.cpu import cpu_features, cpu_name
from colibri_jax.machine.disk import user_cache_dir

log = logging.getLogger(__name__)

MOST_FILES = 2000
_JAX_OPTIONS = ("jax_enable_x64", "jax_default_matmul_precision", "jax_disable_most_optimizations")


class Executables:
    """`subject` describes all that the functions close over. A file that is missing or damaged is compiled again."""

    def __init__(self, subject: str, device: jax.Device) -> None:
        # They are code, so they stay out of the default cold folder, which people share.
        self._folder: Path | None = user_cache_dir().with_name("colibri_jax_compiled")
        options = [getattr(jax.config, name, None) for name in _JAX_OPTIONS]
        self._device, where = device, (device.id, device.device_kind, device.client.platform_version)
        self._subject = repr((_surroundings(), os.environ.get("XLA_FLAGS"), options, subject, where))
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = self._folder.stat()
        except OSError as error:
            self._give_up(error.strerror)
            return
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:
            self._give_up("Other users may write there")

    def load(self, call: str, args: tuple[Any, ...]) -> jax.stages.Compiled | None:
        if not (path := self._path(call)):
            return None
        try:
            data = path.read_bytes()
        except OSError:
            return None
        checksum, payload = data[:16], data[16:]
        if checksum != xxhash.xxh3_128_digest(path.name.encode() + payload):
            log.warning("%s is damaged, and will be compiled again.", path)
            return None
        serialized, results = pickle.loads(payload)
        arguments, device = jax.tree.structure((args, {})), self._device
        return serialize_executable.deserialize_and_load(serialized, arguments, results, device.client, [device])

    def save(self, call: str, executable: jax.stages.Compiled) -> None:
        # One that JAX took from its own persistent cache is serialized without its machine code, and would not run.
        config: Any = jax.config
        may_be_from_jax_cache = config.jax_compilation_cache_dir and config.jax_enable_compilation_cache
        if may_be_from_jax_cache or not (path := self._path(call)):
            return
        serialized, _, results = serialize_executable.serialize(executable)
        payload, unfinished = pickle.dumps((serialized, results)), path.with_suffix(f".{os.getpid()}")
        try:
            unfinished.write_bytes(xxhash.xxh3_128_digest(path.name.encode() + payload) + payload)
            unfinished.replace(path)
        except OSError as error:
            with suppress(OSError):
                unfinished.unlink()
            self._give_up(error.strerror)
        with suppress(OSError):  # Another process may be doing the same.
            if len(files := list(path.parent.iterdir())) > MOST_FILES:
                for old in sorted(files, key=lambda file: file.stat().st_mtime)[: -MOST_FILES // 2]:
                    old.unlink()

    def _path(self, call: str) -> Path | None:
        return self._folder and self._folder / xxhash.xxh3_128_hexdigest((self._subject + call).encode())

    def _give_up(self, reason: str | None) -> None:
        log.warning(
            "Cannot keep compiled functions in %s: %s. Set XDG_CACHE_HOME, or pass --no-compile-cache.",
            self._folder,
            reason,
        )
        self._folder = None


def open_executables(model: str, source_files: Iterable[Path], device: jax.Device) -> Executables | None:
    """None if some of the code is in no file, as in a notebook: nothing could then tell that it has changed."""
    try:
        code = sorted(map(_digest, source_files))
    except OSError as error:
        log.info("Compiled functions are not kept, since their source %s cannot be read.", error.filename)
        return None
    return Executables(repr((model, code)), device)


@functools.cache
def _digest(source_file: Path) -> str:
    """Read once, since this process goes on running the code that it imported."""
    return xxhash.xxh3_128_hexdigest(source_file.read_bytes())


@functools.cache
def _surroundings() -> tuple[str, ...]:
    return VERSION, jax.__version__, jaxlib.__version__, cpu_name(), cpu_features()
