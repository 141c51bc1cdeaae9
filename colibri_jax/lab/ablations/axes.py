"""A verdict for each setting that a spec varies: which value is fastest, if the noise lets one tell."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from colibri_jax.lab.ablations.results import Result, Spread
from colibri_jax.lab.ablations.tiering import ONE_REPEAT

# These act only on weights that are read from disk.
STREAMING_AXES = ("policy", "prefetch", "prefetcher", "prefer_cached", "cache_size", "reader")
NOTABLE_SHARE = 0.05  # A smaller difference in time, memory or reads is not worth a choice.


def sweeps(results: Sequence[Result], axis: str) -> list[list[Result]]:
    """Group the variants that differ only in the setting `axis`."""
    groups = defaultdict(list)
    for result in results:
        if axis in (changes := result.variant.changes):
            groups[repr({key: value for key, value in changes.items() if key != axis})].append(result)
    return list(groups.values())


def axis_verdicts(results: Sequence[Result]) -> Iterator[str]:
    """A lone value is held against its baseline. Prompt lengths are no choice, and have findings of their own."""
    axes = dict.fromkeys(axis for result in results for axis in result.variant.changes if axis != "prompt_tokens")
    for axis in axes:
        for sweep in sweeps(results, axis):
            if len(sweep) == 1:
                sweep += [each for each in results if each.name == sweep[0].variant.baseline != sweep[0].name]
            timed = [(each, time) for each in sweep if (time := _time_per_token(each))]
            if len(timed) > 1:
                yield f"Verdict on {axis}: {_verdict(axis, sorted(timed, key=lambda pair: pair[1].median))}"


def _time_per_token(result: Result) -> Spread | None:
    """Prompts count too. It is by the generated token, so that an axis may change how many there are."""
    spread, count = result.spread("requests_s"), result.generated_tokens
    if not (spread and spread.median and count):
        return None
    return Spread(spread.median / count, spread.least / count, spread.most / count, spread.trials)


def _verdict(axis: str, ranked: list[tuple[Result, Spread]]) -> str:
    if axis in STREAMING_AXES and not any(result.median("read_bytes") for result, _ in ranked):
        return "none, since nothing was read from disk. Limit the base with memory or hot_layer_limit."
    (best, best_time), *others = ranked
    close = [(result, time) for result, time in others if time.against(best_time) != 1]
    tied = " and ".join([best.name, *(result.name for result, _ in close)])
    if min(time.trials for _, time in ranked) < 2:
        conclusion = f"none on speed. {ONE_REPEAT}"
    elif not close:
        conclusion = f"{best.name} is fastest."
    elif all(time.most <= (1 + NOTABLE_SHARE) * best_time.least for _, time in [ranked[0], *close]):
        conclusion = f"{tied} are equally fast."
    else:
        conclusion = f"none between {tied}, since their trials vary too much."
    details = "; ".join(_compared(result, best, time.median / best_time.median) for result, time in others)
    is_lossy = len({row.output_hash for result, _ in ranked for row in result.good}) > 1
    return f"{conclusion} Against {best.name}, {details}." + (" Their outputs differ." if is_lossy else "")


def _compared(result: Result, best: Result, time_ratio: float) -> str:
    parts = [f"{time_ratio:.2f}x the time"]
    for key, what in ("peak_rss_bytes", "memory"), ("read_bytes", "reads"):
        if result.median(key) and best.median(key):
            ratio = result.median(key) / best.median(key)
            if abs(ratio - 1) >= NOTABLE_SHARE:
                parts.append(f"{ratio:.2f}x the {what}")
    return f"{result.name} takes {', '.join(parts)}"
