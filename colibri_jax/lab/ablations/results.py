"""A variant's trials, taken together."""

from collections import Counter
from dataclasses import dataclass
from statistics import mean, median
from typing import Any, NamedTuple

from colibri_jax.lab.ablations.run_folder import Figures, Row, Run, Variant

LEAST_NOISE = 0.02  # A few trials may agree by chance.
MOST_NOISE = 0.25  # Medians that are further apart are never called alike.


class Spread(NamedTuple):
    median: float
    least: float
    most: float
    trials: int

    @classmethod
    def of(cls, values: list[Any]) -> "Spread | None":
        known = [value for value in values if value is not None]
        return cls(median(known), min(known), max(known), len(known)) if known else None

    def against(self, other: "Spread") -> int | None:
        """1 if clearly above, -1 if clearly below, 0 if within the noise, and None if the trials cannot tell."""
        if min(self.trials, other.trials) < 2:
            return None
        middle, gap = (self.median + other.median) / 2, abs(self.median - other.median)
        if gap <= LEAST_NOISE * middle:
            return 0
        if gap > MOST_NOISE * middle:
            if self.least > other.most:
                return 1
            return -1 if self.most < other.least else None
        if 2 * gap <= max(self.most - self.least, other.most - other.least):
            return 0
        if self.least > middle > other.most:
            return 1
        return -1 if self.most < middle < other.least else 0


@dataclass(frozen=True)
class Result:
    variant: Variant
    trials: list[Row]
    quality: Row | None

    @property
    def name(self) -> str:
        return self.variant.name

    @property
    def good(self) -> list[Row]:
        return [row for row in self.trials if row.status == "ok"]

    @property
    def status(self) -> str:
        counts = Counter(row.status for row in self.trials)
        if len(counts) < 2:
            return next(iter(counts), "not run")
        return ", ".join(f"{count} {status}" for status, count in counts.items())

    @property
    def plan(self) -> dict[str, Any]:
        return next((row.plan for row in self.good if row.plan), {})

    @property
    def predicted(self) -> dict[str, float]:
        """The plan's peak is that of a full context, and its first token's time is scaled to this prompt."""
        found = {"peak_rss_bytes": self.plan["predicted_peak_bytes"]} if self.plan else {}
        if speed := self.plan.get("speed"):
            prompt = self.good[0].requests[0]["prompt_tokens"] or 0
            is_full = 2 * prompt > self.plan["context"]
            if self.variant.conditions.get("concurrency", 1) > 1:  # The planner's speeds are for one request.
                return found
            found["mean_token_ms"] = 1000 / speed["full_decode_tok_s" if is_full else "decode_tok_s"]
            if 2 * prompt >= speed["prompt_tokens"] >= prompt / 2:  # Further off, the time is not in proportion.
                found["first_ttft_s"] = prompt / speed["prefill_tok_s"]
        return found

    @property
    def rounds_ttft_s(self) -> list[float]:
        """The median for each round, if the trials were a conversation."""
        conditions = self.variant.conditions
        first_streams = (
            row.requests[:: conditions.get("concurrency", 1)] for row in self.good if conditions.get("rounds")
        )
        by_round = zip(*first_streams, strict=False)
        return [median(request["ttft_s"] or 0 for request in requests) for requests in by_round]

    @property
    def prompt_tokens(self) -> int:
        """Of all requests of one trial."""
        return int(sum(request.get("prompt_tokens") or 0 for row in self.good[:1] for request in row.requests))

    @property
    def generated_tokens(self) -> int:
        return sum(len(row.requests) for row in self.good[:1]) * self._max_tokens

    @property
    def _max_tokens(self) -> int:
        """An answer ends sooner only where the context is full."""
        asked = self.variant.conditions.get("max_tokens") or 0
        prompts = [request.get("prompt_tokens") or 0 for row in self.good[:1] for request in row.requests]
        if not (prompts and (context := self.plan.get("context"))):
            return asked
        return round(mean(min(asked, max(context - prompt, 1)) for prompt in prompts))

    def spread(self, key: str) -> Spread | None:
        return Spread.of([self.figures_of(row).get(key) for row in self.good])

    def figures_of(self, row: Row) -> Figures:
        """With `requests_s`: the time of all prompts and answers. Concurrent requests count once."""
        streams, token_ms = self.variant.conditions.get("concurrency") or 1, row.figures.get("mean_token_ms")
        waves = [row.requests[start : start + streams] for start in range(0, len(row.requests), streams)]
        if not waves or token_ms is None:
            return row.figures
        prompts_s = sum(max(request.get("ttft_s") or 0 for request in wave) for wave in waves)
        return row.figures | {"requests_s": prompts_s + len(waves) * (self._max_tokens - 1) * token_ms / 1000}

    def median(self, key: str) -> float:
        return spread.median if (spread := self.spread(key)) else 0

    def against(self, other: "Result", key: str) -> int | None:
        own, theirs = self.spread(key), other.spread(key)
        return own.against(theirs) if own and theirs else None


def results_of(run: Run, rows: list[Row]) -> list[Result]:
    own: dict[str, list[Row]] = {variant.name: [] for variant in run.variants}
    for row in rows:
        own.get(row.variant, []).append(row)
    return [
        Result(
            variant,
            [row for row in own[variant.name] if row.repeat is not None],
            next((row for row in own[variant.name] if row.repeat is None), None),
        )
        for variant in run.variants
    ]
