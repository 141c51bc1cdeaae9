"""llama.cpp on the same file within a row's budgets, with each way that it has to split the model."""

import contextlib
import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from colibri_jax.machine.confine import confined
from colibri_jax.machine.cpu import thread_count
from colibri_jax.machine.cuda import Cuda
from colibri_jax.notation.sizes import MIB, format_size
from colibri_jax.store.files import forget
from colibri_jax.store.store import Store
from experiments import harness
from experiments.gpu.runs import DRIVER_BYTES, DeviceWatch
from experiments.gpu.steps import Figures
from experiments.gpu.vulkan import VulkanMemory
from experiments.gpu.workloads import (
    IN_RAM,
    ON_DEVICE,
    ON_DISK,
    PRESENCE_PENALTY,
    PROMPT,
    QUESTION_TOKENS,
    Workload,
    text,
)

PROGRAM = "llama-completion"
CONTEXT_BYTES = 512 * MIB  # A process's CUDA context, which our own peaks leave out. Not measured.
WORKING_BYTES = 512 * MIB  # For its KV cache and its scratch while it decodes. Not measured.
LOOK_S = 0.25
MOST_TRIES = 3  # It may exit before its logging thread has written the times.
ORDER = IN_RAM, ON_DEVICE, PROMPT, ON_DISK  # Those whose targets depend on it come first.


def has_device(peer: Path, api: str) -> bool:
    return f"{api}0" in harness.run([peer / PROGRAM, "--list-devices"]).stdout


def run_peer(workload: Workload, peer: Path, source: Path, store: Path, row: str) -> Iterator[Figures]:
    """Each split's result, by its flags, and the best so far. The disk's row needs a cgroup."""
    driver = VulkanMemory(workload) if workload.vulkan else Cuda(0)
    if isinstance(driver, VulkanMemory):
        os.environ["GGML_VK_VISIBLE_DEVICES"] = str(driver.index)
    budgets, best_tok_s = workload.budgets[row], 0.0
    answers_tokens = (workload.answers + 1) * workload.answer_tokens
    prompt_tokens, tokens = (workload.prompt_tokens, 1) if row == PROMPT else (QUESTION_TOKENS, answers_tokens)
    command = [peer / PROGRAM, "-m", source, "-t", thread_count(), "-c", workload.context(row), "-fa", "on"]
    command += "-n", tokens, "--temp", 0, "--presence-penalty", PRESENCE_PENALTY, "--repeat-last-n", tokens
    command += "--ignore-eos", "-no-cnv", "-p", text(prompt_tokens, seed=1)
    for flags in splits(workload, row, Store(store), driver.memory()[0]):
        for _ in range(MOST_TRIES):
            if row == ON_DISK:
                forget(source)
            with confined(budgets.host_bytes) if row == ON_DISK else contextlib.nullcontext([]) as prefix:
                status, log, taken_bytes = _watched([*prefix, *map(str, command), *flags.split()], driver)
            if (tok_s := rate_in(log, is_prompt=row == PROMPT)) or status:
                break
        if not tok_s:
            errors = [line for line in log.splitlines() if "error" in line or "failed" in line]
            yield {flags: f"not run: status {status}, and {errors[0] if errors else 'no time in its log'}"}
        elif taken_bytes > budgets.gpu_bytes + CONTEXT_BYTES + DRIVER_BYTES:
            yield {flags: f"left out: {tok_s:.3g} tok/s, but with {format_size(taken_bytes)} of the device"}
        else:
            yield {flags: f"{tok_s:.3g} tok/s, with {format_size(taken_bytes)} of the device"}
            if tok_s > best_tok_s:
                best_tok_s = tok_s
                yield {"tok_s": tok_s, "best_flags": flags}


def splits(workload: Workload, row: str, store: Store, free_bytes: int) -> list[str]:
    """`--fit` keeps as many layers' experts on the device as leave it a margin. The cache keeps single experts."""
    if row == ON_DEVICE:
        return ["-ngl all --fit off"]
    budget_bytes = workload.budgets[row].gpu_bytes
    fitted = f"--fit on --fit-target {max(free_bytes - CONTEXT_BYTES - budget_bytes, 0) // MIB}"
    dense_bytes = sum(block.nbytes for block in store.outline.blocks if block.role in ("dense", "output"))
    cache_mib = max((budget_bytes - dense_bytes - WORKING_BYTES) // MIB, 1)
    cached = f"-ngl all --fit off --cpu-moe --moe-cache-mib {cache_mib}"
    if row == ON_DISK:
        return [f"{split} --load-mode mmap --no-repack" for split in (fitted, cached)]
    # Without a mapping, the weights on the host are pinned.
    if row == PROMPT:
        sizes = workload.prompt_tokens, workload.prompt_tokens // 2
        return [f"{fitted} --load-mode none -b {size} -ub {size}" for size in sizes]
    return [f"{split} --load-mode none" for split in (cached, f"{cached} --moe-cache-cpu-share 0.5", fitted)]


def rate_in(log: str, is_prompt: bool) -> float | None:
    """Tokens a second. It leaves out the time to pick each token, which ours includes."""
    line = "prompt eval" if is_prompt else "  eval"
    if not (found := re.search(rf"{line} time = +([\d.]+) ms / +(\d+) ", log)):
        return None
    return 1000 * int(found[2]) / float(found[1])


def _watched(command: list[str], driver: Cuda | VulkanMemory) -> tuple[int, str, int]:
    """Its status, its log, and the most that it took of the device."""
    watch = DeviceWatch(driver)
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True, errors="replace") as process:
        while True:
            try:
                _, log = process.communicate(timeout=LOOK_S)
                return process.returncode, log, watch.taken_bytes
            except subprocess.TimeoutExpired:
                watch.look()
