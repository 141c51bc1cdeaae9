"""A Vulkan device that is open: its slots, its programs, and experts computed with them."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import Self

import numpy as np
from numpy.typing import NDArray

from colibri_jax.kernels.cpu.library import HostExperts
from colibri_jax.kernels.vulkan import library
from colibri_jax.kernels.vulkan.programs import Arithmetic, ExpertKind, program_of
from colibri_jax.kernels.vulkan.scratch import Scratch

NO_SLOT = 0, -1


@dataclass(frozen=True)
class Access:
    """How a device is to be used. The limits may be lower than its own."""

    index: int
    arithmetic: Arithmetic
    largest_buffer_bytes: int
    most_allocations: int
    imports: bool  # Whether its slots are the host's own.


class ExpertQueue:
    """For one thread at a time. Each method may raise a `VulkanError`, and after that only `close` is of use."""

    def __init__(self, access: Access, scratch: Scratch, slots: Mapping[int, int]) -> None:
        """`slots` says how many there are for each size of block, which makes a slab. No more memory is ever taken."""
        self._arithmetic, self._programs = access.arithmetic, dict[ExpertKind, int]()
        options = library.Options(
            access.index,
            access.arithmetic.uses_dot_products,
            access.imports,
            scratch.nbytes + sum(size * count for size, count in slots.items()),
            access.largest_buffer_bytes,
            access.most_allocations,
        )
        shapes = (library.SlabShape * len(slots))(*starmap(library.SlabShape, slots.items()))
        self.handle = ctypes.c_void_p()
        library.call("open", self.handle, options, library.Scratch(*scratch), shapes, len(shapes))

    def program(self, kind: ExpertKind) -> int:
        """Its number. It is compiled on first use."""
        if kind not in self._programs:
            library.call("add_program", self.handle, program_of(kind, self._arithmetic), number := ctypes.c_int32())
            self._programs[kind] = number.value
        return self._programs[kind]

    def fill(self, slab: int, slot: int, block: NDArray[np.uint8]) -> None:
        """A block that is imported must outlive the queue."""
        library.call("fill", self.handle, library.Slot(slab, slot), block.ctypes.data)

    def compute(
        self,
        kind: ExpertKind,
        experts: HostExperts,
        slots: Sequence[tuple[int, int]],
        x: NDArray[np.float32],
        chosen: NDArray[np.int32],
    ) -> NDArray[np.float32]:
        """As `Ops.experts`, from zeros. `slots` has each expert's slab and slot, or `NO_SLOT`."""
        outputs = np.zeros((*chosen.shape, x.shape[1]), np.float32)
        choices = library.Choices(x.ctypes.data, chosen.ctypes.data, outputs.ctypes.data, *chosen.shape)
        places = (library.Slot * len(slots))(*starmap(library.Slot, slots))
        library.call("compute", self.handle, experts, self.program(kind), places, len(places), choices)
        return outputs

    def allocated_bytes(self) -> int:
        """Imported ones too."""
        library.call("allocated_bytes", self.handle, nbytes := ctypes.c_int64())
        return nbytes.value

    def close(self) -> None:
        library.call("close", self.handle)
        self.handle = ctypes.c_void_p()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
