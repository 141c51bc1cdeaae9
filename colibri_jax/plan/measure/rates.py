"""This machine's rates: each is measured once, and kept in the user's cache folder."""

import platform
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from copy import copy
from functools import partial
from pathlib import Path

from colibri_jax._version import VERSION
from colibri_jax.gpu.starting import Gpu
from colibri_jax.gpu.vulkan import VulkanGpu
from colibri_jax.kernels.backend import Backend
from colibri_jax.kernels.registry import choose_backend
from colibri_jax.kernels.vulkan.programs import DEVICE_ENCODINGS
from colibri_jax.machine.cpu import cpu_name
from colibri_jax.machine.disk import nearest_folder
from colibri_jax.machine.rate_file import disk_name, read_rates, write_rates
from colibri_jax.plan.card_rates import CardRates, measured_card
from colibri_jax.plan.machine import Machine, Rates, VulkanRates
from colibri_jax.plan.measure import disk_probes, probes
from colibri_jax.plan.measure.card_probes import MEMORY_PROBE_BYTES, CardProbe
from colibri_jax.plan.measure.vulkan_probes import VulkanProbe
from colibri_jax.settings.schema import Settings
from colibri_jax.store.disks import disk_rates
from colibri_jax.store.disks.spread import Spread
from colibri_jax.store.store import Store

ROUNDS = 3
ALWAYS = ("q8_0", "f16")  # The first shows the memory's rate, and the second stands for attention.


class RateBook:
    def __init__(self, remeasure: bool = False) -> None:
        self._known, self._remeasure = read_rates(), remeasure

    def settled(self) -> "RateBook":
        """With the rates that this one has, which it does not measure again."""
        book = copy(self)
        book._remeasure = False
        return book

    def known(
        self,
        store: Spread,
        encodings: Iterable[str],
        machine: Machine,
        settings: Settings,
        disk_bytes_s: float | None = None,
    ) -> Rates | None:
        """Without measuring anything."""
        try:
            return _Probes(store, encodings, machine, settings).rates(self._known, disk_bytes_s)
        except KeyError:
            return None

    def measured(
        self, store: Spread, encodings: Iterable[str], machine: Machine, settings: Settings, disk_bytes_s: float | None
    ) -> Rates:
        """A stated disk rate is neither measured nor kept."""
        before = dict(self._known)
        if self._remeasure:  # The next load finds the queue depth again.
            self._known = {key: rate for key, rate in before.items() if not key.startswith(_depth_name(store))}
        wanted = _Probes(store, encodings, machine, settings)
        self._known |= wanted.measure(() if self._remeasure else self._known, with_disk=not disk_bytes_s)
        if self._known != before:
            self._save()
        return wanted.rates(self._known, disk_bytes_s)

    def disk_bytes_s(self, store: Path) -> float:
        if (key := disk_name(store)) not in self._known or self._remeasure:
            self._known[key] = _disk_rate(store)
            self._save()
        return self._known[key]

    def queue_depth(self, store: Store) -> int:
        """How many reads the store's disk likes in flight. A small store could not tell."""
        if store.origin:  # Its blocks may not be here, and a probe fetches none.
            return disk_probes.USUAL_DEPTH
        name = f"{_depth_name(store.spread)} below 2^{disk_probes.usual_piece_bytes(store).bit_length()} bytes"
        keys = {depth: f"{name}, depth {depth}" for depth in disk_probes.useful_depths(store, len(store.spread.disks))}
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

    def _save(self) -> None:
        write_rates(self._known)


class _Probes:
    """Those that a model's plan needs, by the keys under which their rates are kept."""

    def __init__(self, store: Spread, encodings: Iterable[str], machine: Machine, settings: Settings) -> None:
        threads, encodings = settings.threads or machine.threads, set(encodings)
        backend, wanted = choose_backend(settings.kernels, threads), sorted({*encodings, *ALWAYS})
        gpu = machine.gpu if machine.gpu and machine.gpu.devices else None
        self._card = _CardProbes(gpu, backend, wanted, settings) if gpu and backend.runs_on_card else None
        if backend.runs_on_card:  # The host computes some experts, so the rest of the probes are the CPU's.
            gpu, backend = None, backend.on_host
        most_bytes = (machine.available_bytes - machine.process_bytes) // 2
        kernels = probes.KernelProbe(backend, most_bytes, gpu.devices[0] if gpu else None)
        owner = f"{gpu.name}, {VERSION}" if gpu else f"{cpu_name()}, {VERSION}, {backend.describe()} x {threads}"
        self._decode, self._prompt = (
            {name: f"{owner}, {kind} {name}" for name in wanted} for kind in ("decode", "prompt")
        )
        self._python, self._store = f"{cpu_name()}, Python {platform.python_version()}", store
        self._kernels = {key: partial(kernels.decode_bytes_s, name) for name, key in self._decode.items()}
        self._kernels |= {key: partial(kernels.prompt_products_s, name) for name, key in self._prompt.items()}
        self._upload = f"{platform.node()}, {owner}, upload" if gpu else None
        if gpu and self._upload:
            self._kernels[self._upload] = partial(kernels.upload_bytes_s, gpu.pinner())
        if self._card:
            self._kernels |= self._card.probes
        self._vulkan = _VulkanProbes(machine.vulkan, encodings, most_bytes, settings) if machine.vulkan else None
        if self._vulkan:
            self._kernels |= self._vulkan.probes

    def rates(self, known: Mapping[str, float], disk_bytes_s: float | None = None) -> Rates:
        decode, prompt = ({name: known[key] for name, key in keys.items()} for keys in (self._decode, self._prompt))
        upload = known[self._upload] if self._upload else None
        card = self._card.rates(known) if self._card else None
        vulkan = self._vulkan.rates(known) if self._vulkan else None
        disk_bytes_s = disk_bytes_s or self._store.bytes_s(known)
        return Rates(disk_bytes_s, decode, prompt, known[self._python], upload, card, vulkan)

    def measure(self, known: Container[str], with_disk: bool) -> dict[str, float]:
        """A shared processor's pace can halve from one moment to the next, so the best of several moments counts."""
        kernels = [(key, probe) for key, probe in self._kernels.items() if key not in known]
        disks = self._store.disks.items() if with_disk else ()
        disk = [(name, partial(_disk_rate, path)) for name, path in disks if name not in known]
        python = [] if self._python in known else [(self._python, probes.python_steps_s)]
        one_round = [each for pair in kernels for each in (pair, *python)] or python * ROUNDS
        samples = defaultdict(list)
        for key, probe in (*disk, *one_round * ROUNDS):
            samples[key].append(probe())
        return {key: max(values) for key, values in samples.items()}


class _CardProbes:
    """Those of a GPU that runs the CUDA kernels."""

    def __init__(self, gpu: Gpu, backend: Backend, encodings: Sequence[str], settings: Settings) -> None:
        most_bytes = min(gpu.free_bytes, settings.gpu_memory or gpu.free_bytes) // 2
        probe = CardProbe(backend, gpu.devices[0], most_bytes, settings.compile_cache)
        owner = f"{gpu.name}, {VERSION}, {backend.name}"
        if most_bytes < MEMORY_PROBE_BYTES:  # The card's cache may flatter this probe, so a roomier plan makes its own.
            owner += " in little memory"
        self._decode = {name: f"{owner}, decode {name}" for name in encodings}
        self._prompt = {name: f"{owner}, prompt {name}" for name in encodings}
        self._link = f"{platform.node()}, {owner}, upload"
        self.probes = {key: partial(probe.decode_bytes_s, name) for name, key in self._decode.items()}
        self.probes |= {key: partial(probe.prompt_products_s, name) for name, key in self._prompt.items()}
        self.probes[self._link] = partial(probe.link_bytes_s)

    def rates(self, known: Mapping[str, float]) -> CardRates:
        decode, prompt = ({name: known[key] for name, key in keys.items()} for keys in (self._decode, self._prompt))
        return measured_card(decode, prompt, known[self._link])


class _VulkanProbes:
    def __init__(self, gpu: VulkanGpu, encodings: Iterable[str], host_bytes: int, settings: Settings) -> None:
        most_bytes = min(settings.gpu_memory or gpu.listed.free_bytes, host_bytes) // 2
        probe, names = VulkanProbe(gpu, most_bytes), sorted({*encodings} & {*DEVICE_ENCODINGS})
        owner = f"{gpu.listed.name}, driver {gpu.listed.driver_version}, {VERSION}, {gpu.access.arithmetic.fusion.name}"
        if most_bytes < MEMORY_PROBE_BYTES:
            owner += " in little memory"
        self._decode = {name: f"{owner}, decode {name}" for name in names}
        self._prompt = {name: f"{owner}, prompt {name}" for name in names}
        self._submissions = f"{owner}, submissions"
        self.probes = {key: partial(probe.decode_bytes_s, name) for name, key in self._decode.items()}
        self.probes |= {key: partial(probe.prompt_products_s, name) for name, key in self._prompt.items()}
        self.probes[self._submissions] = partial(probe.submissions_s)

    def rates(self, known: Mapping[str, float]) -> VulkanRates:
        decode, prompt = ({name: known[key] for name, key in keys.items()} for keys in (self._decode, self._prompt))
        return VulkanRates(decode, prompt, 1 / known[self._submissions])


def _disk_rate(store: Path) -> float:
    if store.is_file() and store.stat().st_size >= disk_rates.FILE_BYTES:  # A GGUF, whose folder may be read-only.
        return disk_rates.file_rate(store)
    return disk_rates.disk_rate(nearest_folder(store.parent))


def _depth_name(store: Spread) -> str:
    return f"{' + '.join(sorted(store.disks))}, reads"
