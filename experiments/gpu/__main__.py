"""The order of the steps."""

import argparse
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from colibri_jax.machine.disk import user_cache_dir
from colibri_jax.machine.memory import available_memory
from colibri_jax.notation.sizes import format_size
from colibri_jax.settings.fields import VULKAN, device_name
from experiments import gpu
from experiments.gpu import making, operations, peer, rates, runs, vulkan
from experiments.gpu.report import Report
from experiments.gpu.steps import Step, Unfinished
from experiments.gpu.workloads import FULL, PROMPT, REHEARSAL, ROWS, Workload, on_vulkan

CLEANING_S = 20  # Of the time allowed, for ending the last step and deleting the model.
MOST_STEP_S = 150  # So that a step that hangs leaves time for others. Making the model may take longer.


class Sitting:
    """One run of the check."""

    def __init__(self, workload: Workload, report: Report, seconds: float) -> None:
        self._workload, self._report = workload, report
        self._deadline = time.monotonic() + seconds - CLEANING_S
        self._references: dict[str, operations.Arrays] = {}

    def run(self, rows: Sequence[str], folder: Path, source: Path, peer_folder: Path | None) -> None:
        figures, is_cuda = self._report.figures, not self._workload.vulkan
        # Nothing is timed while the model is being made.
        with Step(making.make_model, self._workload, folder, source, bool(peer_folder)) as maker:
            self._step("operations", operations.check_operations if is_cuda else vulkan.check_device)
            if "gpu" not in figures["operations"]:
                return
            self._follow("model", maker, self._deadline)
        if "store" not in figures["model"]:
            return
        store, rows = Path(figures["model"]["store"]), [row for row in rows if self._fits(row)]
        self._step("cpu", runs.run_on_cpu, store, PROMPT in rows)
        if is_cuda:
            self._step("rates", rates.measure_rates, store)
        for row in rows:
            self._step(row, runs.run_row, store, row, self._references)
        if is_cuda and (chunk_tokens := figures[PROMPT].get("chunk_tokens")):
            self._step("attention", rates.measure_attention, chunk_tokens)
        if not peer_folder:
            self._report.leave_out("llama.cpp", "there is no --peer")
            return
        for row in sorted(rows, key=peer.ORDER.index):
            self._step(f"peer, {row}", peer.run_peer, peer_folder, source, store, row)

    def _fits(self, row: str) -> bool:
        if row not in self._workload.budgets:
            self._report.leave_out(row, "Vulkan has no such row")
            return False
        budgets, spare_bytes = self._workload.budgets[row], self._report.figures["operations"]["spare_bytes"]
        rooms = ("device", budgets.gpu_bytes, spare_bytes), ("host", budgets.host_bytes, available_memory().nbytes)
        for name, needed_bytes, free_bytes in rooms:
            if needed_bytes > free_bytes:
                lack = f"it needs {format_size(needed_bytes)} of the {name}, which has {format_size(free_bytes)}"
                self._report.leave_out(row, lack)
                return False
        return True

    def _step(self, name: str, function: Callable[..., Iterator[object]], *arguments: object) -> None:
        if time.monotonic() >= self._deadline:
            self._report.add(name, Unfinished("no time was left to start it"))
            return
        with Step(function, self._workload, *arguments) as step:
            self._follow(name, step, min(self._deadline, time.monotonic() + MOST_STEP_S))

    def _follow(self, name: str, step: Step, deadline: float) -> None:
        for finding in step.findings(deadline):
            if isinstance(finding, runs.Reference):
                self._references[finding.name] = finding.arrays
            else:
                self._report.add(name, finding)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m experiments.gpu", description=gpu.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--out", type=Path, help="The JSON file of results, which is saved after each.")
    parser.add_argument("--peer", type=Path, help=f"The folder that holds {peer.PROGRAM}, built for this GPU.")
    parser.add_argument("--device", type=_vulkan_device, help="vulkan or vulkan:INDEX. Default: a CUDA card.")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS, help="Default: all that this machine holds.")
    parser.add_argument("--folder", type=Path, help="Keep the model here for later runs, on the disk to be measured.")
    parser.add_argument("--seconds", type=float, default=480, help="The most that it may take. Default: 480.")
    parser.add_argument("--rehearse", action="store_true", help="Use a tiny model, and no real GPU.")
    given = parser.parse_args()
    for path in filter(None, [given.out and given.out.parent, given.peer and given.peer / peer.PROGRAM]):
        if not path.exists():
            parser.error(f"{path} does not exist.")
    api = "Vulkan" if given.device else "CUDA"
    if given.peer and not given.rehearse and not peer.has_device(given.peer, api):
        parser.error(f"{given.peer / peer.PROGRAM} lists no {api} device. Build it with -DGGML_{api.upper()}=ON.")
    return given


def _vulkan_device(text: str) -> str:
    if not (name := device_name(text)).startswith(VULKAN):
        raise argparse.ArgumentTypeError(f"{text} is no Vulkan device. For a CUDA card, leave --device out.")
    return name


def main() -> None:
    given = parse_arguments()
    workload = REHEARSAL if given.rehearse else FULL
    workload = on_vulkan(workload, given.device) if given.device else workload
    report = Report(workload, given.out)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that the model is deleted.
    with ExitStack() as cleaning:

        def temporary_folder(parent: Path) -> Path:
            return Path(cleaning.enter_context(tempfile.TemporaryDirectory(prefix="gpu-check-", dir=parent)))

        # The system's temporary folder may be in memory, and would then be no disk to measure.
        (parent := given.folder or user_cache_dir().parent).mkdir(parents=True, exist_ok=True)
        folder = source_folder = parent.absolute() if given.folder else temporary_folder(parent)
        if not given.peer and (in_memory := making.memory_folder()):
            source_folder = temporary_folder(in_memory)
        source = source_folder / f"{workload.name}.gguf"
        Sitting(workload, report, given.seconds).run(given.rows, folder, source, given.peer and given.peer.absolute())
    report.print_summary()
    if failures := report.failures:
        sys.exit(f"Failures: {len(failures)}. The first is {failures[0]}")


if __name__ == "__main__":
    main()
