"""A plan as tables, in text and in HTML."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from colibri_jax.notation import tables
from colibri_jax.notation.sizes import format_size
from colibri_jax.notation.tables import Section
from colibri_jax.plan.figures import Figures, layout_of, memory_flag
from colibri_jax.plan.results import Advice, Companion, ImagePlan, Range, Speed, VisionPlan, VulkanPlan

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


def describe_companion(companion: Companion) -> str:
    return f"{companion.model}, {'resident' if companion.is_resident else 'streamed'}"


def _headline(plan: Figures) -> str:
    return f"{plan.model}: {plan.verdict} ({plan.reason})"


def _tables(plan: Figures) -> Iterator[Section]:
    if plan.image:
        yield _turns(plan.image)
    yield _arithmetic(plan)
    if plan.gpu_bytes:
        yield _gpu_arithmetic(plan)
    if plan.vulkan:
        yield _vulkan(plan.vulkan)
    if plan.verdict != "too-small":
        yield _tiers(plan)
        if not plan.image:
            yield _predictions(plan)
    if plan.vision:
        yield _vision(plan, plan.vision)
    if plan.advice:
        yield from _advice(plan, plan.advice)
    if plan.warnings:
        yield Section.of_lines("Warnings", plan.warnings)


def _turns(image: ImagePlan) -> Section:
    rows = [(s.name, format_size(s.weights_bytes), format_size(s.peak_bytes), _time(s.seconds)) for s in image.stacks]
    rows.append(("in all", "", format_size(max(stack.peak_bytes for stack in image.stacks)), _time(image.seconds)))
    title = f"Predicted for a picture of {image.width}x{image.height} in {image.steps} steps"
    return Section(title, "<>>>", [("turn", "weights", "peak memory", "time"), *rows], has_header=True)


def _vulkan(vulkan: VulkanPlan) -> Section:
    memories = {
        "own": "its own memory",
        "shared": "part of the host's budget",
        "imported": "the host's slots, uncopied",
    }
    rows = [
        ("  budget", vulkan.budget_bytes, ""),
        (
            "- experts",
            vulkan.kept_bytes,
            f"the most used {vulkan.kept_experts} of {vulkan.experts}; {memories[vulkan.memory]}",
        ),
        ("- ring and scratch", vulkan.nbytes - vulkan.kept_bytes, ""),
        ("= unused", vulkan.budget_bytes - vulkan.nbytes, ""),
    ]
    return _sizes(f"The device {vulkan.device}", rows)


def _vision(plan: Figures, vision: VisionPlan) -> Section:
    time = f"; reading takes about {_time(vision.seconds)}" if vision.seconds else ""
    rows = [
        ("tower", vision.weights_bytes, f"streamed{time}"),
        ("set aside", vision.lasting_bytes, "from the first picture on"),
        ("borrowed", vision.borrowed_bytes, "from the weights, while it is read"),
        ("least budget", vision.least_budget_bytes, memory_flag(plan, vision.least_budget_bytes)),
    ]
    return _sizes(f"A photo of 12 megapixels, as {vision.tokens} tokens", rows)


def _arithmetic(plan: Figures) -> Section:
    stated = plan.budget_bytes + plan.reserve_bytes
    differs = f"; {format_size(plan.mem_available_bytes)} is free here" if stated != plan.mem_available_bytes else ""
    runtime_bytes = plan.runtime_bytes - sum(companion.nbytes for companion in plan.companions)
    rows = [
        ("  available", stated, f"from {plan.budget_origin}{differs}"),
        ("- reserve", plan.reserve_bytes, ""),
        ("= budget", plan.budget_bytes, ""),
        ("- runtime", runtime_bytes, f"Python, JAX, the compiler, the tokenizer{', the prompt' if plan.image else ''}"),
        *(("- companion", companion.nbytes, describe_companion(companion)) for companion in plan.companions),
    ]
    if plan.draft_bytes:
        rows.append(("- draft model", plan.draft_bytes, "its weights and KV cache"))
    rows.append(("- trunk", plan.trunk_bytes, "norms, routers, biases"))
    if not (plan.gpu_bytes or layout_of(plan).is_encoder):
        rows.append(("- KV cache", plan.kv_bytes, _kv_note(plan)))
    if device_bytes := layout_of(plan).device_charge_bytes:
        note = "pinned, for exchanges with the GPU" if plan.gpu_bytes else "it shares this memory"
        note = "its driver, and what it takes of this memory" if plan.vulkan else note
        rows.append(("- staging" if plan.gpu_bytes else "- device", device_bytes, note))
    if plan.other_devices_bytes:
        rows.append(("- other devices", plan.other_devices_bytes, "their shares of the experts"))
    rows += [
        ("- scratch", plan.scratch_bytes, f"chunks of {plan.chunk_tokens} tokens"),
        ("= hot limit", plan.hot_limit_bytes, f"{format_size(plan.ring_bytes)} of it is the read ring"),
    ]
    title = "Host memory" if plan.gpu_bytes else "Memory"
    return _sizes(f"{title} in the denoiser's turn" if plan.image else title, rows)


def _gpu_arithmetic(plan: Figures) -> Section:
    left_bytes = plan.gpu_budget_bytes - plan.gpu_bytes
    rows = [
        ("  budget", plan.gpu_budget_bytes, ""),
        ("- trunk", plan.trunk_bytes, "norms, routers, biases"),
        ("- KV cache", plan.kv_bytes, _kv_note(plan)),
        ("- scratch", plan.gpu_scratch_bytes, f"chunks of {plan.chunk_tokens} tokens"),
        ("- hot", plan.device_hot_bytes, "weights that never leave"),
        ("- cache", plan.device_cache_bytes, "the most used of the others"),
        ("- ring", plan.device_ring_bytes, "what the rest is uploaded into"),
        ("= unused" if left_bytes >= 0 else "= lacking", abs(left_bytes), ""),
    ]
    return _sizes("GPU memory", rows)


def _sizes(title: str, rows: Sequence[tuple[str, int, str]]) -> Section:
    return Section(title, "<><", [(name, format_size(nbytes), note) for name, nbytes, note in rows])


def _kv_note(plan: Figures) -> str:
    if layout_of(plan).is_encoder:
        return "an encoder has none"
    return f"{plan.batch_size} x {plan.context} tokens, {plan.kv_dtype}"


def _tiers(plan: Figures) -> Section:
    def row(name: str, nbytes: int, note: str = "") -> tuple[str, str, str]:
        filled = min(round(BAR_WIDTH * nbytes / plan.weights_bytes), BAR_WIDTH)
        return name, format_size(nbytes), f"[{'#' * filled:.<{BAR_WIDTH}}]  {note}"

    least, most = format_size(min(plan.layer_bytes)), format_size(max(plan.layer_bytes))
    host_note = f"hot, and a cache of {format_size(plan.cache_bytes)}" if plan.cache_bytes else ""
    if plan.gpu_bytes and plan.device_cache_bytes and not plan.ring_bytes:
        host_note = "with a copy of what the GPU caches"
    rows = [
        row(
            "GPU" if plan.gpu_bytes else "device",
            plan.device_bytes,
            "" if plan.device_bytes else "one pool with the host",
        ),
        row("host", plan.host_bytes, host_note),
        row("disk", plan.cold_bytes, "cold" if plan.cold_bytes else ""),
        ("per layer", most, "" if least == most else f"the smallest has {least}"),
        ("layers", str(len(plan.layer_bytes)), describe_layers(plan)),
    ]
    if resting_bytes := layout_of(plan).resting_bytes:
        rows.insert(3, row("resting", resting_bytes, "the other stacks, each streamed in its turn"))
    if plan.table_bytes:
        rows.insert(3, ("tables", format_size(plan.table_bytes), "besides, on disk; a token reads a few rows"))
    shard = f", in share {layout_of(plan).shard.number + 1} of {plan.shares}" if plan.shares > 1 else ""
    return Section(f"Weights: {format_size(plan.weights_bytes)}{shard}", "<><", rows)


def _predictions(plan: Figures) -> Section:
    unknown = [("speed", "unknown", "`colibri plan` measures this machine")]
    usual = f"at most; usually {format_size(plan.usual_peak_bytes)} with the context full"
    rows = [("peak memory", format_size(plan.predicted_peak_bytes), usual)]
    title = (
        "Predicted; no card has checked these GPU speeds"
        if plan.vulkan or (plan.speed and plan.speed.gpu_bytes_s)
        else "Predicted"
    )
    return Section(
        title, "<><", rows + (_speed_rows(plan.speed, layout_of(plan).is_encoder) if plan.speed else unknown)
    )


def _speed_rows(speed: Speed, is_encoder: bool) -> list[tuple[str, str, str]]:
    low, high = speed.decode_range_tok_s
    spread = f"{_number(low)} to {_number(high)}; " if _number(low) != _number(high) else ""
    reads = f"{format_size(speed.disk_bytes_per_token)} read for each token"
    is_warming = speed.bound == "disk" and speed.expert_hit_range == (1, 1)
    warming = " in a first answer, until the cache has filled" if is_warming else ""
    rows = [
        ("decode", _rate(speed.decode_tok_s), f"{spread}bound by {speed.bound}{warming}"),
        ("", _rate(speed.full_decode_tok_s), "with the context full"),
        ("prefill", _rate(speed.prefill_tok_s), f"bound by {speed.prefill_bound}"),
        ("first token", f"{_number(speed.ttft_s)} s", f"after loading, for a prompt of {speed.prompt_tokens} tokens"),
    ]
    if is_encoder:
        rows = [
            ("encode", _rate(speed.prefill_tok_s), f"in texts of {speed.prompt_tokens} tokens; bound by {speed.bound}")
        ]
    if speed.expert_hit_range:
        where = "on the GPU or the host, " if speed.gpu_bytes_s else ""
        rows.append(("expert hits", _percentages(speed.expert_hit_range), f"{where}from {speed.hit_rate_origin}"))
    rows.append(("disk", f"{format_size(speed.disk_bytes_s)}/s", reads if speed.disk_bytes_per_token else ""))
    rows.append(("host memory" if speed.gpu_bytes_s else "memory", f"{format_size(speed.memory_bytes_s)}/s", ""))
    return [*rows, *_card_rows(speed)] if speed.gpu_bytes_s else rows


def _card_rows(speed: Speed) -> list[tuple[str, str, str]]:
    uploaded, on_host = _size(speed.uploaded_bytes_per_token), _size(speed.host_computed_bytes_per_token)
    misses = f"; for each token, {uploaded} is uploaded and the CPU computes {on_host}"
    has_misses = speed.uploaded_bytes_per_token or speed.host_computed_bytes_per_token
    return [
        ("link", f"{_size(speed.link_bytes_s)}/s", f"{speed.link_rate_origin}"),
        ("GPU memory", f"{_size(speed.gpu_bytes_s)}/s", f"{speed.gpu_rate_origin}"),
        ("GPU compute", f"{_number(speed.gpu_tflops or 0)} TFLOPS", f"{speed.gpu_tflops_origin}"),
        ("GPU hits", f"{speed.gpu_hit_rate:.0%}", f"of the bytes used{misses if has_misses else ''}"),
    ]


def _advice(plan: Figures, advice: Advice) -> Iterator[Section]:
    is_encoder = layout_of(plan).is_encoder
    longest = f"the longest that fits is {advice.longest_context}" if advice.longest_context else "none fits"
    if is_encoder:
        yield Section.of_lines("Context", [f"A text may have {plan.context} tokens; {longest}."])
    else:
        yield _ladder(advice, longest)
    if remedies := advice.remedies:
        rows = [(r.name, _rate(r.full_decode_tok_s), f"{r.gain:.2f}x" if r.gain else "runs", r.how) for r in remedies]
        measure = "speed" if is_encoder else "decode speed with the context full"
        yield Section(f"Remedies, by predicted {measure}", "<>><", rows)
    if target := advice.target:
        needs = f"needs {memory_flag(plan, target.memory_bytes or 0)}"
        memory = "host memory" if plan.gpu_bytes else "memory"
        beyond = f"is out of reach: with any amount of {memory}, these settings give {_rate(target.best_tok_s)}"
        yield Section("Target", "<", [[f"{target.tok_s:g} tok/s {needs if target.memory_bytes else beyond}"]])


def _ladder(advice: Advice, longest: str) -> Section:
    rungs = [
        (str(r.context), format_size(r.kv_bytes), _size(r.displaced_bytes), _rate(r.full_decode_tok_s), r.verdict)
        for r in advice.ladder
    ]
    return Section(
        f"Context: {format_size(advice.kv_bytes_per_1000_tokens)} for each 1,000 tokens; {longest}",
        ">>>><",
        [("tokens", "KV cache", "weights displaced", "decode when full", ""), *rungs],
        has_header=True,
    )


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 10 else f"{value:#.2g}"


def _time(seconds: float | None) -> str:
    return "" if seconds is None else f"{_number(seconds)} s"


def _size(nbytes: float | None) -> str:
    return "" if nbytes is None else format_size(nbytes)


def _rate(tok_s: float | None) -> str:
    return "" if tok_s is None else f"{_number(tok_s)} tok/s"


def _percentages(shares: Range) -> str:
    return " to ".join(dict.fromkeys(f"{share:.0%}" for share in shares))
