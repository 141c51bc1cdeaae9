"""What a trace's columns add up to."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from colibri_jax.lab.traces.trace_file import ROLES, STAGES, TraceFile

Figures = dict[str, Any]


def layer_name(layer: int, role: int) -> str:
    return ROLES[role] if ROLES[role] in ("embedding", "output") else f"layer {layer}"


def by_layer(trace: TraceFile) -> list[Figures]:
    """Figures for each layer. Its disk share is the time that its reads stalled compute, over the stage's time."""
    layers, first, groups = np.unique(trace.uses["layer"], return_index=True, return_inverse=True)
    roles, times = trace.uses["role"][first].tolist(), _stage_ms(trace).sum(axis=0, keepdims=True)
    found = _figures(trace, groups, len(layers), times.repeat(len(layers), axis=0), np.zeros((len(layers), 2)))
    rows = zip(layers.tolist(), roles, found, strict=True)
    return [{"name": layer_name(layer, role), "layer": layer, **figures} for layer, role, figures in rows]


def by_request(trace: TraceFile) -> list[Figures]:
    found = _figures(trace, trace.uses["req"], len(trace.requests), _stage_ms(trace), _event_wait_ms(trace))
    return [{"req": request.name, **figures} for request, figures in zip(trace.requests, found, strict=True)]


def in_all(trace: TraceFile) -> Figures:
    times, waits = (each.sum(axis=0, keepdims=True) for each in (_stage_ms(trace), _event_wait_ms(trace)))
    return _figures(trace, np.zeros(len(trace.uses), np.intp), 1, times, waits)[0]


def origins(trace: TraceFile) -> Figures | None:
    """Where the bytes came from, in the requests for which the kernel counted what the process read from disks."""
    counts = [request.ending.kernel_read_bytes if request.ending else None for request in trace.requests]
    counted = np.array([count is not None for count in counts])
    if not counted.any():
        return None
    nbytes, disk = trace.uses["bytes"].clip(0) * counted[trace.uses["req"]], trace.uses["disk"]
    requests = [request for request, count in zip(trace.requests, counts, strict=True) if count is not None]
    unused, filled = sum(each.unused_bytes for each in requests), sum(each.filled_bytes for each in requests)
    traced, kernel = int(nbytes[disk].sum()) + unused + filled, sum(filter(None, counts))
    return {
        "engine_cache_bytes": int(nbytes[~disk].sum()),
        "traced_read_bytes": traced,
        "unused_guess_bytes": unused,
        "kernel_read_bytes": kernel,
        "page_cache_bytes": max(traced - kernel, 0),
        "real_disk_bytes": min(traced, kernel),
        "untraced_bytes": max(kernel - traced, 0),
    }


def _stage_ms(trace: TraceFile) -> NDArray[np.float64]:
    endings = (request.ending for request in trace.requests)
    return np.array(
        [(ending.prefill_ms or 0, ending.decode_ms or 0) if ending else (0, 0) for ending in endings], float
    )


def _event_wait_ms(trace: TraceFile) -> NDArray[np.float64]:
    return np.array([list(each.event_wait_ms.values()) if each.ending else (0, 0) for each in trace.requests], float)


def _figures(
    trace: TraceFile, groups: NDArray[Any], count: int, stage_ms: NDArray[np.float64], other_ms: NDArray[np.float64]
) -> list[Figures]:
    uses = trace.uses
    cold, of_cold = uses[uses["disk"]], groups[uses["disk"]]

    def total(weights: Any = None, of: NDArray[Any] = of_cold) -> NDArray[Any]:
        return np.bincount(of, weights, minlength=count)

    # A block's first read in each request, and among those, its first in the whole trace.
    block = (cold["layer"].astype(np.int64) + 1 << 40) | (cold["expert"].astype(np.int64) + 1 << 21) | cold["block"] + 1
    _, very_first, numbers = np.unique(block, return_index=True, return_inverse=True)
    _, first = np.unique(numbers * len(trace.requests) + cold["req"], return_index=True)
    used, reads, distinct = total(of=groups), total(), total(of=of_cold[first])
    timed = np.array([bool(request.ending) for request in trace.requests])[cold["req"]]
    columns = {
        "uses": used,
        "disk_reads": reads,
        "hit_rate": _ratio(used - reads, used),
        "read_bytes": total(cold["bytes"].clip(0)).astype(int) if (uses["bytes"] >= 0).any() else [None] * count,
        "reads_per_cold_block": _ratio(reads, distinct),
        "reread_share": _ratio(distinct - total(of=of_cold[very_first]), distinct),
        "read_ms": total(cold["read_ms"]),
        "wait_ms": total(cold["wait_ms"]),
    }
    for index, stage in enumerate(STAGES):
        waits = cold["wait_ms"] * (cold["decode"] == index)
        columns[f"{stage}_wait_ms"] = total(waits)
        columns[f"{stage}_disk_share"] = _ratio(total(waits * timed) + other_ms[:, index], stage_ms[:, index])
    lists = (np.asarray(column).tolist() for column in columns.values())
    return [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]


def _ratio(parts: NDArray[Any], wholes: NDArray[Any]) -> list[float | None]:
    return [part / whole if whole else None for part, whole in zip(parts.tolist(), wholes.tolist(), strict=True)]
