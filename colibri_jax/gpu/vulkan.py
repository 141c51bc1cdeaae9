"""Find this machine's Vulkan devices, test their arithmetic, and choose one."""

import ctypes
import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from colibri_jax.errors import MachineError
from colibri_jax.formats.packing import Packing
from colibri_jax.kernels.formulas import SWIGLU
from colibri_jax.kernels.vulkan import library
from colibri_jax.kernels.vulkan.library import VulkanError
from colibri_jax.kernels.vulkan.programs import Arithmetic, ExpertKind, Fusion, fusions_for
from colibri_jax.kernels.vulkan.queue import Access
from colibri_jax.kernels.vulkan.samples import PAGE_BYTES, Sample
from colibri_jax.notation.sizes import GIB, MIB

log = logging.getLogger(__name__)

MOST_DEVICES = 64
LARGEST_PIECE_BYTES = GIB  # A driver may refuse a larger allocation that is within the limit it states.
RESERVE_BYTES = 256 * MIB  # Of the driver's budget: for pipelines, rounding, and a screen's changing needs.
UNREPORTED_SHARE = 0.75  # Of a heap whose driver does not tell what other programs hold.
MOST_ERROR = 0.01  # In the test, as a part of the largest output. Rounding explains far less.
CURE = "Install the Vulkan loader and the GPU's driver (on Debian, libvulkan1 and mesa-vulkan-drivers)"


class Kind(IntEnum):
    """As `VkPhysicalDeviceType`."""

    OTHER = 0
    INTEGRATED = 1
    DISCRETE = 2
    VIRTUAL = 3
    SOFTWARE = 4


_PREFERENCE = (Kind.DISCRETE, Kind.INTEGRATED, Kind.VIRTUAL, Kind.OTHER, Kind.SOFTWARE)


@dataclass(frozen=True)
class Listed:
    index: int
    name: str
    kind: Kind
    driver_version: int
    is_usable: bool  # It has Vulkan 1.2 with buffer addresses, and a queue that computes.
    has_dot_products: bool
    can_import: bool
    free_bytes: int  # Less a reserve.
    largest_buffer_bytes: int
    most_allocations: int

    @property
    def is_unified(self) -> bool:
        """Whether its memory is the host's."""
        return self.kind in (Kind.INTEGRATED, Kind.SOFTWARE)

    @property
    def label(self) -> str:
        return f"vulkan:{self.index}, {self.name}"


@dataclass(frozen=True)
class VulkanGpu:
    """A device that has been tested."""

    listed: Listed
    access: Access
    is_exact: bool  # Whether it gave the CPU's bits.


def list_devices() -> list[Listed]:
    """Raises a `VulkanError` if there is no loader or no driver."""
    facts, count = (library.Facts * MOST_DEVICES)(), ctypes.c_int32(MOST_DEVICES)
    library.call("list", facts, count)
    return [_listed(index, facts[index]) for index in range(count.value)]


def choose_device(index: int | None, instruction_set: str) -> VulkanGpu:
    """Without an index: the most capable that gives this instruction set's bits. A software one comes last."""
    try:
        devices = list_devices()
    except VulkanError as error:
        raise MachineError(f"Vulkan did not start: {error}. {CURE}, or pass --device cpu.") from None
    known = "; ".join(each.label for each in devices) or "none"
    usable = [each for each in devices if each.is_usable and index in (None, each.index)]
    if index is not None and index >= len(devices):
        raise MachineError(f"There is no device vulkan:{index}. This machine has: {known}.")
    if not usable:
        raise MachineError(f"The experts need Vulkan 1.2 with buffer addresses. This machine has: {known}. {CURE}.")
    usable.sort(key=lambda each: (_PREFERENCE.index(each.kind), -each.free_bytes))
    return _first_exact([each for each in usable if each.kind != Kind.SOFTWARE] or usable, instruction_set)


def _first_exact(candidates: Sequence[Listed], instruction_set: str) -> VulkanGpu:
    """Or else the first that works."""
    working, failures = [], []
    for device in candidates:
        try:
            working.append(tested(device, instruction_set))
        except VulkanError as error:
            failures.append(f"The device {device.label} failed its test: {error}.")
        if working and working[-1].is_exact:
            break
    if not working:
        raise MachineError(f"{' '.join(failures)} Update the GPU's driver, or pass --device cpu.")
    for failure in failures:
        log.warning("%s Another is used.", failure)
    return working[-1] if working[-1].is_exact else working[0]


def tested(device: Listed, instruction_set: str) -> VulkanGpu:
    """Raises a `VulkanError` if it cannot compute, or is further off than rounding explains."""
    return VulkanGpu(device, *_test(replace(device, free_bytes=0), instruction_set))


@functools.cache
def _test(device: Listed, instruction_set: str) -> tuple[Access, bool]:
    """An expert with quantized products, a float one and a quotient, in each way that may give the CPU's bits."""
    rng, width, hidden_width = np.random.default_rng(0), 256, 64
    gate, up = (Packing(name, "panels", hidden_width, width) for name in ("q4_k", "q6_k"))
    down = Packing("f16", "panels", width, hidden_width)
    sample = Sample.of(ExpertKind((gate, up, down), SWIGLU, has_biases=False), 1, rng)
    x, chosen = rng.standard_normal((4, width), np.float32) / np.float32(width), np.zeros((4, 1), np.int32)
    expected = sample.on_host(instruction_set, x, chosen)

    def access_with(fusion: Fusion) -> Access:
        arithmetic = Arithmetic(instruction_set, fusion, device.has_dot_products)
        return Access(device.index, arithmetic, device.largest_buffer_bytes, device.most_allocations, imports=False)

    def gives_expected(access: Access) -> bool:
        with sample.open(access, *chosen.shape) as queue:
            one_token_and_a_tile = slice(1), slice(1, None)
            found = np.concatenate([sample.on_device(queue, x[part], chosen[part]) for part in one_token_and_a_tile])
        if not np.allclose(found, expected, rtol=0, atol=MOST_ERROR * np.abs(expected).max()):
            raise VulkanError("it computed an expert wrongly")
        return found.tobytes() == expected.tobytes()

    ways = list(map(access_with, fusions_for(instruction_set)))
    if not (exact := next(filter(gives_expected, ways), None)):
        return ways[0], False
    try:
        imports = device.is_unified and device.can_import and gives_expected(replace(exact, imports=True))
    except VulkanError:
        imports = False
    return replace(exact, imports=imports), True


def _listed(index: int, facts: library.Facts) -> Listed:
    free_bytes = facts.free_bytes - RESERVE_BYTES if facts.reports_budget else int(UNREPORTED_SHARE * facts.heap_bytes)
    return Listed(
        index=index,
        name=facts.name.decode(errors="replace"),
        kind=Kind(facts.type),
        driver_version=facts.driver_version,
        is_usable=bool(facts.is_usable),
        has_dot_products=bool(facts.has_dot_products),
        can_import=0 < facts.import_alignment <= PAGE_BYTES,
        free_bytes=max(free_bytes, 0),
        largest_buffer_bytes=min(facts.largest_buffer_bytes, LARGEST_PIECE_BYTES),
        most_allocations=facts.most_allocations,
    )
