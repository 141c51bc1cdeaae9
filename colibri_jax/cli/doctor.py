"""`colibri doctor`: check the install, the back end, a model's store and the machine, and name each cure."""

import argparse
import os
import platform
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import psutil

from colibri_jax._version import VERSION
from colibri_jax.cli.flags import add_model_flags, configuration_of
from colibri_jax.cli.progress import ProgressDisplay
from colibri_jax.errors import ColibriError
from colibri_jax.gpu import nvrtc, vulkan
from colibri_jax.gpu.card import start_backend
from colibri_jax.gpu.starting import Gpu
from colibri_jax.kernels.cpu import library
from colibri_jax.kernels.registry import choose_backend
from colibri_jax.kernels.vulkan.library import VulkanError
from colibri_jax.machine.disk import describe_disk, nearest_folder
from colibri_jax.machine.gpu import gpu_makers
from colibri_jax.machine.locking import lock_cure, lock_limit_bytes
from colibri_jax.notation.sizes import format_size
from colibri_jax.plan import Plan
from colibri_jax.plan.cautions import disk_cautions
from colibri_jax.plan.devices import find_gpu, find_vulkan, for_gpu, gpu_cure, wants_gpu
from colibri_jax.plan.machine import Machine, probe_machine
from colibri_jax.plan.measure.rates import RateBook
from colibri_jax.plan.planner import plan_for
from colibri_jax.settings.configuration import Configuration
from colibri_jax.settings.fields import expand
from colibri_jax.store.disks.arranging import arrange, is_arranged, mirror_paths, with_mirrors
from colibri_jax.store.disks.cold_folders import Disks
from colibri_jax.store.importing.repair import find_damage, repair, require_original
from colibri_jax.store.importing.staging import shortages
from colibri_jax.store.locate import Located, locate_with
from colibri_jax.store.manifest import is_store
from colibri_jax.store.store import Store

SHOWN_BLOCKS = 5


class Finding(NamedTuple):
    status: str  # "ok", "warn" or "FAIL"
    text: str


ok, warn, fail = (partial(Finding, status) for status in ("ok", "warn", "FAIL"))


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--deep", action="store_true", help="Verify the checksum of every block.")
    parser.add_argument("--repair", action="store_true", help="Verify every block, and import the damaged ones again.")
    add_model_flags(parser)


def main(arguments: argparse.Namespace) -> int:
    configuration = configuration_of(arguments)
    if arguments.deep or arguments.repair:
        configuration.model  # noqa: B018 (It raises if there is none.)
    doctor, failed = Doctor(configuration, arguments.deep or arguments.repair, arguments.repair), False
    for title, checks in {
        "install": [doctor.install],
        "back end": [doctor.back_end],
        "store": [doctor.store],
        "resources": [doctor.limits, doctor.swap, doctor.lock_limit, doctor.disk],
        "Vulkan": [doctor.vulkan_devices],
    }.items():
        print(title, flush=True)
        for finding in (finding for check in checks for finding in _explained(check())):
            print(f"  {finding.status:<4}  {finding.text}", flush=True)
            failed |= finding.status == "FAIL"
    return int(failed)


def _explained(findings: Iterator[Finding]) -> Iterator[Finding]:
    try:
        yield from findings
    except ColibriError as error:
        yield fail(str(error))


@dataclass
class Doctor:
    configuration: Configuration
    deep: bool
    repairs: bool
    located: Located | None = None
    plan: Plan | None = None

    def __post_init__(self) -> None:
        self.settings = self.configuration.settings
        self._machine: Machine | None = None

    def install(self) -> Iterator[Finding]:
        yield ok(f"colibri {VERSION}, JAX {jax.__version__}, Python {platform.python_version()}")
        compiler, using = library.compiler(), choose_backend(self.settings.kernels).on_host.describe()
        yield ok(f"kernels built with {compiler}; this CPU runs {', '.join(library.instruction_sets())}; using {using}")
        if library.instruction_sets() == ("portable",):
            yield warn("This CPU has no AVX2, so the slow portable kernels run. In a VM, pass the host's CPU through.")

    def back_end(self) -> Iterator[Finding]:
        faults: list[str] = []
        gpu = find_gpu(self.settings, whole_process=True, warn=faults.append)
        for_experts = find_vulkan(self.settings)
        self._machine = replace(probe_machine(whole_process=True), gpu=gpu, vulkan=for_experts)
        self.settings = for_gpu(self.settings, gpu)
        if gpu:
            memory = "the host's memory" if gpu.is_unified else f"{format_size(gpu.free_bytes)} to spare"
            yield ok(f"computing on the {gpu.name}, with {memory}")
            yield from self._card(gpu)
            return
        yield ok(f"computing on the CPU, with {self.settings.threads or self._machine.threads} threads")
        yield from map(warn, faults)
        for maker in gpu_makers() if wants_gpu(self.settings) is None and not faults else ():
            yield warn(f"JAX cannot see this machine's {maker} GPU. {gpu_cure()}.")
        if for_experts:
            yield ok(f"its hot experts go to {for_experts.listed.label}")

    def vulkan_devices(self) -> Iterator[Finding]:
        """After all that measures this process, since a driver takes memory."""
        try:
            devices = vulkan.list_devices()
        except VulkanError as error:
            yield ok(f"none: {error}")
            return
        if not devices:
            yield ok("none: the loader lists no device")
        for device in devices:
            yield self._vulkan_device(device)

    def _vulkan_device(self, device: vulkan.Listed) -> Finding:
        what = f"{device.label} ({device.kind.name.lower()})"
        if not device.is_usable:
            return ok(f"{what} lacks Vulkan 1.2 with buffer addresses, so it cannot be used")
        if device.kind == vulkan.Kind.SOFTWARE:
            return ok(f"{what} is of use for tests alone")
        try:
            gpu = vulkan.tested(device, library.instruction_sets()[-1])
        except VulkanError as error:
            return warn(f"{what} failed its test: {error}. Update its driver.")
        if not gpu.is_exact:
            return warn(f"{what} rounds differently from the CPU. With it, an answer's last bits may vary.")
        memory = f"{format_size(device.free_bytes)}{' of the memory that it shares' if device.is_unified else ''}"
        return ok(f"{what} gives the CPU's bits, and has {memory} for experts: --device vulkan:{device.index}")

    def _card(self, gpu: Gpu) -> Iterator[Finding]:
        if gpu.driver:
            capability = gpu.driver.capability / 10
            yield ok(f"compute capability {capability:.1f}; the driver runs CUDA {gpu.driver.cuda_version}")
        backend = choose_backend(self.settings.kernels)
        if backend.runs_on_card:
            start_backend(backend, gpu.devices[0], packings=(), keep_compiled=self.settings.compile_cache)
            yield ok(f"{nvrtc.version()} compiles the CUDA kernels, and the GPU loads them")
        elif not choose_backend(gpu.kernels).runs_on_card:
            yield warn("It runs plain JAX, which is slower: the CUDA kernels need an NVIDIA GPU from Turing on.")
        else:
            yield ok("it runs plain JAX, as the kernels setting asks")

    def store(self) -> Iterator[Finding]:
        if self.configuration.named_model is None:
            yield ok("not checked: no model is named")
            return
        model = self.configuration.model
        # A store is examined where it lies, and not where a copy of it would go.
        settings, path = self.settings, expand(model)
        if is_store(path) and path.resolve().parent not in Disks.of(settings.cold_dir).folders:
            settings = replace(settings, cold_dir=None, mirror=False)
        self.located = located = locate_with(model, settings)
        if not (store := located.store):
            state = "has changed since its import" if located.path.exists() else "has not been imported"
            yield warn(f"{located.outline.name} {state}. Its next use imports it, as does `colibri convert`.")
            return
        disks, mirrored = located.disks, with_mirrors(Store(store.path), located.disks)
        for path in mirror_paths(store, disks):
            yield from self._check_copy(
                store if path == store.path else Store(path), mirrored if mirrored.mirrors else None
            )
        if store.caches_url or is_arranged(store, disks):
            return
        if not disks.mirror or store.stripes:
            yield warn(f"{store.path} is not laid out as cold_dir asks. `colibri convert` mends that.")
            return
        lost = ", ".join(sorted(map(str, set(disks.folders) - {path.parent for path in mirror_paths(store, disks)})))
        if not self.repairs:
            yield fail(f"There is no mirror in {lost}. Mount its disk, or run again with --repair.")
            return
        failures: list[ColibriError] = []
        with ProgressDisplay() as progress:
            arrange(store, disks, progress, failures.append)
        yield from [fail(str(error)) for error in failures] or [ok(f"copied the store to {lost}")]

    def _check_copy(self, store: Store, mirrored: Store | None) -> Iterator[Finding]:
        """Check one copy of the model, which is a store with its stripes or one mirror, and repair it if asked."""
        if not self.repairs:
            store.require_stripes()
        with ProgressDisplay() as progress:
            damage = find_damage(store, self.deep, progress)
            labels = damage.labels
            require_original(store, damage)
            more = f" and {len(labels) - SHOWN_BLOCKS} more" if len(labels) > SHOWN_BLOCKS else ""
            if labels and not self.repairs:
                yield fail(
                    f"{store.path} is damaged: {', '.join(labels[:SHOWN_BLOCKS])}{more}. Run again with --repair."
                )
                return
            if labels:
                repair(store, damage, progress, mirrored)
                yield ok(f"repaired {', '.join(labels[:SHOWN_BLOCKS])}{more}")
        how = "match their checksums" if self.deep else "are there; --deep verifies their checksums"
        total, unfetched = len(store.outline.blocks), len(store.unfetched())
        count = f"the {total - unfetched} fetched of {total}" if unfetched else f"all {total}"
        yield ok(f"{store.path}: {count} blocks {how}")
        for path, nbytes in list(zip(store.spread.paths, store.spread.nbytes or (), strict=False))[1:]:
            yield ok(f"{format_size(nbytes)} of them lie in {path}")
        if store.original:
            yield ok(f"{format_size(store.outline.in_place_bytes)} of them lie in {store.manifest.source.location}")

    def limits(self) -> Iterator[Finding]:
        machine = self._machine or probe_machine(whole_process=True)
        yield ok(f"{format_size(machine.available_bytes)} of memory is available, going by {machine.origin}")
        if self.located and not self._machine:
            yield warn("There is no plan to check until the back end works.")
        elif self.located:
            self.plan = plan = plan_for(self.located.outline, machine, self.settings)
            yield (fail if plan.verdict == "too-small" else ok)(f"{plan.verdict}: {plan.reason}")
            yield from map(warn, plan.warnings)

    def swap(self) -> Iterator[Finding]:
        swap = psutil.swap_memory()
        if swap.used * 2 > swap.total:
            used = f"{format_size(swap.used)} of {format_size(swap.total)}"
            yield warn(f"{used} of swap is in use. Close other programs, or pass --pin to keep hot weights in RAM.")
        else:
            yield ok(f"swap: {format_size(swap.used)} of {format_size(swap.total)} in use" if swap.total else "no swap")

    def lock_limit(self) -> Iterator[Finding]:
        limit, hot = lock_limit_bytes(), self.plan.hot_bytes if self.plan else 0
        if limit is None or limit >= hot:
            yield ok(f"lock limit: {'none' if limit is None else format_size(limit)}")
        else:
            short = f"The lock limit is {format_size(limit)}, and pin would lock {format_size(hot)}."
            yield fail(f"{short} {lock_cure(hot)}") if self.settings.pin else ok(f"{short} It is off.")

    def disk(self) -> Iterator[Finding]:
        located = self.located
        if located and located.store and located.store.stripes:
            stores = [located.path, *located.store.stripes]
        elif located and len(located.disks.folders) == 1:
            stores = [located.path]
        else:
            stores = [folder / "store" for folder in Disks.of(self.settings.cold_dir).folders]
        for store in stores:
            yield from _explained(self._disk(store))
        if located and located.import_bytes:
            yield from map(fail, shortages(located.needed_bytes()))

    def _disk(self, store: Path) -> Iterator[Finding]:
        located = self.located
        disk, folder = describe_disk(store), nearest_folder(store.parent)
        where = f"{store.parent} is on {disk.device} ({disk.filesystem}), with {format_size(disk.free_bytes)} free"
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            unwritable = f"{where}, but cannot be written to. To import a model, pass another --cold-dir."
            yield warn(unwritable) if located and not located.import_bytes else fail(unwritable)
            return
        weights = located.original if located and located.original else store
        read, bytes_s = describe_disk(weights), RateBook().disk_bytes_s(weights)
        if weights != store:
            where += f"; {weights} is on {read.device} ({read.filesystem})"
        yield ok(f"{where}, and reads {format_size(bytes_s)}/s")
        yield from map(warn, disk_cautions(read, bytes_s))
