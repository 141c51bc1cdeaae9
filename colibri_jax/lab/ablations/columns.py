"""The tables of a report: each column's key, its heading, and what it means."""

from typing import NamedTuple


class Column(NamedTuple):
    heading: str
    meaning: str


TABLES = {
    "Start": {
        "ready_s": Column("ready", "from the start of the process until it could answer"),
        "load_s": Column("of it, loading", "the part of that spent on the model"),
        "first_ttft_s": Column("first token", "from the first request to its first token"),
        "second_ttft_s": Column("second request", "the same for the second request"),
    },
    "Time for each token": {
        "mean_token_ms": Column("mean", "between two tokens of an answer, over all requests"),
        "median_token_ms": Column("median", "half of those gaps were shorter"),
        "p95_token_ms": Column("p95", "95% of them were shorter"),
        "total_tok_s": Column("all streams", "of all concurrent requests together"),
        "requests_s": Column("whole workload", "all prompts and answers, without loading; verdicts go by this"),
    },
    "Memory": {
        "idle_rss_bytes": Column("idle", "the process's resident memory once it was ready"),
        "peak_rss_bytes": Column("peak", "the most that it ever had; verdicts go by this"),
        "cgroup_peak_bytes": Column("cgroup", "the most charged to its cgroup: with new page cache, without old"),
        "gpu_peak_bytes": Column("GPU", "the most that it used on the GPU"),
    },
    "Memory, by use": {
        "weights_bytes": Column("weights", "hot and cached weights, at the end"),
        "kv_bytes": Column("kv", "the KV cache, at the end"),
        "scratch_bytes": Column("scratch", "the most that was set aside for a step"),
        "runtime_bytes": Column("runtime", "the rest of resident memory: Python, JAX, compiled code"),
        "swap_bytes": Column("swap", "in swap, at the end"),
    },
    "Disk": {
        "hit_rate": Column("hit rate", "the share of the bytes used that were in memory"),
        "read_bytes": Column("read", "what the engine read during the requests"),
        "kernel_read_bytes": Column("by the kernel", "what came from a disk, and not from the page cache"),
        "reads": Column("reads", "how many blocks were read"),
        "median_read_ms": Column("median", "the time of one read, among the last 8,192"),
        "p95_read_ms": Column("p95", "95% of those were faster"),
        "major_faults": Column("faults", "page faults that went to a disk"),
        "other_traffic_bytes": Column("others", "what other programs read and wrote on that disk"),
    },
}
PREDICTED = Column("predicted", "the planner's figure for the column before; its peak is that of a full context")
TO_BASELINE = Column("to baseline", "the ratio of the medians; uncertain if trials overlap, or there is only one")
PEAK_PHASE = Column("peak in", "whether the peak came in loading or in generation")
STATUS = Column("status", "what became of the trials, unless all succeeded")
QUALITY = {
    "perplexity": Column("perplexity", "on the quality text; lower is better"),
    "kl": Column("kl", "the mean KL divergence from the unmasked baseline, in nats; 0 is no change"),
    "same_top_share": Column("same top share", "how often the likeliest token is that baseline's"),
}
