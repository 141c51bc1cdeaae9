"""What one of an ablation's processes does: load, ask, and take its own measure."""

import resource
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import msgspec
import numpy as np
import xxhash

from colibri_jax.api.loading import open_model
from colibri_jax.api.model import Model, runtime_of
from colibri_jax.errors import ColibriError
from colibri_jax.generation.answer import Completion
from colibri_jax.lab.ablations.masks import masked
from colibri_jax.lab.ablations.quality import measure_quality
from colibri_jax.lab.ablations.run_folder import Figures, Row
from colibri_jax.lab.ablations.spec import Conditions
from colibri_jax.lab.prose import prose, prose_tokens
from colibri_jax.machine.confine import group_peak_bytes
from colibri_jax.machine.disk import process_read_bytes
from colibri_jax.machine.memory import peak_rss_bytes, rss_bytes, swapped_bytes
from colibri_jax.plan.footprint import BUCKETS, bucket
from colibri_jax.settings.configuration import Configuration
from colibri_jax.settings.schema import Settings
from colibri_jax.store.progress import silent

WARM_UP_TOKENS = 32
STREAM_WORDS = 1009  # Between the places in the prose where concurrent requests start.
OTHER_WORDS = 12_000  # Prose from here on is for warming up, so that it is not what is asked next.

_REQUEST_KEYS = ("prompt_tokens", "cached_tokens", "ttft_s", "decode_tok_s", "disk_read_bytes", "hit_rate")


class Job(msgspec.Struct, frozen=True):
    store: str
    settings: dict[str, Any]
    conditions: Conditions
    prompts: Sequence[str]
    is_timed: bool = True  # Or else it compiles, trains the heat profile and measures quality.
    is_confined: bool = False
    launched_at: float = 0.0
    quality_text: str | None = None
    baseline_logits: str | None = None  # A file that the baseline writes and the others read.
    is_baseline: bool = False


def run_job(job: Job) -> Row:
    try:
        with open_model(Configuration(job.store, Settings.parse(job.settings)), silent, whole_process=True) as model:
            mask = job.conditions.masked_experts
            with masked(model, mask):
                row = _measure(model, job) if job.is_timed else _prepare(model, job)
            if job.quality_text is None:
                return row
            baseline = Path(job.baseline_logits or "")
            return Row(figures=measure_quality(model, job.quality_text, baseline, job.is_baseline, mask))
    except ColibriError as error:
        return Row(status="refused", message=str(error))


def _prepare(model: Model, job: Job) -> Row:
    """A step of each size that the trials will take is enough to have it compiled."""
    asked, plan = job.conditions, model.plan
    lengths = (len(model.tokenize(prompt, raw=asked.raw)) for prompt in job.prompts)
    longest = asked.concurrency * (plan.context if asked.rounds else asked.prompt_tokens or max(lengths))
    for size in BUCKETS:
        length = size // asked.concurrency + 1
        if size < bucket(min(longest, plan.chunk_tokens)) and length < plan.context:
            starts = range(OTHER_WORDS + size, OTHER_WORDS + size + asked.concurrency)
            model.generate_many([prose_tokens(model, length, start) for start in starts], max_tokens=1)
    _warm_up(model, asked)
    return Row()


def _warm_up(model: Model, asked: Conditions) -> None:
    prompt = prose_tokens(model, max(min(WARM_UP_TOKENS, model.plan.context // 2), 1), OTHER_WORDS)
    model.generate(prompt, max_tokens=asked.max_tokens, ignore_eos=True)


def _measure(model: Model, job: Job) -> Row:
    figures: Figures = {"ready_s": time.time() - job.launched_at, "idle_rss_bytes": rss_bytes()}
    loading_peak, runtime = peak_rss_bytes(), runtime_of(model)
    if job.conditions.cache == "hot":
        _warm_up(model, job.conditions)
    before, kernel_before, faults_before = model.counters(), process_read_bytes(), _usage().ru_majflt
    waves = list(_waves(model, job))
    answers = [answer for wave in waves for answer in wave]
    after, kernel_after, peak = model.counters(), process_read_bytes(), peak_rss_bytes()
    gaps_ms = 1000 * np.concatenate([np.diff(answer.token_times_s) for answer in answers])
    used, missed, read, reads = (after[k] - before[k] for k in ("used_bytes", "missed_bytes", "read_bytes", "reads"))
    reads_ms = 1000 * runtime.read_latencies_s(reads).astype(np.float64)
    gpu = [stats["peak_bytes_in_use"] for device in jax.local_devices() if (stats := device.memory_stats())]
    figures |= {
        "load_s": answers[0].load_s,
        "first_ttft_s": answers[0].ttft_s,
        "second_ttft_s": waves[1][0].ttft_s,
        "total_tok_s": _total_tok_s(waves),
        "mean_token_ms": float(gaps_ms.mean()) if len(gaps_ms) else None,
        **_percentiles("token", gaps_ms),
        "peak_rss_bytes": peak,
        "cgroup_peak_bytes": group_peak_bytes() if job.is_confined else None,
        "gpu_peak_bytes": sum(gpu) if gpu else None,
        "weights_bytes": after["weights_bytes"],
        "kv_bytes": after["kv_bytes"],
        "scratch_bytes": runtime.scratch_peak_bytes,
        "runtime_bytes": max(rss_bytes() - after["weights_bytes"] - after["kv_bytes"], 0),
        "swap_bytes": swapped_bytes(),
        "major_faults": _usage().ru_majflt - faults_before,
        "read_bytes": read,
        "kernel_read_bytes": None if kernel_after is None or kernel_before is None else kernel_after - kernel_before,
        "reads": reads,
        **_percentiles("read", reads_ms),
        "hit_rate": 1 - missed / used,
        "own_traffic_bytes": 512 * (_usage().ru_inblock + _usage().ru_oublock),
    }
    return Row(
        figures=figures,
        requests=[{key: getattr(answer, key) for key in _REQUEST_KEYS} for answer in answers],
        peak_phase="generation" if peak > loading_peak else "loading",
        output_hash=xxhash.xxh3_64_hexdigest(repr([(each.token_ids, each.logprobs) for each in answers]).encode()),
        reader=runtime.reader_description,
        plan=model.plan.to_json(),
    )


def _waves(model: Model, job: Job) -> Iterator[list[Completion]]:
    """Run at least two batches, each of `concurrency` requests with different prompts."""
    asked, streams = job.conditions, range(job.conditions.concurrency)
    options: Any = {"max_tokens": asked.max_tokens, "temperature": asked.temperature, "seed": asked.seed}
    if length := asked.prompt_tokens:
        runtime_of(model).prompts.check_length(length, room=1)
        tokens = [prose_tokens(model, 2 * length, STREAM_WORDS * stream) for stream in streams]
        for part in slice(length), slice(length, None):
            yield model.generate_many([each[part] for each in tokens], ignore_eos=True, **options)
        return
    histories: list[list[dict[str, str]]] = [[] for _ in streams]
    for turn in range(asked.rounds or max(len(job.prompts), 2)):
        texts = [_text(job.prompts, turn, stream) for stream in streams]
        for history, text in zip(histories, texts, strict=True):
            history.append({"role": "user", "content": text})
        wave = model.generate_many(histories if asked.rounds else texts, raw=asked.raw, ignore_eos=True, **options)
        yield wave
        for history, answer in zip(histories, wave, strict=True):
            history.append({"role": "assistant", "content": answer.text})


def _text(prompts: Sequence[str], turn: int, stream: int) -> str:
    """Streams past the number of prompts get prose, since two with one prompt would share all their experts."""
    if stream < len(prompts):
        return prompts[(turn + stream) % len(prompts)]
    return prose(len(prompts[0].split()), STREAM_WORDS * stream + 50 * turn)


def _total_tok_s(waves: Sequence[Sequence[Completion]]) -> float | None:
    """Of all streams together, from each wave's first token to its last."""
    tokens, seconds = 0, 0.0
    for wave in waves:
        times = [at for answer in wave for at in answer.token_times_s]
        tokens, seconds = tokens + len(times) - len(wave), seconds + max(times) - min(times)
    return tokens / seconds if tokens and seconds else None


def _percentiles(name: str, times_ms: Any) -> Figures:
    values = np.percentile(times_ms, [50, 95]).tolist() if len(times_ms) else [None, None]
    return dict(zip([f"median_{name}_ms", f"p95_{name}_ms"], values, strict=True))


def _usage() -> resource.struct_rusage:
    return resource.getrusage(resource.RUSAGE_SELF)
