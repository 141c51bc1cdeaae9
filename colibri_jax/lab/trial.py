"""What one of an ablation's processes does: load, ask, and take its own measure."""

import resource
import time
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import jax
import msgspec
import numpy as np
import xxhash

from colibri_jax.configuration import Configuration
from colibri_jax.engine.generation import Completion
from colibri_jax.engine.loading import open_model
from colibri_jax.engine.model import Model
from colibri_jax.errors import ColibriError
from colibri_jax.lab.prose import prose_tokens
from colibri_jax.lab.quality import measure_quality
from colibri_jax.lab.run_folder import Figures, Row
from colibri_jax.lab.spec import Conditions
from colibri_jax.machine.confine import group_peak_bytes
from colibri_jax.machine.disk import own_read_bytes
from colibri_jax.machine.memory import peak_rss_bytes, rss_bytes, swapped_bytes
from colibri_jax.plan.footprint import BUCKETS, bucket
from colibri_jax.settings import Settings
from colibri_jax.store.progress import silent

WARM_UP_TOKENS = 32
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
            return _measure(model, job) if job.is_timed else _prepare(model, job)
    except ColibriError as error:
        return Row(status="refused", message=str(error))


def _prepare(model: Model, job: Job) -> Row:
    """A step of each size that the trials will take is enough to have it compiled."""
    asked, plan = job.conditions, model.plan
    lengths = (len(model.tokenize(prompt, raw=asked.raw)) for prompt in job.prompts)
    longest = plan.context if asked.rounds else asked.prompt_tokens or max(lengths)
    for size in BUCKETS:
        if size < bucket(min(longest, plan.chunk_tokens)) and size + 1 < plan.context:
            model.generate(prose_tokens(model, size + 1, OTHER_WORDS + size), max_tokens=1)
    _warm_up(model, asked)
    if job.quality_text is None:
        return Row()
    return Row(figures=measure_quality(model, job.quality_text, Path(job.baseline_logits or ""), job.is_baseline))


def _warm_up(model: Model, asked: Conditions) -> None:
    prompt = prose_tokens(model, max(min(WARM_UP_TOKENS, model.plan.context // 2), 1), OTHER_WORDS)
    model.generate(prompt, max_tokens=asked.max_tokens, ignore_eos=True)


def _measure(model: Model, job: Job) -> Row:
    figures: Figures = {"ready_s": time.time() - job.launched_at, "idle_rss_bytes": rss_bytes()}
    loading_peak, engine = peak_rss_bytes(), model._engine
    if job.conditions.cache == "hot":
        _warm_up(model, job.conditions)
    engine.tiers.reads.latencies_s.clear()
    before, kernel_before, faults_before = model.counters(), own_read_bytes(), _usage().ru_majflt
    answers = list(_answers(model, job))
    after, kernel_after, peak = model.counters(), own_read_bytes(), peak_rss_bytes()
    gaps_ms = 1000 * np.concatenate([np.diff(answer.token_times_s) for answer in answers])
    reads_ms = 1000 * np.array(engine.tiers.reads.latencies_s)
    used, missed, read, reads = (after[k] - before[k] for k in ("used_bytes", "missed_bytes", "read_bytes", "reads"))
    gpu = [stats["peak_bytes_in_use"] for device in jax.devices() if (stats := device.memory_stats())]
    figures |= {
        "load_s": answers[0].load_s,
        "first_ttft_s": answers[0].ttft_s,
        "second_ttft_s": answers[1].ttft_s,
        "mean_token_ms": float(gaps_ms.mean()) if len(gaps_ms) else None,
        **_percentiles("token", gaps_ms),
        "peak_rss_bytes": peak,
        "cgroup_peak_bytes": group_peak_bytes() if job.is_confined else None,
        "gpu_peak_bytes": sum(gpu) if gpu else None,
        "weights_bytes": after["weights_bytes"],
        "kv_bytes": after["kv_bytes"],
        "scratch_bytes": engine.tiers.ledger.peaks["scratch"],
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
        reader=engine.reader.description,
        plan=model.plan.to_json(),
    )


def _answers(model: Model, job: Job) -> Iterator[Completion]:
    """At least two."""
    asked = job.conditions
    options: Any = {"max_tokens": asked.max_tokens, "temperature": asked.temperature, "seed": asked.seed}
    if length := asked.prompt_tokens:
        model._prompts.check_length(length, room=1)
        tokens = prose_tokens(model, 2 * length)
        for prompt in tokens[:length], tokens[length:]:
            yield model.generate(prompt, ignore_eos=True, **options)
        return
    history: list[dict[str, str]] = []
    for text in islice(cycle(job.prompts), asked.rounds or max(len(job.prompts), 2)):
        history.append({"role": "user", "content": text})
        yield (answer := model.generate(history if asked.rounds else text, raw=asked.raw, ignore_eos=True, **options))
        history.append({"role": "assistant", "content": answer.text})


def _percentiles(name: str, times_ms: Any) -> Figures:
    values = np.percentile(times_ms, [50, 95]).tolist() if len(times_ms) else [None, None]
    return dict(zip([f"median_{name}_ms", f"p95_{name}_ms"], values, strict=True))


def _usage() -> resource.struct_rusage:
    return resource.getrusage(resource.RUSAGE_SELF)
