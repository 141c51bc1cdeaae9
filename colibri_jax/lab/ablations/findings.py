"""What an ablation's results mean, in sentences."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from colibri_jax.lab.ablations.axes import sweeps
from colibri_jax.lab.ablations.results import Result
from colibri_jax.lab.ablations.run_folder import Run
from colibri_jax.lab.ablations.variants import answer_key
from colibri_jax.notation.sizes import format_size
from colibri_jax.notation.tables import spell

MEMORY_AXES = ("memory", "memory_limit", "hot_layers", "hot_layer_limit", "cache_size")
BUSY_DISK_SHARE, BUSY_DISK_BYTES = 0.1, 64 << 20
TOKEN = "mean_token_ms"


def changed_outputs(results: Sequence[Result]) -> list[str]:
    groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        if result.variant.settings.get("prefer_cached"):  # Its answer is meant to depend on what was cached.
            continue
        for output in dict.fromkeys(str(row.output_hash) for row in result.good):
            groups[answer_key(result.variant)][output].append(result.name)
    return [
        "OUTPUT CHANGED. Placement must not alter the answer, but these gave different ones: "
        + " against ".join(f"[{'; '.join(names)}]" for names in outputs.values())
        for outputs in groups.values()
        if len(outputs) > 1
    ]


def versus(result: Result, baseline: Result | None, key: str) -> str | None:
    if baseline is None or baseline is result or not (result.median(key) and baseline.median(key)):
        return None
    ratio, sign = f"{result.median(key) / baseline.median(key):.2f}x", result.against(baseline, key)
    return f"{ratio}, uncertain" if sign is None else ratio if sign else "no difference"


def same_outputs(results: Sequence[Result]) -> Iterator[str]:
    """Whether the outputs were identical, unless `changed_outputs` has raised the alarm."""
    ran = [result for result in results if result.good]
    if (count := sum(len(result.good) for result in ran)) < 2 or changed_outputs(results):
        return
    first = ran[0].good[0].output_hash
    if others := [result.name for result in ran if any(row.output_hash != first for row in result.good)]:
        yield (
            f"Outputs differ from those of {ran[0].name} in {'; '.join(others)}, whose settings or workload may "
            "change them. They were identical wherever only placement differed."
        )
    else:
        yield f"Outputs were identical in all {count} trials: the same tokens and log-probabilities."


def qualities(results: Sequence[Result]) -> Iterator[str]:
    """What each variant that changed the model's predictions did to them."""
    for result in results:
        figures = result.quality.figures if result.quality else {}
        own, theirs, kl = (figures.get(key) for key in ("perplexity", "baseline_perplexity", "kl"))
        is_masked = result.variant.conditions.get("masked_experts")
        if own and (kl or is_masked):
            parts = [f"perplexity {own:.4g}" + (f" against {theirs:.4g} ({own / theirs - 1:+.1%})" if theirs else "")]
            if kl is not None:
                parts += [f"KL divergence {kl:.3g}", f"the same top token {figures.get('same_top_share') or 0:.1%}"]
            yield f"Quality of {result.name}, over {figures.get('quality_tokens')} tokens: {', '.join(parts)}."
        elif is_masked and result.good:
            yield f"What {result.name} does to quality was not measured."


def knees(results: Sequence[Result]) -> Iterator[tuple[Result | None, str]]:
    """For each sweep over memory, the first step that no later one beats by more than the noise."""
    for axis in MEMORY_AXES:
        for sweep in sweeps(results, axis):
            steps = sorted(
                (each for each in sweep if each.spread(TOKEN)), key=lambda each: each.median("weights_bytes")
            )
            if len(steps) < 3 or any(step.against(step, TOKEN) is None for step in steps):
                continue
            at = next(i for i, step in enumerate(steps) if not any(_is_slower(step, more) for more in steps[i:]))
            if at == len(steps) - 1:
                yield None, f"More memory helps up to the last step, {steps[at].name}."
            else:
                yield steps[at], f"More memory stops helping after {steps[at].name}."


def ladders(results: Sequence[Result]) -> Iterator[str]:
    for sweep in sweeps(results, "prompt_tokens"):
        rungs = sorted((each for each in sweep if each.trials and _tokens(each)), key=_tokens)
        if len(good := [rung for rung in rungs if rung.good]) > 1:
            thousands = (_tokens(good[-1]) - _tokens(good[0])) / 1000
            kv, peak = (
                format_size((good[-1].median(key) - good[0].median(key)) / thousands)
                for key in ("kv_bytes", "peak_rss_bytes")
            )
            yield f"Each 1,000 tokens take {kv} of KV cache, and change the peak by {peak}."
        if good:
            heavy = next((rung for rung in good if rung.median("kv_bytes") > rung.median("weights_bytes")), None)
            yield (
                f"Context takes more memory than weights from {heavy.name} on."
                if heavy
                else f"Weights take more memory than context at every rung, up to {good[-1].name}."
            )
        if rungs:
            failed = next((rung for rung in rungs if len(rung.good) < len(rung.trials)), None)
            yield f"The first rung that fails is {failed.name} ({failed.status})." if failed else "No rung fails."


def conversations(results: Sequence[Result]) -> Iterator[str]:
    for result in results:
        if len(times := result.rounds_ttft_s) > 2:
            second, last = spell("_s", times[1]), spell("_s", times[-1])
            yield f"{result.name}: the first token takes {second} in round 2, and {last} in round {len(times)}."


def cautions(run: Run, results: Sequence[Result]) -> Iterator[str]:
    if (done := sum(len(result.trials) for result in results)) < (total := run.repeats * len(results)):
        yield f"The run is unfinished: {done} of {total} trials. `colibri ablate` on its folder resumes it."
    for result in results:
        rows = [*result.trials, *filter(None, [result.quality])]
        for status, message in dict.fromkeys((r.status, r.message.splitlines()[-1]) for r in rows if r.message):
            yield f"{result.name}{'' if status == 'ok' else f' ({status})'}: {message}"
        if result.median("swap_bytes"):
            yield f"{result.name} was swapped out in part."
        if result.median("other_traffic_bytes") > max(BUSY_DISK_BYTES, BUSY_DISK_SHARE * result.median("read_bytes")):
            yield f"During {result.name}, others moved {format_size(result.median('other_traffic_bytes'))} on its disk."
    if run.cgroup_fault:
        is_limited = any(result.variant.conditions.get("memory_limit") for result in results)
        yield run.cgroup_fault + (" The memory limit was NOT enforced." if is_limited else "")
    readers = (row.reader for result in results for row in result.good)
    if bypassing := sorted({reader for reader in readers if reader and not reader.startswith("mmap")}):
        yield f"These readers bypass the page cache or empty it, so a warm start gains little: {', '.join(bypassing)}."


def _is_slower(result: Result, other: Result) -> bool:
    sign = result.against(other, TOKEN)
    return result.median(TOKEN) > other.median(TOKEN) if sign is None else sign > 0


def _tokens(result: Result) -> int:
    return result.variant.conditions.get("prompt_tokens") or 0
