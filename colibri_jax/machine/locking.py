"""Lock memory in RAM, so that it is never swapped."""

import ctypes
import os
import resource
import sys
from collections.abc import Sequence

from colibri_jax.errors import MachineError
from colibri_jax.machine.memory import proc_bytes
from colibri_jax.machine.mounts import ROOT
from colibri_jax.notation.sizes import KIB, format_size

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mlock.argtypes = _libc.munlock.argtypes = ctypes.c_void_p, ctypes.c_size_t

_CAP_IPC_LOCK = 14


def lock_limit_bytes() -> int | None:
    """How much this process may lock; None for any amount."""
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return None if limit == resource.RLIM_INFINITY or _is_exempt() else limit


def lock_cure(nbytes: int) -> str:
    kib = -(-nbytes // KIB)
    return (
        f"Raise it with `ulimit -l {kib}`; if that is refused, set `memlock` in /etc/security/limits.conf, "
        "`LimitMEMLOCK=infinity` in a systemd unit, or `--ulimit memlock=-1` for Docker. Or turn pin off."
    )


def require_lock_limit(nbytes: int) -> None:
    if (limit := lock_limit_bytes()) is not None and limit < nbytes:
        raise MachineError(
            f"pin needs to lock {format_size(nbytes)}, but the lock limit is {format_size(limit)}. {lock_cure(nbytes)}"
        )


def lock_memory(spans: Sequence[tuple[int, int]]) -> None:
    """Lock each (address, length), and on Linux check the kernel's own count of locked bytes."""
    before, total = _locked_bytes(), sum(length for _, length in spans)
    for address, length in spans:
        if _libc.mlock(address, length):
            reason, limit = os.strerror(ctypes.get_errno()), resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
            stated = "unlimited" if limit == resource.RLIM_INFINITY else format_size(limit)
            raise MachineError(
                f"pin cannot lock {format_size(total)} of hot weights ({reason}); the lock limit is {stated}. "
                + lock_cure(total + before)
            )
    if sys.platform == "linux" and (gained := _locked_bytes() - before) < total:
        raise MachineError(
            f"pin locked {format_size(total)}, but the kernel counts {format_size(gained)} as locked. "
            "Some sandboxes only pretend to lock memory. Turn pin off."
        )


def unlock_memory(address: int, length: int) -> None:
    _libc.munlock(address, length)


def _locked_bytes() -> int:
    return proc_bytes(ROOT / "proc/self/status", "VmLck") if sys.platform == "linux" else 0


def _is_exempt() -> bool:
    """Whether this process has the Linux capability that lifts the lock limit."""
    if sys.platform != "linux":
        return False
    lines = (ROOT / "proc/self/status").read_text(errors="replace").splitlines()
    masks = (int(line.split()[1], 16) for line in lines if line.startswith("CapEff:"))
    return any(mask & (1 << _CAP_IPC_LOCK) for mask in masks)
