"""A plan as tables, in text and in HTML."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from colibri_jax.notation import tables
from colibri_jax.notation.sizes import format_size
from colibri_jax.notation.tables import Section
from colibri_jax.plan.figures import Figures, layout_of, memory_flag
from colibri_jax.plan.results import Advice, Range, Speed

BAR_WIDTH = 30


def as_text(plan: Figures) -> str:
    return tables.as_text(_headline(plan), _tables(plan))


def as_html(plan: Figures) -> str:
    return tables.as_html(_headline(plan), _tables(plan))


def spans(indices: Sequence[int]) -> str:
    """Ascending numbers as `0-3, 7`."""
    runs = ([index for _, index in run] for _, run in groupby(enumerate(indices), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs) or "none"


def describe_layers(plan: Figures) -> str:
    hot, dense = set(plan.hot_layer_indices), set(plan.hot_dense_indices)
    cold = sorted(set(range(len(plan.layer_bytes))) - hot)
    note = f" (the dense part of {spans(sorted(dense - hot))} is hot)" if dense - hot else ""
    return f"hot layers: {spans(plan.hot_layer_indices)}; cold layers: {spans(cold)}{note}"


def _headline(plan: Figures) -> str:
    return f"{plan.model}: {plan.verdict} ({plan.reason})"


def _tables(plan: Figures) -> Iterator[Section]:
    yield _arithmetic(plan)
    if plan.verdict != "too-small":
        yield _tiers(plan)
        yield _predictions(plan)
    if plan.advice:
        yield from _advice(plan, plan.advice)
    if plan.warnings:
        yield Section.of_lines("Warnings", plan.warnings)


def _arithmetic(plan: Figures) -> Section:
    stated = plan.budget_bytes + plan.reserve_bytes
    differs = f"; {format_size(plan.mem_available_bytes)} is free here" if stated != plan.mem_available_bytes else ""
    rows = [
        ("  available", stated, f"from {plan.budget_origin}{differs}"),
        ("- reserve", plan.reserve_bytes, ""),
        ("= budget", plan.budget_bytes, ""),
        ("- runtime", plan.runtime_bytes, "Python, JAX, the compiler, the tokenizer"),
    ]
    if plan.draft_bytes:
        rows.append(("- draft model", plan.draft_bytes, "its weights and KV cache"))
    rows.append(("- trunk", plan.trunk_bytes, "norms, routers, biases"))
    if not plan.gpu_bytes:
        rows.append(("- KV cache", plan.kv_bytes, _kv_note(plan)))
    if device_bytes := layout_of(plan).device_charge_bytes:
        rows.append(("- device", device_bytes, "it shares this memory"))
    if plan.other_devices_bytes:
        rows.append(("- other devices", plan.other_devices_bytes, "their shares of the experts"))
    rows += [
        ("- scratch", plan.scratch_bytes, f"chunks of {plan.chunk_tokens} tokens"),
        ("= hot limit", plan.hot_limit_bytes, f"{format_size(plan.ring_bytes)} of it is the read ring"),
    ]
    if plan.gpu_bytes:
        held = f"with a KV cache of {format_size(plan.kv_bytes)} for {_kv_note(plan)}"
        rows.append(("  on the GPU", plan.gpu_bytes, f"of {format_size(plan.gpu_budget_bytes)}, {held}"))
    return Section("Memory", "<><", [(name, format_size(nbytes), note) for name, nbytes, note in rows])


def _kv_note(plan: Figures) -> str:
    return f"{plan.batch_size} x {plan.context} tokens, {plan.kv_dtype}"


def _tiers(plan: Figures) -> Section:
    def row(name: str, nbytes: int, note: str = "") -> tuple[str, str, str]:
        filled = min(round(BAR_WIDTH * nbytes / plan.weights_bytes), BAR_WIDTH)
        return name, format_size(nbytes), f"[{'#' * filled:.<{BAR_WIDTH}}]  {note}"

    least, most = format_size(min(plan.layer_bytes)), format_size(max(plan.layer_bytes))
    rows = [
        row("device", plan.device_bytes, "" if plan.device_bytes else "one pool with the host"),
        row(
            "host", plan.host_bytes, f"hot, and a cache of {format_size(plan.cache_bytes)}" if plan.cache_bytes else ""
        ),
        row("disk", plan.cold_bytes, "cold" if plan.cold_bytes else ""),
        ("per layer", most, "" if least == most else f"the smallest has {least}"),
        ("layers", str(len(plan.layer_bytes)), describe_layers(plan)),
    ]
    shard = f", in share {layout_of(plan).shard.number + 1} of {plan.shares}" if plan.shares > 1 else ""
    return Section(f"Weights: {format_size(plan.weights_bytes)}{shard}", "<><", rows)


def _predictions(plan: Figures) -> Section:
    unknown = [("speed", "unknown", "`colibri plan` measures this machine")]
    usual = f"at most; usually {format_size(plan.usual_peak_bytes)} with the context full"
    rows = [("peak memory", format_size(plan.predicted_peak_bytes), usual)]
    return Section("Predicted", "<><", rows + (_speed_rows(plan.speed) if plan.speed else unknown))


def _speed_rows(speed: Speed) -> list[tuple[str, str, str]]:
    low, high = speed.decode_range_tok_s
    spread = f"{_number(low)} to {_number(high)}; " if _number(low) != _number(high) else ""
    reads = f"{format_size(speed.disk_bytes_per_token)} read for each token"
    rows = [
        ("decode", _rate(speed.decode_tok_s), f"{spread}bound by {speed.bound}"),
        ("", _rate(speed.full_decode_tok_s), "with the context full"),
        ("prefill", _rate(speed.prefill_tok_s), f"bound by {speed.prefill_bound}"),
        ("first token", f"{_number(speed.ttft_s)} s", f"after loading, for a prompt of {speed.prompt_tokens} tokens"),
    ]
    if speed.expert_hit_range:
        rows.append(("expert hits", _percentages(speed.expert_hit_range), f"from {speed.hit_rate_origin}"))
    rows.append(("disk", f"{format_size(speed.disk_bytes_s)}/s", reads if speed.disk_bytes_per_token else ""))
    return [*rows, ("memory", f"{format_size(speed.memory_bytes_s)}/s", "")]


def _advice(plan: Figures, advice: Advice) -> Iterator[Section]:
    longest = f"the longest that fits is {advice.longest_context}" if advice.longest_context else "none fits"
    rungs = [
        (str(r.context), format_size(r.kv_bytes), _size(r.displaced_bytes), _rate(r.full_decode_tok_s), r.verdict)
        for r in advice.ladder
    ]
    yield Section(
        f"Context: {format_size(advice.kv_bytes_per_1000_tokens)} for each 1,000 tokens; {longest}",
        ">>>><",
        [("tokens", "KV cache", "weights displaced", "decode when full", ""), *rungs],
        has_header=True,
    )
    if remedies := advice.remedies:
        rows = [(r.name, _rate(r.full_decode_tok_s), f"{r.gain:.2f}x" if r.gain else "runs", r.how) for r in remedies]
        yield Section("Remedies, by predicted decode speed with the context full", "<>><", rows)
    if target := advice.target:
        needs = f"needs {memory_flag(plan, target.memory_bytes or 0)}"
        beyond = f"is out of reach: with any amount of memory, these settings give {_rate(target.best_tok_s)}"
        yield Section("Target", "<", [[f"{target.tok_s:g} tok/s {needs if target.memory_bytes else beyond}"]])


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 10 else f"{value:#.2g}"


def _size(nbytes: int | None) -> str:
    return "" if nbytes is None else format_size(nbytes)


def _rate(tok_s: float | None) -> str:
    return "" if tok_s is None else f"{_number(tok_s)} tok/s"


def _percentages(shares: Range) -> str:
    return " to ".join(dict.fromkeys(f"{share:.0%}" for share in shares))
