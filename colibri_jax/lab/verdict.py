"""Whether tiering pays: the one rule by which both a trace and an ablation are judged.

Tiering pays if the share of memory that it saves is at least the share of speed that it loses. Both are known only as
ranges, and a verdict must hold over the whole of each.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from colibri_jax.notation.sizes import format_size

LEAST_SAVING = 0.05  # Two runs of the same settings can differ by a few percent.
MOST_SLOWDOWN = 2.0  # No saving makes up for more, where the model could run untiered.
# With fewer tokens of both kinds, the first reads of each block are most of what is measured.
LEAST_GENERATED_TOKENS, LEAST_PROMPT_TOKENS = 16, 256

_MORE_HOT_LAYERS = "More hot layers: raise --hot-layers, --hot-layer-limit or --memory, whichever holds them back."
_FASTER_DISK = "A faster disk: put --cold-dir on NVMe. `colibri plan` predicts the gain."
_ALL_RESIDENT = "Back to all resident, if the model fits: --no-tiering."
_LESS_MEMORY = "To save memory, keep fewer weights: lower --memory or --hot-layers."


class Range(NamedTuple):
    least: float
    most: float


class Outcome(Enum):
    """Each has its word in a `verdict`, its word in a report's `self_check`, and its headline."""

    NECESSARY = "necessary", "necessary", "tiering is necessary"
    PAYS = "paying", "pays", "tiering pays"
    SAVES_NOTHING = "not-paying", "saves nothing", "tiering does not pay"
    TOO_SLOW = "not-paying", "only trades speed for room", "tiering does not pay"
    UNCERTAIN = "uncertain", "uncertain", "no verdict on tiering"
    RESIDENT = "resident", "resident", "all resident"

    def __init__(self, word: str, self_check: str, headline: str) -> None:
        self.word, self.self_check, self.headline = word, self_check, headline


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What is known of a tiered run, against the same work done untiered. None is unknown."""

    budget_bytes: int | None = None
    untiered_least_bytes: int | None = None  # No smaller budget would run it.
    peak_bytes: Range | None = None
    untiered_peak_bytes: Range | None = None
    is_untiered_predicted: bool = False
    slowdown: Range | None = None  # The time of all prompts and answers, over their time untiered.
    prompt_tokens: int = 0
    generated_tokens: int = 0
    speed_doubt: str = ""  # Why the slowdown is unknown, or can decide nothing.
    range_cause: str = ""  # Why the slowdown is a range.

    @property
    def saved_share(self) -> Range | None:
        if not (self.peak_bytes and self.untiered_peak_bytes and self.untiered_peak_bytes.least > 0):
            return None
        peak, untiered = self.peak_bytes, self.untiered_peak_bytes
        return Range(1 - peak.most / untiered.least, 1 - peak.least / untiered.most)

    @property
    def lost_share(self) -> Range | None:
        return self.slowdown and Range(1 - 1 / self.slowdown.least, 1 - 1 / self.slowdown.most)


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    conclusion: str
    evidence: Evidence

    @property
    def sentences(self) -> list[str]:
        return [each for each in (self.conclusion, _memory(self.evidence), _speed(self.evidence)) if each]

    @property
    def reason(self) -> str:
        return " ".join(self.sentences)

    @property
    def figures(self) -> dict[str, float | None]:
        ranges = {"saved_share": self.evidence.saved_share, "speed_lost_share": self.evidence.lost_share}
        return {
            f"{end}_{key}": getattr(known, end) if known else None
            for key, known in ranges.items()
            for end in Range._fields
        }

    def remedies(self, is_disk_bound: bool) -> list[str]:
        if self.outcome is Outcome.RESIDENT:
            return []
        if self.outcome is Outcome.SAVES_NOTHING:
            return [_ALL_RESIDENT, _LESS_MEMORY]
        steps = [] if self.outcome is Outcome.PAYS else [_MORE_HOT_LAYERS]
        if is_disk_bound:
            steps.append(_FASTER_DISK)
        if self.outcome is Outcome.TOO_SLOW:
            steps.append(_ALL_RESIDENT)
        return steps


def untiered_least_bytes(plan: Mapping[str, Any]) -> int:
    """From a tiered plan's JSON. It leaves out scratch, so the true need is a little larger."""
    needed = sum(plan.get(key) or 0 for key in ("weights_bytes", "runtime_bytes", "draft_bytes", "kv_bytes"))
    return needed - (plan.get("gpu_budget_bytes") or 0)


def judge(evidence: Evidence) -> Verdict:
    return Verdict(*_conclude(evidence), evidence)


def _conclude(evidence: Evidence) -> tuple[Outcome, str]:
    budget, needed = evidence.budget_bytes, evidence.untiered_least_bytes
    saved, lost = evidence.saved_share, evidence.lost_share
    if budget and needed and needed > budget:
        return Outcome.NECESSARY, (
            f"The model could not run otherwise in {format_size(budget)}: "
            f"untiered, it needs {format_size(needed)} or more."
        )
    if saved is None:
        return Outcome.UNCERTAIN, "The memory that it saved was not recorded."
    if saved.most < LEAST_SAVING:
        return Outcome.SAVES_NOTHING, f"It saves nothing, or less than {LEAST_SAVING:.0%} of the memory."
    if lost is None or evidence.speed_doubt:
        return Outcome.UNCERTAIN, evidence.speed_doubt
    if evidence.generated_tokens < LEAST_GENERATED_TOKENS and evidence.prompt_tokens < LEAST_PROMPT_TOKENS:
        return Outcome.UNCERTAIN, (
            f"Too few tokens to judge the speed: generate {LEAST_GENERATED_TOKENS} or more, "
            f"or give a prompt of {LEAST_PROMPT_TOKENS}."
        )
    most_lost = 1 - 1 / MOST_SLOWDOWN
    if lost.least > saved.most:
        return Outcome.TOO_SLOW, "It loses a larger share of the speed than it saves of the memory."
    if lost.least > most_lost:
        return Outcome.TOO_SLOW, f"It takes more than {MOST_SLOWDOWN:g} times as long, and the model fits without it."
    if saved.least < LEAST_SAVING:
        return Outcome.UNCERTAIN, "It may have saved nothing."
    if lost.most <= min(saved.least, most_lost):
        return Outcome.PAYS, "It saves a larger share of the memory than it loses of the speed."
    return Outcome.UNCERTAIN, f"The speed lost may or may not outweigh the memory saved. {evidence.range_cause}".strip()


def _memory(evidence: Evidence) -> str:
    peak, untiered, saved = evidence.peak_bytes, evidence.untiered_peak_bytes, evidence.saved_share
    if not (peak and untiered and saved):
        return ""
    own, other = (_span(*map(format_size, each)) for each in (peak, untiered))
    origin = "predicted" if evidence.is_untiered_predicted else "measured"
    change = "none saved" if saved.most <= 0 else f"{_percents(saved)} saved"
    return f"Memory: a peak of {own}, against {other} untiered ({origin}); {change}."


def _speed(evidence: Evidence) -> str:
    slowdown, lost = evidence.slowdown, evidence.lost_share
    if not (slowdown and lost):
        return ""
    if math.isinf(slowdown.most):
        return f"Speed: at least {slowdown.least:.2f}x as long as untiered; at least {lost.least:.0%} lost."
    change = "none lost" if lost.most <= 0 else f"{_percents(lost)} lost"
    return f"Speed: {_span(*(f'{end:.2f}x' for end in slowdown))} as long as untiered; {change}."


def _percents(shares: Range) -> str:
    return _span(*(f"{max(share, 0):.0%}" for share in shares))


def _span(least: str, most: str) -> str:
    return least if least == most else f"{least} to {most}"
