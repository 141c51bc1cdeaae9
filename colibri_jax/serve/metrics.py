"""What the server has done and holds, for Prometheus and for the page."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from colibri_jax.generation.answer import Answer
from colibri_jax.generation.encoders.scheduler import EncoderJob
from colibri_jax.generation.jobs import Job, Submission
from colibri_jax.machine.memory import peak_rss_bytes, rss_bytes
from colibri_jax.serve.service import Service

log = logging.getLogger(__name__)

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600, 3600)
_LATENCIES = {
    "queue": "From a request to its first pass.",
    "time_to_first_token": "From a request to its first token.",
    "time_per_output_token": "From one token to the next.",
    "request_duration": "From a request to its end.",
}


class Metrics:
    """Used on the event loop's thread."""

    def __init__(self, service: Service) -> None:
        self._service, self._registry = service, prometheus.CollectorRegistry()
        self._latencies = {
            name: prometheus.Histogram(f"colibri_{name}_seconds", about, buckets=_SECONDS, registry=self._registry)
            for name, about in _LATENCIES.items()
        }
        self.responses: Counter[tuple[str, int]] = Counter()  # By route and status.
        self._outcomes, self._tokens = Counter[str](), Counter(prompt=0, cached=0, generated=0)
        self._encoded_tokens = 0
        self._registry.register(self)

    def count(self, name: str, jobs: Sequence[Submission], summary: str = "") -> None:
        """Record a request that has ended, or whose client has disconnected. `summary` is logged, or its tokens."""
        before = self._tokens.copy()
        for job in jobs:
            times = [token.at for token in job.picked] if isinstance(job, Answer) else []
            if job.error:
                outcome = "failed"
            elif job.is_cancelled or not job.has_ended:
                outcome = "cancelled"
            else:
                outcome = "done"
            self._outcomes[outcome] += 1
            if isinstance(job, Job):
                self._tokens.update(prompt=len(job.prompt), cached=job.cached_tokens, generated=len(times))
            elif isinstance(job, EncoderJob):
                self._tokens.update(prompt=job.computed_tokens)
                self._encoded_tokens += job.computed_tokens
            for earlier, later in pairwise(times):
                self._latencies["time_per_output_token"].observe(later - earlier)
            if times:
                self._latencies["time_to_first_token"].observe(times[0] - job.asked_at)
            if job.has_ended:
                self._latencies["queue"].observe(job.began.at - job.asked_at)
                self._latencies["request_duration"].observe(job.ended.at - job.asked_at)
        counts = [self._tokens[key] - before[key] for key in ("prompt", "cached", "generated")]
        log.info("%s: %s", name, summary or "{} prompt tokens, {} of them cached, {} generated".format(*counts))

    def exposition(self) -> bytes:
        return prometheus.generate_latest(self._registry)

    def figures(self) -> dict[str, Any]:
        """Totals since the start, and what is held now, over all models."""
        runtimes, jobs = self._service.runtimes, self._service.jobs
        running = sum(len(runtime.scheduler.running) for runtime in runtimes)
        each_models = [runtime.figures() for runtime in runtimes]
        return {
            "running": running,
            "waiting": max(sum(not job.has_ended for job in jobs) - running, 0),
            "generated_tokens": self._tokens["generated"] + sum(len(j.picked) for j in jobs if isinstance(j, Answer)),
            "encoded_tokens": self._encoded_tokens + sum(j.computed_tokens for j in jobs if isinstance(j, EncoderJob)),
            **{key: sum(figures[key] for figures in each_models) for key in each_models[0]},
            "rss_bytes": rss_bytes(),
            "peak_rss_bytes": peak_rss_bytes(),
            "budget_bytes": self._service.runtime.plan.budget_bytes,
        }

    def layer_map(self) -> dict[str, Any]:
        """The main model's layers as rows, with a letter for the dense part and each expert: device, host, - for disk.

        `heat` is the percentage of recent tokens that chose each expert. `reads` has a number for each letter: the
        reads from disk since the start. A dense part's is that of all its blocks.
        """
        runtime = self._service.runtime
        stages, nearest, counts = runtime.store.outline.stages, runtime.nearest_tiers(), runtime.read_counts()
        letters = np.frombuffer(b"-hd", np.uint8)
        rows, reads = [], []
        for dense, experts in zip(stages.dense, stages.experts, strict=True):
            dense_letter = chr(letters[nearest[dense.start : dense.stop].min()])  # Its slowest block's tier.
            rows.append(dense_letter + letters[nearest[experts.start : experts.stop]].tobytes().decode())
            dense_reads = int(counts[dense.start : dense.stop].sum())
            reads.append([dense_reads, *counts[experts.start : experts.stop].tolist()])
        return {"tiers": rows, "heat": np.rint(100 * runtime.expert_heat).astype(int).tolist(), "reads": reads}

    def collect(self) -> Iterator[Metric]:
        def family(kind: Any, name: str, about: str, label: str, values: dict[str, float]) -> Metric:
            metric = kind(f"colibri_{name}", about, labels=[label])
            for key, value in values.items():
                metric.add_metric([key], value)
            return metric

        responses = CounterMetricFamily("colibri_responses", "HTTP responses.", labels=["route", "status"])
        for (route, status), count in self.responses.items():
            responses.add_metric([route, str(status)], count)
        yield responses
        yield GaugeMetricFamily("colibri_ready", "1 while requests are taken.", self._service.status == "ready")
        if self._service.status == "loading":
            return
        now = self.figures()
        tiers = {tier: now[f"{tier}_bytes"] for tier in ("device", "host", "disk")}
        uses = {"memory": now["used_bytes"] - now["missed_bytes"], "disk": now["missed_bytes"]}
        tokens = {**self._tokens, "generated": now["generated_tokens"]}
        yield family(CounterMetricFamily, "answers", "Answers that have ended.", "outcome", dict(self._outcomes))
        yield family(CounterMetricFamily, "tokens", "Cached tokens are among the prompt's.", "kind", tokens)
        yield family(CounterMetricFamily, "used_bytes", "Weights used, by where they came from.", "tier", uses)
        yield family(GaugeMetricFamily, "weights_bytes", "Where the weights are.", "tier", tiers)
        yield CounterMetricFamily("colibri_disk_read_bytes", "Blocks read, unused prefetches too.", now["read_bytes"])
        hit_rate = 1 - now["missed_bytes"] / max(now["used_bytes"], 1)
        yield GaugeMetricFamily("colibri_hit_rate", "The share of the used bytes that were in memory.", hit_rate)
        for name, key, about in (
            ("running_answers", "running", "In the batch."),
            ("queued_answers", "waiting", "Waiting for a place in the batch."),
            ("kv_bytes", "kv_bytes", "KV cache in memory."),
            ("sessions_bytes", "sessions_bytes", "KV cache on disk."),
            ("memory_rss_bytes", "rss_bytes", "The process's memory."),
            ("memory_peak_bytes", "peak_rss_bytes", "The most that it has been."),
            ("memory_budget_bytes", "budget_bytes", "The most that it may be."),
        ):
            yield GaugeMetricFamily(f"colibri_{name}", about, now[key])
