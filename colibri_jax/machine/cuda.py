"""What JAX does not offer of NVIDIA's driver: a GPU's free memory before JAX starts, and pinning memory of our own."""

import ctypes
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

log = logging.getLogger(__name__)

LIBRARY = "libcuda.so.1"
_INTEGRATED = 18  # CU_DEVICE_ATTRIBUTE_INTEGRATED
_PORTABLE = 1  # CU_MEMHOSTREGISTER_PORTABLE


class Cuda:
    """One GPU, in the primary context that JAX uses too. Every failure is an OSError."""

    def __init__(self, ordinal: int) -> None:
        self._driver = ctypes.CDLL(LIBRARY)
        self._device, self._context = ctypes.c_int(), ctypes.c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", ctypes.byref(self._device), ordinal)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), self._device)

    @property
    def is_unified(self) -> bool:
        """Whether its memory is the host's."""
        value = ctypes.c_int()
        self._call("cuDeviceGetAttribute", ctypes.byref(value), _INTEGRATED, self._device)
        return bool(value.value)

    def memory(self) -> tuple[int, int]:
        """Its free and its total bytes."""
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        with self._current():
            self._call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value, total.value

    def register(self, address: int, nbytes: int) -> None:
        with self._current():
            self._call("cuMemHostRegister_v2", ctypes.c_void_p(address), ctypes.c_size_t(nbytes), _PORTABLE)

    def unregister(self, address: int) -> None:
        with self._current():
            self._call("cuMemHostUnregister", ctypes.c_void_p(address))

    def release(self) -> None:
        """A context takes memory of the GPU and of the host."""
        self._call("cuDevicePrimaryCtxRelease_v2", self._device)

    @contextmanager
    def _current(self) -> Iterator[None]:
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._driver, name)(*arguments):
            raise OSError(f"{name} gave the error {status}")


class Pinner:
    """Pins slots for a GPU. An upload from a slot that is not pinned is slower, and otherwise the same."""

    def __init__(self, gpu: Cuda) -> None:
        self._gpu, self._has_failed = gpu, False
        self._pinned: set[int] = set()

    def pin(self, address: int, nbytes: int) -> None:
        if self._has_failed:
            return
        try:
            self._gpu.register(address, nbytes)
            self._pinned.add(address)
        except OSError as error:
            self._has_failed = True
            log.warning("The driver pins no more memory (%s), so some uploads will be slower. Lower --memory.", error)

    def unpin(self, address: int) -> None:
        if address in self._pinned:
            self._pinned.remove(address)
            self._gpu.unregister(address)
