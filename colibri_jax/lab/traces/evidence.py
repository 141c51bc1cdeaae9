"""What a trace can tell of the same run untiered, which it never saw."""

import math
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from colibri_jax.lab.traces.trace_file import Request, TraceFile
from colibri_jax.lab.verdict import Evidence, Outcome, Range, Verdict, judge, untiered_least_bytes

MOST_READING_SHARE = 0.75  # With reads under way for more of the time, the upper bound tells nothing.
_RANGE_CAUSE = "A trace times the waiting, but not what reading takes from the cores that compute."


def verdict_on(trace: TraceFile) -> Verdict:
    """On the last run that used a block. Earlier ones may have had other settings."""
    start = trace.requests[trace.uses["req"][-1]].start
    is_own = np.array([request.start is start for request in trace.requests])
    requests = [request for request in trace.requests if request.start is start]
    uses = trace.uses[is_own[trace.uses["req"]]]
    if not uses["disk"].any():
        return Verdict(Outcome.RESIDENT, "Nothing was read from disk.", Evidence())
    plan = start.plan
    used_bytes = int(uses["bytes"][np.unique(uses["block"], return_index=True)[1]].clip(0).sum())
    evidence = Evidence(
        budget_bytes=start.budget_bytes,
        untiered_least_bytes=untiered_least_bytes(msgspec.structs.asdict(plan)) if plan else used_bytes,
        is_untiered_predicted=True,
        prompt_tokens=_token_count(uses[~uses["decode"]]),
        generated_tokens=_token_count(uses[uses["decode"]]),
        range_cause=_RANGE_CAUSE,
    )
    # The process's memory tells nothing of a GPU's, or of other hosts'.
    if plan and not plan.gpu_budget_bytes and plan.shares == 1:
        evidence = _with_memory(evidence, requests, plan.weights_bytes)
    is_timed = np.array([bool(request.ending) for request in trace.requests])[uses["req"]]
    # Steps from Python and the page faults of a mapped file cost time while no read is under way.
    is_bounded = bool(start.one_call) and start.reader != "mmap"
    if slowdown := _slowdown(requests, uses[is_timed], is_bounded):
        return judge(replace(evidence, slowdown=slowdown))
    return judge(replace(evidence, speed_doubt="The trace does not tell how long its requests took."))


def _token_count(uses: NDArray[Any]) -> int:
    _, first_of_each_pass = np.unique(uses["req"].astype(np.int64) << 32 | uses["token"] + 1, return_index=True)
    return int(uses["tokens"][first_of_each_pass].sum())


def _with_memory(evidence: Evidence, requests: list[Request], all_weights_bytes: int) -> Evidence:
    """Untiered, the run would hold the weights that this one did not, and anything from no scratch to as much."""
    endings = [request.ending for request in requests if request.ending and request.ending.peak_rss_bytes]
    if not endings:
        return evidence
    peak = max(each.peak_rss_bytes or 0 for each in endings)
    held = max(each.weights_bytes or 0 for each in endings)
    beside_weights = max((each.rss_bytes or 0) - (each.weights_bytes or 0) for each in endings)
    untiered = Range(beside_weights + all_weights_bytes, max(peak - held, beside_weights) + all_weights_bytes)
    return replace(evidence, peak_bytes=Range(peak, peak), untiered_peak_bytes=untiered)


def _slowdown(requests: list[Request], uses: NDArray[Any], is_bounded: bool) -> Range | None:
    """At the least, streaming cost the time that compute waited for it.

    But readers also verify, copy and fault in pages on the cores that compute, and a kernel's threads all wait for
    the one that was displaced. So at the most, nothing was computed while any read was under way.
    """
    ended = [(request, request.ending) for request in requests if request.ending]
    spent_ms = sum((end.prefill_ms or 0) + (end.decode_ms or 0) - (end.compile_ms or 0) for _, end in ended)
    waited_ms = float(uses["wait_ms"].sum()) + sum(sum(request.event_wait_ms.values()) for request, _ in ended)
    if spent_ms <= waited_ms:
        return None
    reading_ms = waited_ms + float(uses["read_ms"].sum()) + sum(request.event_read_ms for request, _ in ended)
    is_bounded &= reading_ms <= MOST_READING_SHARE * spent_ms
    most = spent_ms / (spent_ms - reading_ms) if is_bounded else math.inf
    return Range(spent_ms / (spent_ms - waited_ms), most)
