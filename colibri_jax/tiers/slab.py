"""One array of equally sized blocks, whose rows cost memory only while they are filled."""

import mmap
import sys
from functools import cached_property

import jax
import numpy as np

from colibri_jax.machine.address_space import out_of_memory
from colibri_jax.machine.locking import unlock_memory
from colibri_jax.notation.sizes import round_up

# Python names this flag only from 3.13 on. Without it, Linux refuses a mapping larger than its memory.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


class Slab:
    """`array` and `rows` are the same memory: the disk writes into `rows`, and jitted functions read `array`.

    The slot table commits and releases its slots. A slot's bytes belong to whoever has pinned it.
    """

    def __init__(self, slots: int, block_bytes: int, cpu: jax.Device) -> None:
        self._cpu = cpu
        self.stride = round_up(block_bytes, mmap.PAGESIZE)
        try:
            self._memory = mmap.mmap(-1, slots * self.stride, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
        except OSError as error:
            raise out_of_memory() from error
        self._whole = np.frombuffer(self._memory, np.uint8).reshape(slots, self.stride)
        self.rows = self._whole[:, :block_bytes]
        self.address: int = self._whole.ctypes.data

    @cached_property
    def array(self) -> jax.Array:
        array = jax.device_put(self._whole, self._cpu, may_alias=True)
        if array.unsafe_buffer_pointer() != self.address:
            raise RuntimeError(f"JAX {jax.__version__} copied a slab that it must share with the readers.")
        return array

    def unlock(self) -> None:
        unlock_memory(self.address, len(self._memory))
