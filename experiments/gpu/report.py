"""Print and save each finding as it comes, and set the rows beside their targets."""

import json
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from colibri_jax.notation.sizes import format_size
from experiments import harness
from experiments.gpu.steps import Check, Figures, Unfinished
from experiments.gpu.workloads import IN_RAM, ON_DEVICE, ON_DISK, PROMPT, ROWS, Workload

REHEARSAL_NOTE = "This is a rehearsal, with no real GPU. Its speeds mean nothing."
HEADER = "row", "tok/s", "bound", "of it", "CPU", "llama.cpp", "target", "met"


@dataclass(frozen=True)
class Verdict:
    """A figure that was not measured is None, and so is `is_met` if it depends on one."""

    row: str
    tok_s: float
    bound: str | None
    share_of_bound: float | None
    over_cpu: float | None
    over_peer: float | None
    target: str
    is_met: bool | None


class Report:
    def __init__(self, workload: Workload, path: Path | None) -> None:
        self.figures: defaultdict[str, Figures] = defaultdict(dict)
        self._workload, self._path, self._started = workload, path, time.monotonic()
        self._checks: list[tuple[str, Check]] = []
        self._unfinished: dict[str, str] = {}
        self._left_out: dict[str, str] = {}
        if workload.is_emulated:
            print(REHEARSAL_NOTE, flush=True)

    @property
    def failures(self) -> list[str]:
        """In the order found. The peer's troubles are none."""
        failed = [f"{step}: {check.name}: {check.detail}" for step, check in self._checks if not check.passed]
        return failed + [f"{step}: {why}" for step, why in self._unfinished.items() if not step.startswith("peer")]

    def add(self, step: str, finding: object) -> None:
        if isinstance(finding, Check):
            self._checks.append((step, finding))
            line = " ".join(["ok" if finding.passed else "FAILED", finding.name])
            self._note(step, f"{line}: {finding.detail}" if finding.detail else line)
        elif isinstance(finding, Unfinished):
            self._unfinished[step] = finding.reason
            self._note(step, f"UNFINISHED: {finding.reason}")
        else:
            assert isinstance(finding, dict)
            self.figures[step] |= finding
            self._note(step, ", ".join(f"{name} = {_formatted(name, value)}" for name, value in finding.items()))

    def leave_out(self, step: str, reason: str) -> None:
        self._left_out[step] = reason
        self._note(step, f"not run: {reason}")

    def print_summary(self) -> None:
        print()
        harness.print_table(HEADER, map(_cells, self._verdicts()))
        print()
        if (share := attention_share(self.figures)) is not None:
            print(f"Attention by itself takes {share:.0%} of the prompt's time.")
        for row in IN_RAM, ON_DISK:
            if (share := self.figures[row].get("misses_on_host_share")) is not None:
                missed = self.figures[row]["device_misses"] / self.figures[row]["picks"]
                fates = f"the host computed {share:.0%} of those, and {1 - share:.0%} were uploaded"
                print(f"{row}: the device lacked {missed:.0%} of the picked experts; {fates}.")
        for step, reason in self._left_out.items():
            print(f"{step} was not run: {reason}.")
        if self._workload.is_emulated:
            print(REHEARSAL_NOTE)
        passed = sum(check.passed for _, check in self._checks)
        print(
            f"{passed} of {len(self._checks)} checks passed, in {time.monotonic() - self._started:.0f} s.", flush=True
        )

    def _verdicts(self) -> Iterator[Verdict]:
        return verdicts(self.figures, is_vulkan=bool(self._workload.vulkan))

    def _note(self, step: str, line: str) -> None:
        print(f"{time.monotonic() - self._started:4.0f} s  {step}: {line}", flush=True)
        if not self._path:
            return
        results = {
            "is_rehearsal": self._workload.is_emulated,
            "took_s": time.monotonic() - self._started,
            "budgets": {row: asdict(budgets) for row, budgets in self._workload.budgets.items()},
            "failures": self.failures,
            "rows": list(map(asdict, self._verdicts())),
            "attention_share": attention_share(self.figures),
            "figures": {name: figures for name, figures in self.figures.items() if figures},
            "checks": [{"step": name, **asdict(check)} for name, check in self._checks],
            "unfinished": self._unfinished,
            "left_out": self._left_out,
        }
        partial = self._path.with_name(f"{self._path.name}.partial")
        partial.write_text(json.dumps(results, indent=1) + "\n")
        partial.replace(self._path)


def verdicts(figures: defaultdict[str, Figures], is_vulkan: bool = False) -> Iterator[Verdict]:
    for row in (row for row in ROWS if figures[row].get("tok_s")):
        tok_s = figures[row]["tok_s"]
        bound, bound_tok_s = _bound(row, figures[row], figures["rates"])
        cpu_tok_s = figures["cpu"].get("prompt_tok_s" if row == PROMPT else "tok_s")
        others = bound_tok_s, cpu_tok_s, figures[f"peer, {row}"].get("tok_s")
        share, over_cpu, over_peer = (tok_s / other if other else None for other in others)
        if is_vulkan and row == PROMPT:
            target, is_met = "1x llama.cpp", _reaches(over_peer, 1)
        elif is_vulkan:
            target, is_met = "1x llama.cpp, and 2x the CPU", _all_hold(_reaches(over_peer, 1), _reaches(over_cpu, 2))
        elif row == ON_DEVICE:
            target, conditions = "0.9x llama.cpp, or 50% of the bound", [_reaches(over_peer, 0.9), _reaches(share, 0.5)]
            is_met = True if True in conditions else None if None in conditions else False
        elif row == IN_RAM:
            target = "1.25x llama.cpp, and 3x the CPU"
            is_met = _all_hold(_reaches(over_peer, 1.25), _reaches(over_cpu, 3))
        else:
            least = 0.8 if row == ON_DISK else 0.7
            target, is_met = f"{least:.0%} of the bound", _reaches(share, least)
        yield Verdict(row, tok_s, bound, share, over_cpu, over_peer, target, is_met)


def attention_share(figures: defaultdict[str, Figures]) -> float | None:
    attention_s, prompt = figures["attention"].get("attention_s"), figures[PROMPT]
    return attention_s and attention_s * prompt["tok_s"] / prompt["tokens"]


def _bound(row: str, own: Figures, rates: Figures) -> tuple[str | None, float | None]:
    """What would limit the row if nothing else took time, and its speed then."""
    if row == ON_DEVICE and "memory_bytes_s" in rates:
        return "device's memory", rates["memory_bytes_s"] / own["token_used_bytes"]
    if row == ON_DISK and "disk_bytes_s" in rates and own["token_missed_bytes"]:
        return "disk", rates["disk_bytes_s"] / own["token_missed_bytes"]
    if row == PROMPT and "f16_products_s" in rates:
        # Weights are multiplied at the better of the two rates, and the KV cache holds f16.
        best = max(rates["f16_products_s"], rates.get("int8_products_s", 0))
        arithmetic_s = own["weight_products"] / best + own["attention_products"] / rates["f16_products_s"]
        link_s = own["least_uploaded_bytes"] / rates["link_bytes_s"]
        return "link" if link_s > arithmetic_s else "arithmetic", own["tokens"] / max(link_s, arithmetic_s)
    return None, None


def _reaches(value: float | None, least: float) -> bool | None:
    return None if value is None else value >= least


def _all_hold(*conditions: bool | None) -> bool | None:
    return False if False in conditions else None if None in conditions else True


def _cells(verdict: Verdict) -> list[str]:
    share = "" if verdict.share_of_bound is None else f"{verdict.share_of_bound:.0%}"
    ratios = ("not run" if ratio is None else f"{ratio:.2f}x" for ratio in (verdict.over_cpu, verdict.over_peer))
    is_met = {True: "yes", False: "no", None: "unknown"}[verdict.is_met]
    return [verdict.row, f"{verdict.tok_s:.1f}", verdict.bound or "", share, *ratios, verdict.target, is_met]


def _formatted(name: str, value: object) -> str:
    if isinstance(value, int | float) and name.endswith(("_bytes", "_bytes_s")):
        return format_size(int(value)) + ("/s" if name.endswith("_s") else "")
    return f"{value:.4g}" if isinstance(value, float) else str(value)
