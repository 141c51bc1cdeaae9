"""Settings of the whole process, which a library may not touch and a command may."""

import ctypes
import gc
import logging
import sys
import traceback

import jax
from absl import flags
from absl import logging as absl_logging

_M_ARENA_MAX = -8  # From glibc's malloc.h.


class _Handler(absl_logging.PythonHandler):  # type: ignore[type-arg]
    """Short lines, on whatever standard error is at the moment: a progress bar swaps it while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr
        super().emit(record)

    def format(self, record: logging.LogRecord) -> str:
        trace = "".join(["\n", *traceback.format_exception(*record.exc_info)]) if record.exc_info else ""
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return f"{level}{record.getMessage()}{trace}"


def prepare_process(quiet: bool) -> None:
    flags.FLAGS.mark_as_parsed()  # Or absl's handler would warn that they are not.
    log = logging.getLogger("colibri_jax")
    log.handlers, log.propagate = [_Handler()], False
    log.setLevel(logging.WARNING if quiet else logging.INFO)

    # Handing each call to another thread costs more than a small layer does. Nothing relies on this for correctness.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    jax.config.update("jax_platforms", "cpu")  # Until a command looks for a GPU, whose back end takes memory.
    gc.freeze()  # What was imported is never garbage, and every full collection would walk it.
    gc.enable()
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)  # Each further arena keeps freed memory of its own.
