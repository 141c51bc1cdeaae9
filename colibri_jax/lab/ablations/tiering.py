"""Put each tiered variant before the rule of `lab/verdict.py`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from colibri_jax.lab.ablations.results import Result, Spread
from colibri_jax.lab.ablations.variants import answer_key
from colibri_jax.lab.verdict import Evidence, Outcome, Range, Verdict, judge, untiered_least_bytes

ONE_REPEAT = "One trial cannot tell a difference from noise: set repeats to 3 or more."
_NO_BASELINE = "No untiered baseline did the same work."
_OVERLAP = "The trials vary too much: use more repeats, or a quieter machine."


def verdict_on(result: Result, baseline: Result | None) -> Verdict | None:
    """None unless the variant ran, and was tiered."""
    if not (plan := result.plan).get("cold_bytes"):
        return None
    evidence = Evidence(
        budget_bytes=plan.get("budget_bytes"),
        untiered_least_bytes=untiered_least_bytes(plan),
        peak_bytes=_peak(result),
        prompt_tokens=result.prompt_tokens,
        generated_tokens=result.generated_tokens,
        range_cause=_OVERLAP,
    )
    if baseline and _does_the_same_untiered(baseline, result):
        return judge(_against(evidence, result, baseline))
    absent = plan.get("weights_bytes", 0) - result.median("weights_bytes")
    peak = evidence.peak_bytes
    untiered = peak and Range(peak.least + absent, peak.most + absent)
    return judge(replace(evidence, untiered_peak_bytes=untiered, is_untiered_predicted=True, speed_doubt=_NO_BASELINE))


def tiering_findings(verdicts: Mapping[str, Verdict]) -> Iterator[str]:
    """Variants that had no baseline to be timed against share a finding if they share a conclusion."""
    groups: dict[str, list[str]] = {}
    for name, verdict in verdicts.items():
        groups.setdefault(name if verdict.evidence.slowdown else verdict.conclusion, []).append(name)
    for names in groups.values():
        first = verdicts[names[0]]
        yield f"{'; '.join(names)}: {first.outcome.headline}. {first.conclusion if names[1:] else first.reason}"
    helped: dict[str, list[str]] = {}
    for name, verdict in verdicts.items():
        if verdict.outcome is not Outcome.UNCERTAIN:
            for remedy in verdict.remedies(is_disk_bound=False):
                helped.setdefault(remedy, []).append(name)
    for remedy, names in helped.items():
        yield f"Next step for {'; '.join(names)}. {remedy}"


def _does_the_same_untiered(baseline: Result, result: Result) -> bool:
    work = {(answer_key(each.variant), each.variant.settings.get("threads")) for each in (result, baseline)}
    return bool(baseline.good) and not baseline.plan.get("cold_bytes") and len(work) == 1


def _against(evidence: Evidence, result: Result, baseline: Result) -> Evidence:
    evidence = replace(evidence, untiered_peak_bytes=_peak(baseline))
    own, theirs = result.spread("requests_s"), baseline.spread("requests_s")
    if not (own and theirs and own.least and theirs.least):
        return replace(evidence, speed_doubt="The requests were not timed.")
    slowdown = Range(own.least / theirs.most, own.most / theirs.least)
    return replace(evidence, slowdown=slowdown, speed_doubt=ONE_REPEAT if min(own.trials, theirs.trials) < 2 else "")


def _peak(result: Result) -> Range | None:
    """With the GPU's, since weights that leave the host for it are not saved."""
    figures = [row.figures for row in result.good]
    peaks = [rss + (each.get("gpu_peak_bytes") or 0) for each in figures if (rss := each.get("peak_rss_bytes"))]
    return Range(spread.least, spread.most) if (spread := Spread.of(peaks)) else None
