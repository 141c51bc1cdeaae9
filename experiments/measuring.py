"""How each kind of row is measured. Every run is a fresh process, with the model out of the page cache."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from colibri_jax.generation.answer import Completion
from colibri_jax.lab.bench import measure_bound
from colibri_jax.lab.traces.replay import Belady, hit_rates, recording_of
from colibri_jax.lab.traces.trace_file import read_trace_file
from colibri_jax.machine.cpu import thread_count
from colibri_jax.notation.sizes import GIB
from colibri_jax.store.locate import locate
from experiments import harness
from experiments.results import ONE_STREAM, OWN, PEER, PLAIN, RESIDENT, Run
from experiments.rows import ALL_STREAMED, Flags, Row
from experiments.serving import fresh_total_rates

T = TypeVar("T")

MOST_COMPILING_RUNS = 2  # In a row. Speculation's sizes depend on timing, so a later run may compile another.
_KEPT_FIGURES = (
    *("prompt_tokens", "ttft_s", "load_s", "disk_read_bytes", "decode_used_bytes", "decode_missed_bytes"),
    *("guessed_tokens", "accepted_tokens", "peak_rss_bytes"),
)


@dataclass
class Sitting:
    """The runs of one row."""

    row: Row
    model: Path
    peer: Path | None
    draft: str | None
    repeats: int
    runs: list[Run] = field(default_factory=list)
    _answer: list[int] | None = None

    @cached_property
    def prompt(self) -> str:
        return self.row.prompt if isinstance(self.row.prompt, str) else harness.text_of(self.model, self.row.prompt)

    def in_turns(self, first: T, second: T) -> Iterator[tuple[T, T]]:
        """For each repeat. The order alternates, so that neither always follows the same run."""
        return ((second, first) if repeat % 2 else (first, second) for repeat in range(self.repeats))

    def add_warm(self, measure: Callable[[], Run]) -> None:
        """The method gives colibri_jax its compiled functions, so a run that had to add one is run again."""
        for retries_left in range(MOST_COMPILING_RUNS, -1, -1):
            before_ns, run = harness.last_compiled_ns(), measure()
            if not retries_left or harness.last_compiled_ns() == before_ns:
                self.runs.append(run)
                return
            self.runs.append(replace(run, left_out="compiled"))

    def complete(self, flags: Sequence[str]) -> Completion:
        harness.evict(self.model)
        row = self.row
        command = "run", self.model, "--raw", "--prompt", self.prompt, "--context", row.context, "--ignore-eos"
        options = "--max-tokens", row.tokens, "--temperature", row.temperature, "--seed", 1
        completion = Completion(**harness.colibri(*command, *options, *flags, limit_bytes=row.limit_bytes))
        self._answer = self._answer or completion.token_ids
        if completion.token_ids != self._answer:
            sys.exit(f"The answer with flags {list(flags)} is not that of the first run.")
        return completion


def beside_peer(sitting: Sitting) -> None:
    """llama.cpp tries each set of flags, and the best of those runs is its first."""
    row = sitting.row
    trials = [_peer_run(sitting, flags) for flags in row.peer_flags]
    best = max(trials, key=lambda run: run.value)
    sitting.runs += [run if run is best else replace(run, left_out="slower flags") for run in trials]
    if row.tokens == 1:
        turns: Iterator[Sequence[Callable[[Sitting], Run]]] = iter([[_prompt_run]] * sitting.repeats)
    else:
        turns = sitting.in_turns(_default_run, _plain_run)
    for repeat, measures in enumerate(turns):
        if repeat:
            sitting.runs.append(_peer_run(sitting, best.flags))
        for measure in measures:
            sitting.add_warm(partial(measure, sitting))
    if any("decode_hit_rate" in run.figures for run in sitting.runs):
        sitting.runs.append(_traced_run(sitting))


def all_hits(sitting: Sitting) -> None:
    """Every block streamed and none missed, against the model fully resident."""

    def measure(arm: str, flags: Flags) -> Run:
        completion = sitting.complete(flags)
        if completion.decode_missed_bytes:
            sys.exit(f"With flags {list(flags)}, decoding missed {completion.decode_missed_bytes} bytes and not 0.")
        return _own_run(arm, completion, flags)

    for turn in sitting.in_turns((OWN, ALL_STREAMED), (RESIDENT, ("--no-tiering",))):
        for arm, flags in turn:
            sitting.add_warm(partial(measure, arm, (*flags, "--no-speculation")))


def streams(sitting: Sitting) -> None:
    """Four requests at once, against the same four in turn."""

    def measure(arm: str, count: int) -> Run:
        decoding, whole = fresh_total_rates(sitting.model, sitting.row, count)
        return Run(arm, decoding, ("--batch-size", str(count), "--no-speculation"), {"with_prompts_tok_s": whole})

    for turn in sitting.in_turns((ONE_STREAM, 1), (OWN, 4)):
        for arm, count in turn:
            sitting.add_warm(partial(measure, arm, count))


def start(sitting: Sitting) -> None:
    """A warm start follows another, which leaves compiled functions and Python's bytecode."""
    measure = partial(first_token_s, sitting.model, sitting.prompt, sitting.row.tokens)
    sitting.runs.append(Run(OWN, measure(), left_out="first start"))
    for _ in range(sitting.repeats):
        sitting.add_warm(lambda: Run(OWN, measure()))


MEASURES = {"peer": beside_peer, "all-hits": all_hits, "streams": streams, "start": start}


def first_token_s(model: Path, prompt: str, tokens: int) -> float:
    """From the start of the process to its first byte of output."""
    harness.evict(model)
    command = [*harness.COLIBRI, "run", str(model), "--prompt", prompt, "--max-tokens", str(tokens), "--quiet"]
    # An installed package has its bytecode. With this variable, a checkout would be compiled at every start.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        assert process.stdout
        process.stdout.read(1)
        elapsed_s = time.perf_counter() - started
        process.communicate()
    if process.returncode:
        sys.exit(f"colibri ended with status {process.returncode}.")
    return elapsed_s


def _peer_run(sitting: Sitting, flags: Flags) -> Run:
    row, model = sitting.row, sitting.model
    assert sitting.peer
    harness.evict(model)
    command = [sitting.peer / "llama-completion", "-m", model, "-t", thread_count(), "-c", row.context]
    command += "-n", row.tokens, "--temp", row.temperature, "--top-k", 0, "--top-p", 1, "--min-p", 0, "--seed", 1
    done = harness.run([*command, "--ignore-eos", "-no-cnv", "-p", sitting.prompt, *flags], row.limit_bytes)
    if done.returncode == -signal.SIGKILL and flags != row.peer_flags[0]:  # These need more than the limit.
        return Run(PEER, 0, flags)
    line = "prompt eval" if row.tokens == 1 else "  eval"
    # Its rate has two decimals, which is up to 1% at these speeds. Its time for a token has more digits.
    if not (found := re.search(rf"{line} time =.*?([\d.]+) ms per token, +([\d.]+) tokens per second", done.stderr)):
        sys.exit(f"llama-completion ended with status {done.returncode}:\n{done.stderr[-2000:]}")
    token_ms, rate = map(float, found.groups())
    return Run(PEER, 1000 / token_ms if token_ms > rate else rate, flags)


def _own_run(arm: str, completion: Completion, flags: Flags, **figures: float | str | None) -> Run:
    rate = completion.decode_tok_s or completion.prefill_tok_s
    assert rate
    return Run(arm, rate, flags, {name: getattr(completion, name) for name in _KEPT_FIGURES} | figures)


def _prompt_run(sitting: Sitting) -> Run:
    completion, model_bytes = sitting.complete(()), locate(sitting.model).open().outline.block_bytes
    if completion.disk_read_bytes > model_bytes:
        sys.exit(f"The prompt read {completion.disk_read_bytes} bytes, and the model has {model_bytes}.")
    return _own_run(OWN, completion, ())


def _default_run(sitting: Sitting) -> Run:
    flags = ("--draft", str(sitting.draft)) if sitting.row.with_draft else ()
    return _own_run(OWN, sitting.complete(flags), flags)


def _plain_run(sitting: Sitting) -> Run:
    """Without drafts, the bytes that a run used are those that its tokens needed, so it gives the bound."""
    completion = sitting.complete(flags := ("--no-speculation",))
    bound = measure_bound(completion, locate(sitting.model).open(), thread_count(), GIB)
    assert completion.decode_tok_s
    figures = vars(bound) | {"share_of_bound": completion.decode_tok_s / bound.bound_tok_s}
    if completion.decode_missed_bytes:
        figures["decode_hit_rate"] = 1 - completion.decode_missed_bytes / completion.decode_used_bytes
    return _own_run(PLAIN, completion, flags, **figures)


def _traced_run(sitting: Sitting) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.jsonl")
        completion = sitting.complete(("--no-speculation", "--trace", str(trace)))
        best = _best_hit_rate(sitting, trace, completion.decode_used_bytes / (sitting.row.tokens - 1))
    return replace(
        _own_run(PLAIN, completion, ("--no-speculation", "--trace"), belady_hit_rate=best), left_out="traced"
    )


def _best_hit_rate(sitting: Sitting, trace: Path, used_bytes: float) -> float:
    """Belady's, on the same tokens, given all the memory that the limit leaves for weights while decoding."""
    row = sitting.row
    plan = harness.colibri("plan", sitting.model, "--context", row.context, limit_bytes=row.limit_bytes)
    recording = recording_of(read_trace_file(trace))
    # For each token. The rest of what it uses is always hot.
    recorded_bytes = sum(recording.sizes[v.blocks].sum() for v in recording.visits if v.is_counted) / (row.tokens - 1)
    capacity = plan["budget_bytes"] - plan["runtime_bytes"] - plan["trunk_bytes"] - (used_bytes - recorded_bytes)
    (rate,) = hit_rates(recording, Belady(recording), [capacity])
    return float(1 - (1 - rate) * recorded_bytes / used_bytes)
