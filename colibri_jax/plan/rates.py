"""This machine's rates: each is measured once, and kept in the user's cache folder."""

import json
import logging
import math
import os
import platform
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from colibri_jax._version import VERSION
from colibri_jax.kernels.registry import choose_ops, describe_ops
from colibri_jax.machine.cpu import cpu_name
from colibri_jax.machine.disk import describe_disk, nearest_folder, user_cache_dir
from colibri_jax.plan import disk_probes, probes
from colibri_jax.plan.machine import Machine, Rates
from colibri_jax.settings import Settings
from colibri_jax.store.store import Store

log = logging.getLogger(__name__)

FILE = "rates-v1.json"
ALWAYS = ("q8_0", "f16")  # The first shows the memory's rate, and the second stands for attention.


class RateBook:
    def __init__(self, remeasure: bool = False) -> None:
        self._path, self._remeasure = user_cache_dir() / FILE, remeasure
        try:
            kept = json.loads(self._path.read_bytes()).items()
            self._known = {key: rate for key, rate in kept if type(rate) is float and 0 < rate < math.inf}
        except (OSError, ValueError, AttributeError):  # They will be measured again.
            self._known = {}

    def known(self, store: Path, encodings: Iterable[str], machine: Machine, settings: Settings) -> Rates | None:
        """Without measuring anything."""
        try:
            return self._rates(store, encodings, machine, settings, None, lambda key, probe: self._known[key])
        except KeyError:
            return None

    def measured(
        self, store: Path, encodings: Iterable[str], machine: Machine, settings: Settings, disk_bytes_s: float | None
    ) -> Rates:
        """A stated disk rate is neither measured nor kept."""
        before = dict(self._known)
        if self._remeasure:  # The next load finds the queue depth again.
            self._known = {
                key: rate for key, rate in before.items() if not key.startswith(f"{_disk_name(store)}, reads")
            }
        rates = self._rates(store, encodings, machine, settings, disk_bytes_s, self._measure)
        if self._known != before:
            self._save()
        return rates

    def disk_bytes_s(self, store: Path) -> float:
        rate = self._disk(store, self._measure)
        self._save()
        return rate

    def queue_depth(self, store: Store) -> int:
        """How many reads the store's disk likes in flight. A small store could not tell."""
        name = f"{_disk_name(store.path)}, reads below 2^{disk_probes.usual_piece_bytes(store).bit_length()} bytes"
        keys = {depth: f"{name}, depth {depth}" for depth in disk_probes.useful_depths(store)}
        if not self._known.keys() >= set(keys.values()):
            if store.outline.block_bytes < disk_probes.FILE_BYTES:
                return disk_probes.USUAL_DEPTH
            try:
                rates = disk_probes.rates_by_depth(store, list(keys))
            except OSError:  # A damaged block is reported, by name, when it is needed.
                return disk_probes.USUAL_DEPTH
            self._known |= {keys[depth]: rate for depth, rate in rates.items()}
            self._save()
        return disk_probes.best_depth({depth: self._known[key] for depth, key in keys.items()})

    def _rates(
        self,
        store: Path,
        encodings: Iterable[str],
        machine: Machine,
        settings: Settings,
        disk_bytes_s: float | None,
        find: Callable[[str, Callable[[], float]], float],
    ) -> Rates:
        threads = settings.threads or machine.threads
        ops, wanted = choose_ops(settings.kernels, threads), sorted({*encodings, *ALWAYS})
        kernels = probes.KernelProbe(ops, (machine.available_bytes - machine.process_bytes) // 2)
        owner = f"{cpu_name()}, {VERSION}, {describe_ops(ops)} x {threads}"
        disk_bytes_s = disk_bytes_s or self._disk(store, find)
        decode = {name: find(f"{owner}, decode {name}", partial(kernels.decode_bytes_s, name)) for name in wanted}
        prompt = {name: find(f"{owner}, prompt {name}", partial(kernels.prompt_products_s, name)) for name in wanted}
        return Rates(disk_bytes_s, decode, prompt, find(f"{owner}, python", probes.python_steps_s))

    def _disk(self, store: Path, find: Callable[[str, Callable[[], float]], float]) -> float:
        return find(_disk_name(store), lambda: disk_probes.disk_rate(nearest_folder(store.parent)))

    def _measure(self, key: str, probe: Callable[[], float]) -> float:
        if self._remeasure or key not in self._known:
            self._known[key] = probe()
        return self._known[key]

    def _save(self) -> None:
        draft = self._path.with_suffix(f".{os.getpid()}")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(self._known, indent=1))
            draft.replace(self._path)
        except OSError as error:
            log.warning("Cannot keep the measured rates in %s: %s. Set XDG_CACHE_HOME.", self._path, error.strerror)


def _disk_name(store: Path) -> str:
    disk = describe_disk(store)
    return f"{platform.node()}, {disk.device} ({disk.filesystem}) at {disk.mount_point}"
