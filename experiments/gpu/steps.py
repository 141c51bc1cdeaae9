"""Run a step in a fresh process, and pass on what it finds as it comes.

A step is a generator whose first argument is the workload. A crash, an error or the deadline ends that step alone.
"""

import contextlib
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Self

from colibri_jax.cli.process import prepare_process
from colibri_jax.errors import ColibriError
from colibri_jax.gpu.starting import Gpu
from colibri_jax.plan.devices import find_gpu
from colibri_jax.settings.schema import Settings
from experiments.emulator import emulated_gpu
from experiments.gpu.workloads import Workload

Figures = dict[str, Any]


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    detail: str = ""


@dataclass(frozen=True)
class Unfinished:
    reason: str


class Step:
    """It starts at once. Leaving its `with` block ends its process, and any that it has started."""

    def __init__(self, function: Callable[..., Iterator[object]], workload: Workload, *arguments: object) -> None:
        context = multiprocessing.get_context("spawn")
        self._receiver, sender = context.Pipe(duplex=False)
        self._process = context.Process(target=_run, args=(sender, function, workload, *arguments))
        self._process.start()
        sender.close()

    def findings(self, deadline: float) -> Iterator[object]:
        """`deadline` is a time of `time.monotonic`."""
        while self._receiver.poll(max(deadline - time.monotonic(), 0)):
            try:
                finding = self._receiver.recv()
            except EOFError:
                self._process.join()
                yield Unfinished(f"its process ended with status {self._process.exitcode}")
                return
            if finding is None:
                return
            yield finding
        yield Unfinished("its time ran out")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        assert self._process.pid
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()  # It may not have a group of its own yet.
        self._process.join()
        self._receiver.close()


def _run(sender: Connection, function: Callable[..., Iterator[object]], workload: Workload, *arguments: object) -> None:
    os.setpgrp()
    try:
        prepare_process(quiet=True)
        with emulated_gpu() if workload.is_emulated and not workload.vulkan else contextlib.nullcontext():
            for finding in function(workload, *arguments):
                sender.send(finding)
    except Exception as error:
        if not isinstance(error, ColibriError):
            traceback.print_exc()
        sender.send(Unfinished(f"{type(error).__name__}: {error}"))
    sender.send(None)


def start_gpu() -> Gpu:
    """Raises a MachineError, with the cure, if there is none that runs the CUDA kernels."""
    gpu = find_gpu(Settings(kernels="cuda"), whole_process=True)
    assert gpu
    return gpu
